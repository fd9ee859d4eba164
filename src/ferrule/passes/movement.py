"""Fewer and simpler ops that move elements. Every rule here is exact."""

from __future__ import annotations

from dataclasses import replace

import numpy as np

from ferrule.ir import Output, Shape, Size
from ferrule.ir.conditions import at_least, provably
from ferrule.ir.sizes import bounds, product
from ferrule.ir.types import is_float
from ferrule.ops.elementwise import Cast, Elementwise
from ferrule.ops.indexing import Gather
from ferrule.ops.movement import (
    Broadcast,
    Concat,
    Reshape,
    Slice,
    Transpose,
    broadcast_to,
    concat,
    move_axis,
    narrow,
    reshape,
    squeeze,
    transpose,
    with_size,
)
from ferrule.ops.reduction import Reduce
from ferrule.ops.sources import Iota
from ferrule.ops.windows import Conv
from ferrule.passes.queries import compact, function_of, source_of, uniform, used_once
from ferrule.rewrite import Declined, anything, either, of, rule

X = anything("x")


def _without_ones(shape: Shape) -> Shape:
    return tuple(size for size in shape if size != 1)


def with_rank(x: Output, rank: int) -> Output:
    """Write out the leading axes that broadcasting would add."""
    return reshape(x, (1,) * (rank - x.rank) + x.shape)


@rule(either(of(Reshape, X), of(Broadcast, X), of(Slice, X), of(Concat, X), of(Reduce, X)))
def drop_idle_movement(root: Output, x: Output) -> Output:
    op = root.op
    if isinstance(op, Slice) and (op.start, op.step) != (0, 1):
        return root
    return x if x.shape == root.shape else root


@rule(of(Reshape, of(Reshape, X)))
def merge_reshapes(root: Output, x: Output) -> Output:
    return reshape(x, root.shape)


@rule(of(Transpose, X))
def simplify_transpose(root: Output, x: Output) -> Output:
    assert isinstance(root.op, Transpose)
    if isinstance(x.op, Transpose):
        return transpose(source_of(x), [x.op.order[axis] for axis in root.op.order])
    moved = [axis for axis in root.op.order if x.shape[axis] != 1]
    return reshape(x, root.shape) if moved == sorted(moved) else root


@rule(of(Slice, of(Slice, X).named("inner")))
def merge_slices(root: Output, inner: Output, x: Output) -> Output | Declined:
    first, second = inner.op, root.op
    assert isinstance(first, Slice) and isinstance(second, Slice)
    if first.axis != second.axis:
        return Declined("they cut different axes")
    return narrow(x, first.axis, first.start + second.start * first.step, second.count, first.step * second.step)


@rule(of(Slice, of(Concat).named("joined")))
def slice_one_part(root: Output, joined: Output) -> Output | Declined:
    op = root.op
    assert isinstance(op, Slice) and isinstance(joined.op, Concat)
    start = op.start
    for part in joined.node.sources if op.axis == joined.op.axis and op.step > 0 else ():
        size = part.shape[op.axis]
        if bounds(start)[0] >= 0 and bounds(size - 1 - start - (op.count - 1) * op.step)[0] >= 0:
            return narrow(part, op.axis, start, op.count, op.step)
        start -= size
    return Declined("it is not known to lie within one part")


@rule(of(Concat))
def drop_empty_parts(root: Output) -> Output:
    assert isinstance(root.op, Concat)
    parts = [part for part in root.node.sources if part.shape[root.op.axis] != 0]
    return root if len(parts) == len(root.node.sources) else concat(parts or root.node.sources[:1], root.op.axis)


@rule(of(Broadcast, X))
def simplify_broadcast(root: Output, x: Output) -> Output:
    if isinstance(x.op, Broadcast):
        return broadcast_to(source_of(x), root.shape)
    return reshape(x, root.shape) if (1,) * (root.rank - x.rank) + x.shape == root.shape else root


@rule(either(of(Elementwise), of(Cast)))
def sink_broadcast_below_elementwise(root: Output) -> Output | Declined:
    sources = root.node.sources
    if not any(isinstance(source.node.op, Broadcast) for source in sources):
        return root
    if function_of(root) in ("divide", "remainder", "modulo") and not is_float(root.dtype):
        return Declined("a zero divisor is no error while the result is empty")
    return broadcast_to(root.op(*(source_of(x) if isinstance(x.op, Broadcast) else x for x in sources)), root.shape)


