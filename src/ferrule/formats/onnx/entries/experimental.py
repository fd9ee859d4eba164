"""Ops that early versions of ONNX had as experimental, and that old converters wrote."""

from __future__ import annotations

from ferrule import ops
from ferrule.formats.onnx.entries.common.named_activations import activate
from ferrule.formats.onnx.entries.slicing import slice_
from ferrule.formats.onnx.registry import onnx_op
from ferrule.ir import Output
from ferrule.ops.builders.arguments import Ints, counted, per_channel, require_rank
from ferrule.ops.checks import require


@onnx_op("Affine")
def affine(x: Output, *, alpha: float = 1.0, beta: float = 0.0) -> Output:
    return activate(x, "Affine", alpha, beta)


@onnx_op("ScaledTanh")
def scaled_tanh(x: Output, *, alpha: float, beta: float) -> Output:
    return activate(x, "ScaledTanh", alpha, beta)


@onnx_op("ParametricSoftplus")
def parametric_softplus(x: Output, *, alpha: float, beta: float) -> Output:
    return activate(x, "ParametricSoftplus", alpha, beta)


@onnx_op("Scale")
def scaled(x: Output, *, scale: float = 1.0) -> Output:
    return x * scale


@onnx_op("ImageScaler")
def image_scaler(x: Output, *, bias: tuple[float, ...] = (), scale: float = 1.0) -> Output:
    require_rank(x, "the input", 4)
    return x * scale + per_channel(ops.constant(bias, x.dtype), x, "the bias") if bias else x * scale


@onnx_op("Crop")
def crop(x: Output, *, border: Ints, scale: Ints = ()) -> Output:
    """`scale` is the height and the width that are kept."""
    require_rank(x, "the input", 4)
    left, top, right, bottom = counted("border", border, 4)
    require(min(border) >= 0, f"the border {list(border)} has a negative side")
    height, width = counted("scale", scale, 2) if scale else (x.shape[2] - top - bottom, x.shape[3] - left - right)
    return ops.narrow(ops.narrow(x, 2, top, height), 3, left, width)


onnx_op("DynamicSlice")(slice_)
