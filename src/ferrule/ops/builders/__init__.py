"""Larger operations built from ops, which the importers of several formats share.

Keywords have the names and meanings of ONNX's attributes, since those are the best known.
"""
