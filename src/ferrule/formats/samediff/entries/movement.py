"""Ops that make, reshape, cut and join tensors."""

from __future__ import annotations

from collections.abc import Sequence

from ferrule import ops
from ferrule.formats.samediff.entries.arithmetic import as_float, promoted
from ferrule.formats.samediff.entries.registry import (
    MAX_SETTINGS,
    int_in,
    ints_in,
    nd4j_op,
    require_cheap,
    sizes_in,
    stated_type,
)
from ferrule.formats.samediff.records import Arguments
from ferrule.ir import Output, Size
from ferrule.ir.conditions import at_least, equal_sizes
from ferrule.ir.sizes import fixed, larger, product, same
from ferrule.ir.types import FLOAT32, INT32, is_float
from ferrule.ops.builders import movement
from ferrule.ops.builders.arguments import counted, require_rank, scalar
from ferrule.ops.builders.sources import arange
from ferrule.ops.checks import normalize_axis, require
from ferrule.ops.derivatives import StopGradient
from ferrule.ops.movement import slice_axis
from ferrule.ops.sources import size_tensor

_COLUMN_MAJOR, _ROW_MAJOR = ord("f"), ord("c")


@nd4j_op("identity", "identity_n")
def identity(arguments: Arguments, *values: Output) -> Sequence[Output]:
    return values


@nd4j_op("stop_gradient")
def stop_gradient(arguments: Arguments, x: Output) -> Output:
    return StopGradient()(x) if is_float(x.dtype) else x


@nd4j_op("assign")
def assign(arguments: Arguments, target: Output, value: Output) -> Output:
    return ops.broadcast_to(ops.cast(value, target.dtype), target.shape)


@nd4j_op("shape_of")
def shape_of(arguments: Arguments, x: Output) -> Output:
    return size_tensor(list(x.shape))


@nd4j_op("rank")
def rank(arguments: Arguments, x: Output) -> Output:
    return ops.constant(x.rank, INT32)


@nd4j_op("size")
def size(arguments: Arguments, x: Output) -> Output:
    return size_tensor(product(x.shape))


@nd4j_op("size_at")
def size_at(arguments: Arguments, x: Output) -> Output:
    return size_tensor(x.shape[normalize_axis(arguments.integers[0], x.rank)])


@nd4j_op("fill")
def fill(arguments: Arguments, shape: Output, value: Output | None = None) -> Output:
    if value is None:
        return ops.full(sizes_in(shape), arguments.floats[0], stated_type(arguments) or FLOAT32)
    return ops.broadcast_to(scalar(value, "the value"), sizes_in(shape))


@nd4j_op("range")
def count(arguments: Arguments, *bounds: Output) -> Output:
    given = promoted(*(bounds or map(ops.constant, arguments.integers or arguments.floats)))
    require_cheap(*given)
    zero, one = (ops.constant(number, given[0].dtype) for number in (0, 1))
    return arange(*([zero, given[0], one] if len(given) == 1 else [*given, one][:3]))


@nd4j_op("lin_space")
def evenly_spaced(arguments: Arguments, start: Output, stop: Output, count: Output) -> Output:
    start, stop = promoted(*(as_float(arguments, scalar(end, "an end")) for end in (start, stop)))
    (length,) = sizes_in(count)
    return start + ops.cast(ops.iota(length), start.dtype) * ((stop - start) / larger(length - 1, 1))


@nd4j_op("reshape")
def reshape(arguments: Arguments, x: Output, shape: Output | None = None) -> Output:
    first = arguments.integer(0)
    has_order = -first in (_ROW_MAJOR, _COLUMN_MAJOR) or shape is not None
    given = arguments.integers[has_order:] if shape is None else sizes_in(shape)
    sizes = [-1 if same(size, -1) else size for size in given]
    if has_order and abs(first) == _COLUMN_MAJOR:
        return ops.transpose(ops.reshape(ops.transpose(x), sizes[::-1]))
    return ops.reshape(x, sizes)


@nd4j_op("transpose", "permute")
def transpose(arguments: Arguments, x: Output, order: Output | None = None) -> Output:
    return ops.transpose(x, (arguments.integers if order is None else ints_in(order)) or None)


@nd4j_op("expand_dims")
def expand_dims(arguments: Arguments, x: Output, axis: Output | None = None) -> Output:
    return ops.unsqueeze(x, arguments.integers[0] if axis is None else int_in(axis))