@rule(either(*(of(kind, of(Broadcast, X).named("wide")) for kind in (Reshape, Transpose, Slice))))
def sink_broadcast_below_movement(root: Output, wide: Output, x: Output) -> Output | Declined:
    op = root.op
    if product(x.shape) == 1:
        return broadcast_to(reshape(x, ()), root.shape)
    shape = (1,) * (wide.rank - x.rank) + x.shape
    if not all(size in (1, full) for size, full in zip(shape, wide.shape, strict=True)):
        return Declined("it is not known which axes are repeated")
    if isinstance(op, Reshape):
        if _without_ones(wide.shape) != _without_ones(root.shape):
            return Declined("axes are merged or split")
        sizes = iter(size for size, full in zip(shape, wide.shape, strict=True) if full != 1)
        return broadcast_to(reshape(x, [1 if full == 1 else next(sizes) for full in root.shape]), root.shape)
    x = reshape(x, shape)
    return broadcast_to(x if isinstance(op, Slice) and shape[op.axis] == 1 else op(x), root.shape)


@rule(of(Gather, X, anything("indices")))
def gather_as_slice(root: Output, x: Output, indices: Output) -> Output | Declined:
    assert isinstance(root.op, Gather)
    axis, size = root.op.axis, x.shape[root.op.axis]
    array = compact(indices)
    if array is None or array.shape != indices.shape or not array.size or array.dtype == np.uint64:
        return Declined("the indices are not constant")
    places = array.ravel().astype(np.int64)
    low, high = int(places.min()), int(places.max())
    # A gather's type already requires one entry.
    if (reach := max(high + 1, -low)) > 1 and not provably(at_least(size, reach)):
        return Declined("an index may be out of range, which the run must report")
    step = int(places[1] - places[0]) if places.size > 1 else 1
    if step == 0 or low < 0 <= high or (np.diff(places) != step).any():
        return Declined("the indices are not evenly spaced")
    start = int(places[0]) + (size if low < 0 else 0)
    return reshape(narrow(x, axis, start, places.size, step), root.shape)


def _counted_axis(index: Output, size: Size, rank: int) -> int | None:
    """The axis along which an index counts from 0 to `size`, if it does nothing else."""
    count = source_of(index) if isinstance(index.op, Reshape) else index
    if not isinstance(count.op, Iota) or count.shape != (size,) or _without_ones(index.shape) != (size,):
        return None
    return rank - index.rank + index.shape.index(size)


@rule(of(Gather))
def gather_whole_axis(root: Output) -> Output | Declined:
    """An index that only counts, as a sampling op's channels do, selects nothing. Its axis can then fill vectors."""
    assert isinstance(root.op, Gather)
    (x, *indices), first = root.node.sources, root.op.axis
    rank = root.rank - x.rank + len(indices)
    for number, index in reversed(list(enumerate(indices))):
        axis = _counted_axis(index, x.shape[first + number], rank)
        others = [other for place, other in enumerate(indices) if place != number]
        if axis is None or not others or number in (0, len(indices) - 1):
            continue
        if all(other.rank < rank - axis or other.shape[axis - rank] == 1 for other in others):
            others = [squeeze(with_rank(other, rank), axis) for other in others]
            return move_axis(root.op(move_axis(x, first + number, -1), *others), -1, first + axis)
    return Declined("every index selects")


def _is_zeros(part: Output) -> bool:
    return uniform(source_of(part) if isinstance(part.op, Broadcast) else part) == 0


@rule(of(Conv, of(Concat).named("padded"), anything("weights")))
def fold_padding_into_conv(root: Output, padded: Output, weights: Output) -> Output | Declined:
    op = root.op
    assert isinstance(op, Conv) and isinstance(padded.op, Concat)
    axis, parts = padded.op.axis, list(padded.node.sources)
    if axis < 2 or not (_is_zeros(parts[0]) or _is_zeros(parts[-1])):
        return Declined("the input has no border of zeros")
    before, after = op.before[axis - 2], op.after[axis - 2]
    if len(parts) > 1 and _is_zeros(parts[0]):
        before += parts.pop(0).shape[axis]
    if len(parts) > 1 and _is_zeros(parts[-1]):
        after += parts.pop().shape[axis]
    if len(parts) > 1 and not used_once(padded):
        return Declined("the other parts would be joined twice")
    widened = replace(op, before=with_size(op.before, axis - 2, before), after=with_size(op.after, axis - 2, after))
    return widened(concat(parts, axis), weights)


RULES = (
    drop_idle_movement,
    merge_reshapes,
    simplify_transpose,
    merge_slices,
    slice_one_part,
    drop_empty_parts,
    simplify_broadcast,
    sink_broadcast_below_elementwise,
    sink_broadcast_below_movement,
    gather_as_slice,
    gather_whole_axis,
    fold_padding_into_conv,
)
