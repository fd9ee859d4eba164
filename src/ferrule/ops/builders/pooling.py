"""Maximum and average pooling."""

from __future__ import annotations

from ferrule import ops
from ferrule.ir import Output, Size
from ferrule.ir.sizes import larger, product, smaller
from ferrule.ir.types import INT64, highest, is_float
from ferrule.ops.builders.arguments import Ints, one_of, widen
from ferrule.ops.builders.convolution import Geometry, is_same_padding, window_geometry
from ferrule.ops.builders.coordinates import clamped, inside, ravel, unravel
from ferrule.ops.elementwise import relaxed_cast
from ferrule.ops.movement import positions
from ferrule.ops.sources import as_ints


def pool_geometries(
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


def pool_windows(combine: str, x: Output, geometry: Geometry) -> Output:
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
    _, geometry = pool_geometries(x, kernel_shape, auto_pad, strides, dilations, pads, ceil_mode)
    largest = pool_windows("maximum", x, geometry)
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
    return pool_windows("add", ops.full((1, 1, *space), 1, x.dtype), used)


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
    declared, used = pool_geometries(x, kernel_shape, auto_pad, strides, dilations, pads, ceil_mode)
    wide = widen(x)
    return relaxed_cast(
        pool_windows("add", wide, used) / _cell_counts(wide, declared, used, bool(count_include_pad)), x.dtype
    )
