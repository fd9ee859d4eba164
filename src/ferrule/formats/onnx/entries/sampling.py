"""Ops that read an image between its pixels, or write windows back into one."""

from __future__ import annotations

import functools
import itertools
import math
from collections.abc import Iterator, Sequence

from ferrule import ops
from ferrule.formats.onnx.registry import onnx_op
from ferrule.ir import Output, Size
from ferrule.ir.conditions import equal_sizes
from ferrule.ir.sizes import product
from ferrule.ir.types import INT64
from ferrule.ops.builders.arguments import Ints, as_real, counted, one_of, require_rank, shaped, widen
from ferrule.ops.builders.convolution import add_bias, explicit_geometry, kernel_window, window_geometry
from ferrule.ops.builders.coordinates import inside, mirrored, neighbors
from ferrule.ops.checks import common_size, require, require_natural
from ferrule.ops.elementwise import as_value, relaxed_cast
from ferrule.ops.known import known_sizes
from ferrule.ops.movement import positions


def _placed(index: Output, size: Size, padding: str, align_corners: bool) -> tuple[Output, Output | None]:
    """Where along one axis to read, and whether what is read there counts, unless it always does."""
    if padding == "reflection":
        return mirrored(index, size, repeat_edge=not align_corners), None
    return ops.clip(index, 0, size - 1), inside([index], [size]) if padding == "zeros" else None


def _read(x: Output, leading: Sequence[Output], places: Sequence[tuple[Output, Output | None]]) -> Output:
    seen = ops.gather(x, [*leading, *(index for index, _ in places)])
    tests = [test for _, test in places if test is not None]
    return ops.where(functools.reduce(ops.bitwise_and, tests), seen, 0) if tests else seen


def weighted_neighbors(
    x: Output, leading: Sequence[Output], at: Sequence[Output], mode: str, padding: str, align_corners: bool = False
) -> Iterator[Output]:
    """The terms whose sum is `x[*leading, *at]`, where `leading` are integers and `at` lie between elements."""
    axes = []
    for place, size in zip(at, x.shape[len(leading) :], strict=True):
        # Far outside, only reflection depends on how far. An infinite position would have no fraction.
        taps = neighbors(place if padding == "reflection" else ops.clip(place, -3, size + 2), mode)
        axes.append([(_placed(index, size, padding, align_corners), weight) for index, weight in taps])
    for corner in itertools.product(*axes):
        places, weights = zip(*corner, strict=True)
        yield _read(x, leading, places) * ops.cast(functools.reduce(ops.multiply, weights), x.dtype)


@onnx_op("GridSample")
def grid_sample(
    x: Output, grid: Output, *, align_corners: int = 0, mode: str = "linear", padding_mode: str = "zeros"
) -> Output:
    mode = one_of("mode", mode, ("nearest", "linear", "cubic", "bilinear", "bicubic")).removeprefix("bi")
    one_of("padding_mode", padding_mode, ("zeros", "border", "reflection"))
    require_rank(x, "the input", 3, math.inf)
    require_rank(grid, "the grid", x.rank)
    grid = widen(shaped(grid, (x.shape[0], *grid.shape[1:-1], x.rank - 2), "the grid"))
    shape = (*x.shape[:2], *grid.shape[1:-1])
    leading, at = [positions(shape, 0), positions(shape, 1)], []
    for axis, size in enumerate(x.shape[2:]):
        shifted = grid[:, None, ..., -1 - axis] + 1  # The grid lists the last axis first.
        at.append(shifted / 2 * (size - 1) if align_corners else (shifted * size - 1) / 2)
    if mode == "nearest":
        nearest = zip((ops.cast(ops.round(place), INT64) for place in at), x.shape[2:], strict=True)
        return _read(x, leading, [_placed(index, size, padding_mode, bool(align_corners)) for index, size in nearest])
    terms = weighted_neighbors(as_real(x), leading, at, mode, padding_mode, bool(align_corners))
    return relaxed_cast(functools.reduce(ops.add, terms), x.dtype)


