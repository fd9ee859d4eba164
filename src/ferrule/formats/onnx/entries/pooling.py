"""Pools over windows and over whole images."""

from __future__ import annotations

import math
from collections.abc import Callable

from ferrule import ops
from ferrule.formats.onnx.entries.common.arguments import Ints, one_of, shaped, widen
from ferrule.formats.onnx.entries.common.coordinates import clamped, inside, ravel, unravel
from ferrule.formats.onnx.entries.common.operands import unwrapped
from ferrule.formats.onnx.entries.convolution import Geometry, is_same_padding, window_geometry
from ferrule.formats.onnx.registry import onnx_op
from ferrule.ir import Output, Shape, Size
from ferrule.ir.sizes import larger, product, smaller
from ferrule.ir.types import INT64, highest, is_float
from ferrule.ops.arguments import counted, require_rank
from ferrule.ops.checks import require
from ferrule.ops.elementwise import relaxed_cast
from ferrule.ops.known import known_sizes
from ferrule.ops.movement import positions
from ferrule.ops.sources import as_ints


def _geometries(
    x: Output, window: Ints, auto_pad: str, strides: Ints, dilations: Ints, pads: Ints, ceil_mode: int
) -> tuple[Geometry, Geometry]:
    """The geometry that the attributes declare, and the one with the padding that gives the right size."""
    declared = window_geometry(x, window, auto_pad, strides, dilations, pads)
    if is_same_padding(auto_pad):
        return declared, declared
    axes = list(zip(x.shape[2:], declared.before, declared.after, declared.strides, declared.reach, strict=True))
    if ceil_mode:
        # Enough for one more window, unless that one would start beyond the input.
        after = [smaller(high + stride - 1, reach - 1) for _, _, high, stride, reach in axes]
        return declared, declared.padded(declared.before, after)
    # ONNX's shape inference and ONNX Runtime round toward zero, so a window that nearly fits still gives one element.
    after = [
        high if reach <= low + high + 1 else high + smaller(larger(reach - low - high - size, 0), stride - 1)
        for size, low, high, stride, reach in axes
    ]
    declared = declared.padded(declared.before, after)
    return declared, declared


def _pool(combine: str, x: Output, geometry: Geometry) -> Output:
    return ops.pool(combine, x, as_ints(geometry.window), **geometry.options)


def _winners(x: Output, largest: Output, geometry: Geometry, column_major: bool) -> Output:
    """The position in the flattened input of each window's first largest element."""
    space, taps = x.shape[2:], range(2, x.rank)
    coordinates = geometry.coordinates(largest.shape[2:])
    seen = ops.gather(x, clamped(coordinates, space), 2)
    hit = ops.equal(seen, ops.unsqueeze(largest, taps))
    if is_float(x.dtype):
        hit = hit | ops.is_nan(seen)
    first = ops.reduce_min(ops.where(hit & inside(coordinates, space), ravel(coordinates, space), highest(INT64)), taps)
    if column_major:
        first = ravel(unravel(first, space)[::-1], space[::-1])
    return first + ravel([positions(largest.shape, axis) for axis in (0, 1)], x.shape[:2]) * product(space)


@onnx_op("MaxPool")
def max_pool(
    x: Output,
    *,
    kernel_shape: Ints,
    auto_pad: str = "NOTSET",
    ceil_mode: int = 0,
    dilations: Ints = (),
    pads: Ints = (),
    storage_order: int = 0,
    strides: Ints = (),
    output_count: int,
) -> list[Output]:
    _, geometry = _geometries(x, kernel_shape, auto_pad, strides, dilations, pads, ceil_mode)
    largest = _pool("maximum", x, geometry)
    if output_count == 1:
        return [largest]
    return [largest, _winners(x, largest, geometry, one_of("storage_order", storage_order, (0, 1)) == 1)]


def _cell_counts(x: Output, declared: Geometry, used: Geometry, count_padding: bool) -> Output | Size:
    """How many cells each window averages. Those that only ceil_mode adds never count."""
    space, none = x.shape[2:], (0,) * (x.rank - 2)
    if count_padding:
        kept = declared.after if declared == used else tuple(map(smaller, declared.after, used.after))
        space = tuple(size + low + high for size, low, high in zip(space, declared.before, kept, strict=True))
        used = used.padded(none, [high - part for high, part in zip(used.after, kept, strict=True)])
    if used.before == none and used.output_space(space) == used.padded(none, none).output_space(space):
        return product(used.window)
    return _pool("add", ops.full((1, 1, *space), 1, x.dtype), used)


@onnx_op("AveragePool")
def average_pool(
    x: Output,
    *,
    kernel_shape: Ints,
    auto_pad: str = "NOTSET",
    ceil_mode: int = 0,
    count_include_pad: int = 0,
    dilations: Ints = (),
    pads: Ints = (),
    strides: Ints = (),
) -> Output:
    declared, used = _geometries(x, kernel_shape, auto_pad, strides, dilations, pads, ceil_mode)
    wide = widen(x)
    return relaxed_cast(_pool("add", wide, used) / _cell_counts(wide, declared, used, bool(count_include_pad)), x.dtype)


def lp_norm(x: Output, p: float, total: Callable[[Output], Output]) -> Output:
    """The p-norm of the elements that `total` sums."""
    require(p > 0, f"p must be positive, but is {p}")
    if p == 2:
        return ops.sqrt(total(x * x))
    return total(abs(x)) if p == 1 else total(abs(x) ** p) ** (1 / p)


@onnx_op("LpPool")
def lp_pool(
    x: Output,
    *,
    kernel_shape: Ints,
    auto_pad: str = "NOTSET",
    ceil_mode: int = 0,
    dilations: Ints = (),
    p: float = 2,
    pads: Ints = (),
    strides: Ints = (),
) -> Output:
    _, geometry = _geometries(x, kernel_shape, auto_pad, strides, dilations, pads, ceil_mode)
    return relaxed_cast(lp_norm(widen(x), p, lambda terms: _pool("add", terms, geometry)), x.dtype)


def spatial_axes(x: Output) -> range:
    require_rank(x, "the input", 2, math.inf)
    return range(2, x.rank)


@onnx_op("GlobalAveragePool")
def global_average_pool(x: Output) -> Output:
    return ops.reduce_mean(x, spatial_axes(x), keep=True)


@onnx_op("GlobalMaxPool")
def global_max_pool(x: Output) -> Output:
    return ops.reduce_max(x, spatial_axes(x), keep=True)


@onnx_op("GlobalLpPool")
def global_lp_pool(x: Output, *, p: float = 2) -> Output:
    return relaxed_cast(lp_norm(widen(x), p, lambda terms: ops.reduce_sum(terms, spatial_axes(x), keep=True)), x.dtype)


@onnx_op("MaxUnpool")
def max_unpool(
    x: Output,
    indices: Output,
    output_shape: Output | None = None,
    *,
    kernel_shape: Ints,
    pads: Ints = (),
    strides: Ints = (),
) -> Output:
    geometry = window_geometry(x, kernel_shape, "NOTSET", strides, (), pads)
    axes = zip(x.shape[2:], geometry.strides, geometry.window, geometry.before, geometry.after, strict=True)
    shape: Shape = (*x.shape[:2], *((n - 1) * stride + k - low - high for n, stride, k, low, high in axes))
    if output_shape is not None:
        shape = counted("output_shape", known_sizes(output_shape), x.rank)
    places = unwrapped(shaped(indices, x.shape, "the indices"), product(shape))
    flat = ops.scatter(ops.full([product(shape)], 0, x.dtype), [places], x)
    return ops.reshape(flat, shape)
