"""ONNX Runtime's ops that converters write, mostly from before ONNX had one for the purpose."""

from __future__ import annotations

import math
from typing import Any

from ferrule import ops
from ferrule.formats.onnx.entries.common.named_activations import standard_op
from ferrule.formats.onnx.entries.common.operands import MICROSOFT, unwrapped
from ferrule.formats.onnx.entries.convolution import conv_transpose
from ferrule.formats.onnx.entries.unique import unique
from ferrule.formats.onnx.registry import onnx_op
from ferrule.ir import Output, Size
from ferrule.ir.sizes import larger
from ferrule.ir.types import INT32, INT64
from ferrule.ops.builders.arguments import counted, one_of, require_rank, shaped, widen
from ferrule.ops.builders.convolution import conv
from ferrule.ops.builders.indexing import gather_nd
from ferrule.ops.builders.pooling import max_pool
from ferrule.ops.checks import normalize_axis, require, require_natural
from ferrule.ops.elementwise import as_value, relaxed_cast
from ferrule.ops.known import known_ints, known_sizes


@onnx_op("CDist", domain=MICROSOFT)
def distances(a: Output, b: Output, *, metric: str = "sqeuclidean") -> Output:
    """By a matrix product, as in ONNX Runtime, so a distance is exact only relative to the rows' lengths."""
    require_rank(a, "A", 2)
    require_rank(b, "B", 2)
    squares = ops.reduce_sum(a * a, 1, keep=True) + ops.reduce_sum(b * b, 1) - (a @ ops.transpose(b)) * 2
    squares = ops.maximum(squares, 0)
    return ops.sqrt(squares) if one_of("metric", metric, ("sqeuclidean", "euclidean")) == "euclidean" else squares


def _crop_positions(start: Output, end: Output, old: Size, new: Size) -> Output:
    """[boxes, new]. The last is computed from the end, so that rounding cannot push it out of the image."""
    last, steps = as_value(old - 1, start.dtype), ops.iota(new)
    spacing = (end - start) * last / as_value(larger(new - 1, 1), start.dtype)
    at = ops.where(ops.equal(steps, new - 1), end * last, start * last + ops.cast(steps, start.dtype) * spacing)
    return ops.where(ops.equal(as_value(new, INT64), 1), (start + end) * 0.5 * last, at)


@onnx_op("CropAndResize", domain=MICROSOFT)
def crop_and_resize(
    x: Output,
    boxes: Output,
    batch_indices: Output,
    crop_size: Output,
    *,
    extrapolation_value: float = 0.0,
    mode: str = "bilinear",
) -> Output:
    require_rank(x, "the input", 4)
    require_rank(batch_indices, "batch_indices", 1)
    boxes = widen(shaped(boxes, (*batch_indices.shape, 4), "rois"))
    sizes = counted("crop_size", known_sizes(crop_size), 2)
    require_natural(sizes, "the result")
    down, across = (_crop_positions(boxes[:, n, None], boxes[:, n + 2, None], x.shape[2 + n], sizes[n]) for n in (0, 1))
    places = [down[:, None, :, None], across[:, None, None, :]]
    fits = [ops.less_equal(0, at) & ops.less_equal(at, n - 1) for at, n in zip(places, x.shape[2:], strict=True)]
    rows, columns = (ops.where(fit, at, 0) for fit, at in zip(fits, places, strict=True))
    leading = [unwrapped(batch_indices, x.shape[0])[:, None, None, None], ops.iota(x.shape[1])[:, None, None]]

    def pixels(row: Output, column: Output) -> Output:
        return widen(ops.gather(x, [*leading, ops.cast(row, INT64), ops.cast(column, INT64)]))

    def between(low: Output, high: Output, at: Output) -> Output:
        return low + (high - low) * (at - ops.floor(at))

    if one_of("mode", mode.lower(), ("bilinear", "nearest")) == "nearest":
        result = pixels(ops.floor(rows + 0.5), ops.floor(columns + 0.5))
    else:
        top, bottom = (
            between(pixels(row, ops.floor(columns)), pixels(row, ops.ceil(columns)), columns)
            for row in (ops.floor(rows), ops.ceil(rows))
        )
        result = between(top, bottom, rows)
    return relaxed_cast(ops.where(fits[0] & fits[1], result, extrapolation_value), x.dtype)


@onnx_op("ExpandDims", domain=MICROSOFT)
def expand_dims(x: Output, axis: Output) -> Output:
    return ops.unsqueeze(x, counted("axis", known_ints(axis), 1))


@onnx_op("ConvTransposeWithDynamicPads", domain=MICROSOFT)
def conv_transpose_with_dynamic_pads(
    x: Output, weights: Output, pads: Output | None = None, bias: Output | None = None, **window: Any
) -> Output:
    return conv_transpose(x, weights, bias, pads=() if pads is None else tuple(known_ints(pads)), **window)


@onnx_op("MatMulInteger16", domain=MICROSOFT)
def matmul_integer16(a: Output, b: Output) -> Output:
    dtype = "uint32" if a.dtype.kind == b.dtype.kind == "u" else INT32
    return ops.cast(a, dtype) @ ops.cast(b, dtype)


@onnx_op("NhwcMaxPool", domain=MICROSOFT)
def channels_last_max_pool(x: Output, **window: Any) -> Output:
    return ops.move_axis(max_pool(ops.move_axis(x, -1, 1), output_count=1, **window)[0], 1, -1)


@onnx_op("NhwcConv", domain=MICROSOFT)
def channels_last_conv(x: Output, weights: Output, bias: Output | None = None, **window: Any) -> Output:
    return ops.move_axis(conv(ops.move_axis(x, -1, 1), ops.move_axis(weights, -1, 1), bias, **window), 1, -1)


@onnx_op("UnfoldTensor", domain=MICROSOFT)
def unfold(x: Output, *, size: int, dim: int = -1, step: int = 1) -> Output:
    require_rank(x, "the input", 1, math.inf)
    require(size > 0 and step > 0, "size and step must be positive")
    axis = normalize_axis(dim, x.rank)
    require_natural([spare := x.shape[axis] - size], "what is left beside one window")
    return ops.move_axis(ops.take(x, ops.iota(spare // step + 1)[:, None] * step + ops.iota(size), axis), axis + 1, -1)


@onnx_op("Range", domain=MICROSOFT)
def range_with_default_step(start: Output, limit: Output, delta: Output | None = None) -> Output:
    return standard_op("Range", start, limit, ops.constant(1, start.dtype) if delta is None else delta)


@onnx_op("Pad", domain=MICROSOFT)
def pad(x: Output, pads: Output, value: Output | None = None, *, mode: str = "constant") -> Output:
    return standard_op("Pad", x, pads, value, mode=mode)


@onnx_op("Trilu", domain=MICROSOFT)
def triangle(x: Output, diagonal: Output | None = None, *, upper: int = 1) -> Output:
    return standard_op("Trilu", x, diagonal, upper=upper)


@onnx_op("GridSample", domain=MICROSOFT)
def grid_sample(x: Output, grid: Output, **options: Any) -> Output:
    return standard_op("GridSample", x, grid, **options)


@onnx_op("Unique", domain=MICROSOFT)
def unique_in_order(x: Output) -> list[Output]:
    values, _, inverse, counts = unique(x, sorted=0)
    return [values, inverse, counts]


onnx_op("GatherND", domain=MICROSOFT)(gather_nd)
