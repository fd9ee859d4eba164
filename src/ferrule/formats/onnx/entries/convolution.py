"""Convolutions and their transposes."""

from __future__ import annotations

from ferrule import ops
from ferrule.formats.onnx.registry import onnx_op
from ferrule.ir import Output
from ferrule.ir.sizes import larger, smaller
from ferrule.ops.builders.arguments import Ints, counted
from ferrule.ops.builders.convolution import (
    add_bias,
    conv,
    is_same_padding,
    kernel_window,
    window_geometry,
)


@onnx_op("ConvTranspose")
def conv_transpose(
    x: Output,
    weights: Output,
    bias: Output | None = None,
    *,
    auto_pad: str = "NOTSET",
    dilations: Ints = (),
    group: int = 1,
    kernel_shape: Ints = (),
    output_padding: Ints = (),
    output_shape: Ints = (),
    pads: Ints = (),
    strides: Ints = (),
) -> Output:
    geometry = window_geometry(x, kernel_window(weights, kernel_shape), auto_pad, strides, dilations, pads)
    rank = x.rank - 2
    extra = counted("output_padding", output_padding or (0,) * rank, rank)
    axes = list(zip(x.shape[2:], geometry.strides, geometry.reach, extra, strict=True))
    if output_shape:
        # Some exporters list the batch and the channels too.
        wanted = counted("output_shape", output_shape[2:] if len(output_shape) == x.rank else output_shape, rank)
        whole = [(size - 1) * stride + reach + more for size, stride, reach, more in axes]
        totals = [have - want for have, want in zip(whole, wanted, strict=True)]
        geometry = geometry.sharing([larger(total, 0) for total in totals], auto_pad == "SAME_UPPER")
        after = [high + smaller(total, 0) for high, total in zip(geometry.after, totals, strict=True)]
        geometry = geometry.padded(geometry.before, after)
    elif is_same_padding(auto_pad):
        totals = [larger(reach + more - stride, 0) for _, stride, reach, more in axes]
        geometry = geometry.sharing(totals, auto_pad == "SAME_UPPER")
    geometry = geometry.padded(geometry.before, [high - more for high, more in zip(geometry.after, extra, strict=True)])
    return add_bias(ops.conv_transpose(x, weights, groups=group, **geometry.options), bias)


onnx_op("Conv")(conv)