@onnx_op("AffineGrid")
def affine_grid(theta: Output, size: Output, *, align_corners: int = 0) -> Output:
    sizes = tuple(known_sizes(size))
    require(len(sizes) in (4, 5), f"size must have 4 or 5 entries, but has {len(sizes)}")
    space, rank = sizes[2:], len(sizes) - 2
    matrix = widen(shaped(theta, (sizes[0], rank, rank + 1), "theta"))
    matrix = ops.unsqueeze(matrix, range(1, rank + 1))
    grid = matrix[..., rank]
    for axis, count in enumerate(space):
        steps, length = ops.cast(positions((*space, 1), axis), grid.dtype), as_value(count, grid.dtype)
        place = steps * 2 / ops.maximum(length - 1, 1) if align_corners else (steps * 2 + 1) / length
        grid = grid + matrix[..., rank - 1 - axis] * (place - 1)
    return relaxed_cast(grid, theta.dtype)


def _share(total: Size, parts: Size, what: str) -> Size:
    require(not isinstance(parts, int) or parts > 0, f"{what} cannot be shared among {parts} parts")
    require(equal_sizes(total % parts, 0), f"{what} cannot be shared equally among {parts} parts")
    return total // parts


@onnx_op("DeformConv")
def deform_conv(
    x: Output,
    weights: Output,
    offsets: Output,
    bias: Output | None = None,
    mask: Output | None = None,
    *,
    dilations: Ints = (),
    group: int = 1,
    kernel_shape: Ints = (),
    offset_group: int = 1,
    pads: Ints = (),
    strides: Ints = (),
) -> Output:
    geometry = window_geometry(x, kernel_window(weights, kernel_shape), "NOTSET", strides, dilations, pads)
    (batch, channels), rank, taps = x.shape[:2], x.rank - 2, product(geometry.window)
    space = geometry.output_space(x.shape[2:])
    width = _share(channels, offset_group, "the input's channels")
    common_size(channels, weights.shape[1] * group, "the input's channels do not match the weights")
    shape = (batch, offset_group, width, *geometry.window, *space)

    offsets = widen(shaped(offsets, (batch, offset_group * taps * rank, *space), "the offsets"))
    offsets = ops.move_axis(ops.reshape(offsets, (batch, offset_group, 1, *geometry.window, rank, *space)), 3 + rank, 0)
    at = [offsets[axis] + ops.cast(place, offsets.dtype) for axis, place in enumerate(geometry.coordinates(space))]
    leading, planes = [positions(shape, axis) for axis in range(3)], ops.reshape(widen(x), (*shape[:3], *x.shape[2:]))
    columns = functools.reduce(ops.add, weighted_neighbors(planes, leading, at, "linear", "zeros"))
    if mask is not None:
        mask = widen(shaped(mask, (batch, offset_group * taps, *space), "the mask"))
        columns = columns * ops.reshape(mask, (*shape[:2], 1, *shape[3:]))

    # With the taps as an axis of space, it is a plain convolution.
    _share(weights.shape[0], group, "the output channels")
    filters = ops.reshape(widen(weights), (*weights.shape[:2], taps, 1))
    result = ops.conv(ops.reshape(columns, (batch, channels, taps, product(space))), filters, groups=group)
    return relaxed_cast(add_bias(ops.reshape(result, (batch, weights.shape[0], *space)), bias), x.dtype)


@onnx_op("Col2Im")
def columns_to_image(
    x: Output, image_shape: Output, block_shape: Output, *, dilations: Ints = (), pads: Ints = (), strides: Ints = ()
) -> Output:
    require_rank(x, "the input", 3)
    space = tuple(known_sizes(image_shape))
    require_natural(space, "the image")
    geometry = explicit_geometry(counted("block_shape", known_sizes(block_shape), len(space)), strides, dilations, pads)
    blocks = geometry.output_space(space)
    common_size(x.shape[2], product(blocks), "the number of blocks does not fit the image")
    channels = _share(x.shape[1], product(geometry.window), "axis 1 of the input")
    columns = ops.reshape(widen(x), (x.shape[0], channels, *geometry.window, *blocks))
    padded = [size + low + high for size, low, high in zip(space, geometry.before, geometry.after, strict=True)]
    at = [place + low for place, low in zip(geometry.coordinates(blocks), geometry.before, strict=True)]
    leading = [positions(columns.shape, 0), positions(columns.shape, 1)]
    image = ops.scatter(ops.full((*columns.shape[:2], *padded), 0, columns.dtype), [*leading, *at], columns, "add")
    for axis, (low, size) in enumerate(zip(geometry.before, space, strict=True), 2):
        image = ops.narrow(image, axis, low, size)
    return relaxed_cast(image, x.dtype)
