"""Reading ONNX models."""

from ferrule.formats.onnx.loading import load_onnx

__all__ = ["load_onnx"]