@nd4j_op("squeeze")
def squeeze(arguments: Arguments, x: Output, axes: Output | None = None) -> Output:
    return movement.squeeze_by_attribute(x, axes=arguments.integers if axes is None else ints_in(axes))


@nd4j_op("broadcast_to")
def broadcast_to(arguments: Arguments, x: Output, shape: Output) -> Output:
    return ops.broadcast_to(x, sizes_in(shape))


@nd4j_op("tile")
def tile(arguments: Arguments, x: Output, repeats: Output | None = None) -> Output:
    return movement.tile(x, size_tensor(list(arguments.integers if repeats is None else sizes_in(repeats))))


@nd4j_op("stack")
def stack(arguments: Arguments, *parts: Output) -> Output:
    return ops.stack(promoted(*parts), arguments.integer(0))


@nd4j_op("unstack")
def unstack(arguments: Arguments, x: Output) -> list[Output]:
    axis, count = normalize_axis(arguments.integer(0), x.rank), len(arguments.types)
    return [ops.squeeze(ops.narrow(x, axis, index, 1), axis) for index in range(count)]


@nd4j_op("concat")
def concat(arguments: Arguments, *parts: Output) -> Output:
    axis, parts = (int_in(parts[-1]), parts[:-1]) if arguments.flag(0) else (arguments.integer(0), parts)
    vectors = [part if part.rank else ops.reshape(part, [1]) for part in promoted(*parts)]
    # An empty array has lost its shape, and is stored as a vector.
    return ops.concat([part for part in vectors if part.shape != (0,)] or vectors[:1], axis)


