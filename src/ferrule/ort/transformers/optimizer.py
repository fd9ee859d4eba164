"""The optimiser's entry point."""

from __future__ import annotations

import os
import warnings
from typing import Any

import onnx

from ferrule.ort.transformers.fusion_options import FusionOptions
from ferrule.ort.transformers.onnx_model_bert import BertOnnxModel

__all__ = ["FusionOptions", "optimize_model"]


def optimize_model(input: str | os.PathLike[str] | onnx.ModelProto, *settings: Any, **options: Any) -> BertOnnxModel:
    """The model as it is. ferrule finds attention, norms and GELU when it compiles, so it needs no fused ops."""
    warnings.warn("ferrule fuses ops when it compiles, so optimize_model leaves the model as it is", stacklevel=2)
    return BertOnnxModel(input if isinstance(input, onnx.ModelProto) else onnx.load(os.fspath(input)))
