"""Ops that read or write at positions which tensors give, or that find such positions."""

from __future__ import annotations

import math

from ferrule import ops
from ferrule.formats.onnx.entries.common.operands import unwrapped
from ferrule.formats.onnx.registry import onnx_op
from ferrule.ir import Output, Size
from ferrule.ir.sizes import larger, product
from ferrule.ir.types import INT64, STRING
from ferrule.ops.builders.arguments import one_of, require_rank, scalar, shaped
from ferrule.ops.builders.indexing import gather_nd, non_zero, scatter_nd, scatter_reducing
from ferrule.ops.checks import normalize_axis, require
from ferrule.ops.indexing import indices_along_axis
from ferrule.ops.known import known_sizes
from ferrule.ops.movement import along_axis, positions, with_size


@onnx_op("Gather")
def gather(x: Output, indices: Output, *, axis: int = 0) -> Output:
    return ops.take(x, indices, axis)


@onnx_op("GatherElements")
def gather_elements(x: Output, indices: Output, *, axis: int = 0) -> Output:
    return ops.take_along_axis(x, indices, axis)


@onnx_op("Scatter", "ScatterElements")
def scatter_elements(x: Output, indices: Output, updates: Output, *, axis: int = 0, reduction: str = "none") -> Output:
    require_rank(indices, "indices", x.rank)
    return scatter_reducing(x, indices_along_axis(indices, axis), shaped(updates, indices.shape, "updates"), reduction)


@onnx_op("TensorScatter")
def tensor_scatter(
    cache: Output, update: Output, starts: Output | None = None, *, axis: int = -2, mode: str = "linear"
) -> Output:
    axis = normalize_axis(axis, cache.rank)
    require(axis > 0, "the sequence axis cannot be the batch axis")
    require_rank(update, "the update", cache.rank)
    update = shaped(update, with_size(cache.shape, axis, update.shape[axis]), "the update")
    *leading, places = (positions(update.shape[: axis + 1], other) for other in range(axis + 1))
    if starts is not None:
        places = places + along_axis(shaped(starts, cache.shape[:1], "write_indices"), 0, axis + 1)
    if one_of("mode", mode, ("linear", "circular")) == "circular":
        places = places % larger(cache.shape[axis], 1)
    return ops.scatter(cache, [*leading, unwrapped(places, cache.shape[axis])], update)


@onnx_op("ReverseSequence")
def reverse_sequence(x: Output, lengths: Output, *, batch_axis: int = 1, time_axis: int = 0) -> Output:
    require({batch_axis, time_axis} == {0, 1}, "batch_axis and time_axis must be 0 and 1, in either order")
    require_rank(x, "the input", 2, math.inf)
    ends = along_axis(shaped(lengths, (x.shape[batch_axis],), "sequence_lens"), batch_axis, 2)
    times = positions(x.shape[:2], time_axis)
    sources = ops.where(ops.less(times, ends) | ops.less(ends, 0), ends - 1 - times, times)
    return ops.gather(x, indices_along_axis(unwrapped(sources, x.shape[time_axis]), time_axis))


@onnx_op("Trilu")
def triangle(x: Output, diagonal: Output | None = None, *, upper: int = 1) -> Output:
    require_rank(x, "the input", 2, math.inf)
    offsets = positions(x.shape[-2:], 1) - positions(x.shape[-2:], 0)
    border = 0 if diagonal is None else scalar(diagonal, "k")
    kept = ops.greater_equal(offsets, border) if upper else ops.less_equal(offsets, border)
    return ops.where(kept, x, "" if x.dtype == STRING else 0)


@onnx_op("OneHot")
def one_hot(indices: Output, depth: Output, values: Output, *, axis: int = -1) -> Output:
    count = ops.cast(scalar(depth, "depth"), INT64)
    wanted = ops.unsqueeze(ops.cast(indices, INT64), axis)
    wanted = ops.where(ops.less(wanted, 0), wanted + count, wanted)
    values = shaped(values, (2,), "values")
    return ops.where(ops.equal(wanted, along_axis(ops.count_up(count), axis, wanted.rank)), values[1], values[0])


@onnx_op("Compress")
def compress(x: Output, condition: Output, *, axis: int | None = None) -> Output:
    require_rank(condition, "the condition", 1)
    if axis is None:
        x, axis = ops.reshape(x, [product(x.shape)]), 0
    return ops.take(x, ops.true_positions(condition[: x.shape[normalize_axis(axis, x.rank)]]), axis)


def _top(x: Output, count: Size, axis: int, largest: bool) -> tuple[Output, Output]:
    order = ops.arg_sort(x, axis, count, descending=largest)
    return ops.take_along_axis(x, order, axis), order


@onnx_op("TopK", since=10)
def top_k(x: Output, k: Output, *, axis: int = -1, largest: int = 1, sorted: int = 1) -> tuple[Output, Output]:
    return _top(x, known_sizes(scalar(k, "K"))[0], axis, bool(largest))


@onnx_op("TopK")
def top_k_by_attribute(x: Output, *, k: int, axis: int = -1) -> tuple[Output, Output]:
    return _top(x, k, axis, largest=True)


onnx_op("GatherND")(gather_nd)
onnx_op("ScatterND")(scatter_nd)
onnx_op("NonZero")(non_zero)