@nd4j_op("split")
def split(arguments: Arguments, first: Output, second: Output | None = None) -> list[Output]:
    x, axis = first, arguments.integer(1)
    if second is not None:
        x, given = (second, first) if first.rank == 0 or same(product(first.shape), 1) else (first, second)
        axis = int_in(given)
    count, axis = arguments.integers[0], normalize_axis(axis, x.rank)
    require(0 < count <= MAX_SETTINGS, f"it cannot make {count} parts")
    require(equal_sizes(x.shape[axis] % count, 0), f"axis {axis} of {x.type} cannot be cut into {count} equal parts")
    return ops.split(x, axis, [x.shape[axis] // count] * count)


@nd4j_op("split_v")
def split_by_sizes(arguments: Arguments, x: Output, sizes: Output, axis: Output | None = None) -> list[Output]:
    along, given = normalize_axis(arguments.integer(0) if axis is None else int_in(axis), x.rank), sizes_in(sizes)
    rest = x.shape[along] - sum(size for size in given if size != -1)
    return ops.split(x, along, [rest if size == -1 else size for size in given])


@nd4j_op("slice")
def slice_(arguments: Arguments, x: Output, *bounds: Output) -> Output:
    numbers = [size for bound in bounds for size in sizes_in(bound)] or arguments.integers
    given = counted("the starts and sizes", numbers, 2 * x.rank)
    for axis, (start, length) in enumerate(zip(given[: x.rank], given[x.rank :], strict=True)):
        x = ops.narrow(x, axis, start, x.shape[axis] - start if length == -1 else length)
    return x


@nd4j_op("strided_slice")
def strided_slice(arguments: Arguments, x: Output, *bounds: Output) -> Output:
    open_start, ellipsis, open_end, new_axis, shrink = arguments.integers[:5]
    numbers = [size for bound in bounds for size in sizes_in(bound)] or arguments.integers[5:]
    count, spare = divmod(len(numbers), 3)
    require(not spare and count <= 64, "it needs a start, an end and a step for each axis")
    axis = 0
    for entry in range(count):
        (start, end, step), bit = numbers[entry::count], 1 << entry
        if ellipsis & bit:
            axis = x.rank - sum(not new_axis >> later & 1 for later in range(entry + 1, count))
            continue
        if new_axis & bit:
            x = ops.unsqueeze(x, axis)
        elif shrink & bit:
            x = x[(*[slice(None)] * axis, start)]
            continue
        else:
            x = slice_axis(x, axis, None if open_start & bit else start, None if open_end & bit else end, fixed(step))
        axis += 1
    return x


@nd4j_op("reverse")
def reverse(arguments: Arguments, x: Output, axes: Output | None = None) -> Output:
    for axis in arguments.integers if axes is None else ints_in(axes):
        x = slice_axis(x, normalize_axis(axis, x.rank), None, None, -1)
    return x


def _mirrored(x: Output, axis: int, before: Size, after: Size, skipped: int) -> Output:
    size = x.shape[axis]
    require(at_least(size - skipped - larger(before, after)), f"axis {axis} is too short to mirror so far")
    ends = [ops.narrow(x, axis, skipped, before), ops.narrow(x, axis, size - skipped - after, after)]
    low, high = (slice_axis(end, axis, None, None, -1) for end in ends)
    return ops.concat([low, x, high], axis)


@nd4j_op("pad")
def pad(arguments: Arguments, x: Output, paddings: Output, value: Output | None = None) -> Output:
    amounts, mode = counted("the paddings", sizes_in(paddings), 2 * x.rank), arguments.integer(0)
    require(mode in (0, 1, 2), f"there is no mode of padding {mode}")
    if mode == 0:
        filler = arguments.real(0, 0) if value is None else ops.cast(scalar(value, "the value"), x.dtype)
        return ops.pad(x, amounts[::2], amounts[1::2], filler)
    for axis in range(x.rank):
        if amounts[2 * axis : 2 * axis + 2] != (0, 0):
            x = _mirrored(x, axis, amounts[2 * axis], amounts[2 * axis + 1], skipped=int(mode == 1))
    return x


def _in_channels_first(arguments: Arguments, x: Output, to_depth: bool) -> Output:
    require_rank(x, "the input", 4)
    move, is_last = movement.space_to_depth if to_depth else movement.depth_to_space, arguments.integer(1)
    moved = move(ops.move_axis(x, 3, 1) if is_last else x, blocksize=arguments.integers[0])
    return ops.move_axis(moved, 1, 3) if is_last else moved


@nd4j_op("space_to_depth")
def space_to_depth(arguments: Arguments, x: Output) -> Output:
    return _in_channels_first(arguments, x, to_depth=True)


@nd4j_op("depth_to_space")
def depth_to_space(arguments: Arguments, x: Output) -> Output:
    return _in_channels_first(arguments, x, to_depth=False)


def _blocks(arguments: Arguments, settings: Sequence[Output]) -> tuple[list[int], Sequence[Size]]:
    """The block's shape, and the amounts before and after each of its axes."""
    block = ints_in(settings[0]) if len(settings) == 2 else [arguments.integers[0]] * 2
    require(min(block, default=0) > 0, f"the block {block} must have positive sizes")
    return block, counted("the borders", sizes_in(settings[-1]), 2 * len(block))


@nd4j_op("batch_to_space", "batch_to_space_nd")
def batch_to_space(arguments: Arguments, x: Output, *settings: Output) -> Output:
    block, crops = _blocks(arguments, settings)
    count = len(block)
    batch, spatial, rest = x.shape[0] // product(block), x.shape[1 : count + 1], x.shape[count + 1 :]
    x = ops.reshape(x, [*block, batch, *spatial, *rest])
    interleaved = [each for axis in range(count) for each in (count + 1 + axis, axis)]
    x = ops.transpose(x, [count, *interleaved, *range(2 * count + 1, x.rank)])
    x = ops.reshape(x, [batch, *(size * step for size, step in zip(spatial, block, strict=True)), *rest])
    for axis, (low, high) in enumerate(zip(crops[::2], crops[1::2], strict=True), 1):
        x = ops.narrow(x, axis, low, x.shape[axis] - low - high)
    return x


@nd4j_op("space_to_batch", "space_to_batch_nd")
def space_to_batch(arguments: Arguments, x: Output, *settings: Output) -> Output:
    block, pads = _blocks(arguments, settings)
    count = len(block)
    batch, rest = x.shape[0], x.shape[count + 1 :]
    x = ops.pad(x, [0, *pads[::2], *[0] * len(rest)], [0, *pads[1::2], *[0] * len(rest)])
    outer = [size // step for size, step in zip(x.shape[1:], block, strict=False)]
    x = ops.reshape(x, [batch, *(size for pair in zip(outer, block, strict=True) for size in pair), *rest])
    x = ops.transpose(x, [*range(2, 2 * count + 1, 2), 0, *range(1, 2 * count, 2), *range(2 * count + 1, x.rank)])
    return ops.reshape(x, [batch * product(block), *outer, *rest])
