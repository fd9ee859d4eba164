"""Entries for classical machine learning (ai.onnx.ml) and for optimiser steps (ai.onnx.preview.training)."""
