"""Ops that read or write at positions which tensors give, or that find such positions."""

from __future__ import annotations

import math
from collections.abc import Sequence

from ferrule import ops
from ferrule.formats.onnx.entries.common.arguments import one_of, shaped, widen
from ferrule.formats.onnx.entries.common.coordinates import unravel
from ferrule.formats.onnx.entries.common.operands import unwrapped
from ferrule.formats.onnx.registry import onnx_op
from ferrule.ir import Output, Size
from ferrule.ir.sizes import fixed, larger, product
from ferrule.ir.types import BOOL, INT64, STRING, is_float
from ferrule.ops.arguments import require_rank, scalar
from ferrule.ops.checks import normalize_axis, require
from ferrule.ops.elementwise import relaxed_cast
from ferrule.ops.indexing import indices_along_axis
from ferrule.ops.known import known_sizes
from ferrule.ops.movement import along_axis, positions, with_size

_COMBINERS = {"none": "replace", "add": "add", "mul": "multiply", "max": "maximum", "min": "minimum", "mean": "add"}


@onnx_op("Gather")
def gather(x: Output, indices: Output, *, axis: int = 0) -> Output:
    return ops.take(x, indices, axis)


@onnx_op("GatherElements")
def gather_elements(x: Output, indices: Output, *, axis: int = 0) -> Output:
    return ops.take_along_axis(x, indices, axis)


def _coordinates(indices: Output) -> list[Output]:
    """An index tensor for each entry of the last axis."""
    require_rank(indices, "indices", 1, math.inf)
    return [indices[..., component] for component in range(fixed(indices.shape[-1]))]


@onnx_op("GatherND")
def gather_nd(x: Output, indices: Output, *, batch_dims: int = 0) -> Output:
    coordinates = _coordinates(indices)
    require(0 <= batch_dims < min(x.rank, indices.rank), f"batch_dims is {batch_dims}, which leaves no axis to index")
    x = shaped(x, (*indices.shape[:batch_dims], *x.shape[batch_dims:]), "to match the batch of the indices, the data")
    if not coordinates and not batch_dims:
        return ops.broadcast_to(x, (*indices.shape[:-1], *x.shape))
    return ops.gather(x, [*(positions(indices.shape[:-1], axis) for axis in range(batch_dims)), *coordinates])


def _scatter(x: Output, indices: Sequence[Output], updates: Output, reduction: str) -> Output:
    combine = _COMBINERS[one_of("reduction", reduction, _COMBINERS)]
    if x.dtype == BOOL:
        combine = {"add": "maximum", "multiply": "minimum"}.get(combine, combine)
    if reduction != "mean":
        return ops.scatter(x, indices, updates, combine)
    wide = widen(x).dtype if is_float(x.dtype) or x.dtype.itemsize == 8 else INT64
    counts = ops.scatter(ops.full(x.shape, 1, wide), indices, ops.constant(1, wide), "add")
    if is_float(wide):
        return relaxed_cast(ops.scatter(ops.cast(x, wide), indices, ops.cast(updates, wide), "add") / counts, x.dtype)
    # Quotients and remainders are summed apart, so that a sum which would overflow still has its mean.
    old, new, shares = ops.cast(x, wide), ops.cast(updates, wide), ops.gather(counts, indices)
    whole = ops.scatter(ops.divide(old, counts), indices, ops.divide(new, shares), "add")
    rest = ops.scatter(ops.remainder(old, counts), indices, ops.remainder(new, shares), "add")
    return ops.cast(whole + ops.divide(rest - rest % counts, counts), x.dtype)


@onnx_op("Scatter", "ScatterElements")
def scatter_elements(x: Output, indices: Output, updates: Output, *, axis: int = 0, reduction: str = "none") -> Output:
    require_rank(indices, "indices", x.rank)
    return _scatter(x, indices_along_axis(indices, axis), shaped(updates, indices.shape, "updates"), reduction)


@onnx_op("ScatterND")
def scatter_nd(x: Output, indices: Output, updates: Output, *, reduction: str = "none") -> Output:
    coordinates = _coordinates(indices)
    updates = shaped(updates, (*indices.shape[:-1], *x.shape[len(coordinates) :]), "updates")
    if not coordinates:
        return _scatter(x[None], [ops.full(indices.shape[:-1], 0, INT64)], updates, reduction)[0]
    return _scatter(x, coordinates, updates, reduction)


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


@onnx_op("NonZero")
def non_zero(x: Output) -> Output:
    found = ops.true_positions(ops.not_equal(x, "") if x.dtype == STRING else x)
    return ops.stack(unravel(found, x.shape)) if x.rank else ops.full((0, *found.shape), 0, INT64)


def _top(x: Output, count: Size, axis: int, largest: bool) -> tuple[Output, Output]:
    order = ops.arg_sort(x, axis, count, descending=largest)
    return ops.take_along_axis(x, order, axis), order


@onnx_op("TopK", since=10)
def top_k(x: Output, k: Output, *, axis: int = -1, largest: int = 1, sorted: int = 1) -> tuple[Output, Output]:
    return _top(x, known_sizes(scalar(k, "K"))[0], axis, bool(largest))


@onnx_op("TopK")
def top_k_by_attribute(x: Output, *, k: int, axis: int = -1) -> tuple[Output, Output]:
    return _top(x, k, axis, largest=True)
