"""The path under which callers look for ONNX Runtime's exception classes."""

from ferrule.ort.capi import onnxruntime_pybind11_state

__all__ = ["onnxruntime_pybind11_state"]
