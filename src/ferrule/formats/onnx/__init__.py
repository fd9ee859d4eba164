"""Reading ONNX models."""

from typing import TYPE_CHECKING

from ferrule.imports import lazy_names

if TYPE_CHECKING:
    from ferrule.formats.onnx.loading import load_onnx
else:
    __getattr__, __dir__ = lazy_names(__name__, {"load_onnx": "loading"})

__all__ = ["load_onnx"]
