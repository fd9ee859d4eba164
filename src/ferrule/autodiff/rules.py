"""The gradient of each op that has one result. A composite without a rule is differentiated through its decomposition.

A rule takes the op, the number of the input that is asked about, the gradient of the result, the result and the inputs.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from ferrule import ops
from ferrule.autodiff.elementwise import elementwise
from ferrule.autodiff.values import Piece, flip, sum_to
from ferrule.ir import Output, Shape, Size
from ferrule.ir.sizes import larger, product
from ferrule.ir.types import INT64
from ferrule.ops.checks import broadcast_shapes
from ferrule.ops.derivatives import ConvWeightGradient, PoolWinners, Unpool
from ferrule.ops.elementwise import RelaxedCast, at_least_float32
from ferrule.ops.indexing import indices_along_axis
from ferrule.ops.layers import LogSoftmax, MaskedAttention
from ferrule.ops.movement import positions, with_size
from ferrule.ops.recurrence import recur
from ferrule.ops.sparse import Propagate
from ferrule.ops.training import (
    AttentionGradient,
    BatchNormalize,
    CrossEntropy,
    GeluGradient,
    NormalizeGradient,
    Swish,
    SwishGradient,
    Variance,
)
from ferrule.ops.windows import Windowed

# Movement


def _transpose(op: ops.Transpose, index: int, g: Output, y: Output, x: Output) -> Output:
    return ops.transpose(g, [op.order.index(axis) for axis in range(x.rank)])


def _slice(op: ops.Slice, index: int, g: Output, y: Output, x: Output) -> Piece:
    axis, start, gap = op.axis, op.start, abs(op.step)
    if op.step < 0:
        g, start = flip(g, axis), start + (op.count - 1) * op.step
    if gap > 1:
        none = (0,) * (x.rank + 1)
        g = ops.pad(ops.unsqueeze(g, axis + 1), none, with_size(none, axis + 1, gap - 1))
        g = ops.reshape(g, with_size(y.shape, axis, op.count * gap))
        g = ops.narrow(g, axis, 0, larger((op.count - 1) * gap + 1, 0))
    return Piece(axis, start, g)


def _concat(op: ops.Concat, index: int, g: Output, y: Output, *parts: Output) -> Output:
    start: Size = sum(part.shape[op.axis] for part in parts[:index])
    return ops.narrow(g, op.axis, start, parts[index].shape[op.axis])


# Indexing


def _gather(op: ops.Gather, index: int, g: Output, y: Output, x: Output, *indices: Output) -> Output:
    # A scatter indexes leading axes, so those before the indexed ones go behind them for a while.
    def swapped(first: int, second: int, rank: int) -> list[int]:
        return [*range(first, first + second), *range(first), *range(first + second, rank)]

    count = len(indices)
    zeros = ops.transpose(ops.full(x.shape, 0, x.dtype), swapped(op.axis, count, x.rank))
    updates = ops.transpose(g, swapped(op.axis, y.rank - x.rank + count, y.rank))
    return ops.transpose(ops.scatter(zeros, indices, updates, "add"), swapped(count, op.axis, x.rank))


def _scatter(op: ops.Scatter, index: int, g: Output, y: Output, x: Output, updates: Output, *indices: Output) -> Output:
    selection = broadcast_shapes(*(each.shape for each in indices))
    spread = ops.broadcast_to(updates, (*selection, *x.shape[len(indices) :]))

    def here(value: Output) -> Output:
        """A value for each place, as the input that is asked about sees it."""
        return ops.gather(value, indices) if index else value

    def merged(function: Callable[[Output, bool], Output], combine: str) -> tuple[Output, Output]:
        """A function of that input's elements, and its combination over all elements that share their place."""
        parts = function(x, False), function(spread, True)
        return parts[index], here(ops.scatter(parts[0], indices, parts[1], combine))

    result = here(g)
    if op.combine == "replace":  # Of several updates to one place, only the last has any effect.
        turns = ops.reshape(ops.iota(product(selection)), selection)
        last = ops.scatter(ops.full(x.shape[: len(indices)], -1, INT64), indices, turns, "maximum")
        stays = ops.equal(here(last), turns if index else -1)
        result = ops.where(ops.unsqueeze(stays, range(stays.rank, result.rank)), result, 0)
    elif op.combine == "multiply":  # The product of the others. Zeros are set apart, since they cannot be divided out.
        factor, factors = merged(lambda v, _: ops.where(ops.equal(v, 0), 1, v), "multiply")
        is_zero, zeros = merged(lambda v, _: ops.cast(ops.equal(v, 0), INT64), "add")
        zero, zero_sum = merged(lambda v, _: ops.where(ops.equal(v, 0), v, 0), "add")
        others = zeros - is_zero
        result *= (
            factors / factor * ops.where(ops.equal(others, 0), 1, ops.where(ops.equal(others, 1), zero_sum - zero, 0))
        )
    elif op.combine != "add":
        hit, hits = merged(
            lambda v, moved: ops.cast(ops.equal(v, ops.gather(y, indices) if moved else y), v.dtype), "add"
        )
        result = result * hit / hits
    return sum_to(result, updates.shape) if index else result


def _propagate(op: Propagate, index: int, g: Output, y: Output, x: Output, *edges: Output) -> Output:
    sources, targets, *weights = edges
    if index == 0:
        return Propagate(x.shape[0])(g, targets, sources, *weights)
    return ops.reduce_sum(ops.take(g, targets) * ops.take(x, sources), 1)


# Reductions


def _products_before(x: Output, axis: int) -> Output:
    none = (0,) * x.rank
    return ops.narrow(
        ops.pad(ops.cumulative("multiply", x, axis), with_size(none, axis, 1), none, 1), axis, 0, x.shape[axis]
    )


def _reduce(op: ops.Reduce, index: int, g: Output, y: Output, x: Output) -> Output:
    if op.combine == "add":
        return ops.broadcast_to(g, x.shape)
    if op.combine == "mean":
        return ops.broadcast_to(
            ops.cast(at_least_float32(g) / product(x.shape[axis] for axis in op.axes), x.dtype), x.shape
        )
    if op.combine == "multiply":  # With no division, so that zeros are right too.
        for axis in op.axes:
            g = g * _products_before(x, axis) * flip(_products_before(flip(x, axis), axis), axis)
            x = ops.reduce_product(x, axis, keep=True)
        return g
    hit = ops.equal(x, y) | ops.is_nan(x)
    count = ops.reduce_sum(at_least_float32(hit), op.axes, keep=True)
    return ops.where(hit, ops.cast(at_least_float32(g) / ops.cast(count, at_least_float32(g).dtype), x.dtype), 0)


def _discounted(later: Output, g: Output, x: Output) -> list[Output]:
    return [(later + g) * x]


def _cumulative(op: ops.Cumulative, index: int, g: Output, y: Output, x: Output) -> Output:
    axis = op.axis
    if op.combine == "add":
        return flip(ops.cumulative("add", flip(g, axis), axis), axis)
    if op.combine == "multiply":
        sequences = [flip(ops.move_axis(value, axis, 0)) for value in (g, x)]
        (later,) = recur(_discounted, [ops.full(sequences[0].shape[1:], 0, x.dtype)], sequences)
        return _products_before(x, axis) * (g + ops.move_axis(flip(ops.narrow(later, 0, 0, x.shape[axis])), 0, axis))
    holders = ops.cumulative("maximum", ops.where(ops.equal(x, y) | ops.is_nan(x), positions(x.shape, axis), 0), axis)
    return ops.scatter(ops.full(x.shape, 0, x.dtype), indices_along_axis(holders, axis), g, "add")


# Products and windows


def _matmul(op: ops.MatMul, index: int, g: Output, y: Output, a: Output, b: Output) -> Output:
    if index == 0:
        if type(b.op) is ops.Cast:  # Narrow weights stay narrow only if the product reads their cast itself.
            return sum_to(g @ b.op(ops.move_axis(b.node.sources[0], -1, -2)), a.shape)
        return sum_to(g @ ops.move_axis(b, -1, -2), a.shape)
    if not all(size == 1 for size in b.shape[:-2]):
        return sum_to(ops.move_axis(a, -1, -2) @ g, b.shape)
    # One long product, and not one for each of the batch. It comes out laid out like the weights that are stored.
    a, g = (ops.reshape(value, (product(value.shape[:-1]), value.shape[-1])) for value in (a, g))
    is_turned = b.op == ops.Transpose((1, 0))
    return ops.reshape(ops.transpose(ops.transpose(g) @ a) if is_turned else ops.transpose(a) @ g, b.shape)


def _geometry(op: Windowed) -> tuple[Any, Any, Shape, Shape]:
    return op.strides, op.dilations, op.before, op.after


def _spread_back(op: ops.Conv | ConvWeightGradient, g: Output, weights: Output, x: Output) -> Output:
    """The adjoint of a convolution. Its far end is cropped or extended to the size of `x`."""
    axes = zip(g.shape[2:], weights.shape[2:], op.strides, op.dilations, op.before, x.shape[2:], strict=True)
    after = tuple((n - 1) * stride + (taps - 1) * gap + 1 - low - size for n, taps, stride, gap, low, size in axes)
    return ops.ConvTranspose(op.strides, op.dilations, op.before, after, op.groups)(g, weights)


def _conv(op: ops.Conv, index: int, g: Output, y: Output, x: Output, weights: Output) -> Output:
    if index == 0:
        return _spread_back(op, g, weights, x)
    return ConvWeightGradient(*_geometry(op), weights.shape[2:], op.groups)(x, g)


def _conv_transpose(op: ops.ConvTranspose, index: int, g: Output, y: Output, x: Output, weights: Output) -> Output:
    before, after = (tuple(larger(size, 0) for size in sizes) for sizes in (op.before, op.after))
    for axis, (low, high) in enumerate(zip(op.before, op.after, strict=True), 2):  # Crop what was extended.
        start = larger(-low, 0)
        g = ops.narrow(g, axis, start, g.shape[axis] - start - larger(-high, 0))
    if index == 0:
        return ops.Conv(op.strides, op.dilations, before, after, op.groups)(g, weights)
    return ConvWeightGradient(op.strides, op.dilations, before, after, weights.shape[2:], op.groups)(g, x)


def _weight_gradient(op: ConvWeightGradient, index: int, g: Output, y: Output, x: Output, other: Output) -> Output:
    return ops.Conv(*_geometry(op), op.groups)(x, g) if index else _spread_back(op, other, g, x)


def _pool(op: ops.Pool, index: int, g: Output, y: Output, x: Output) -> Output:
    winners = [PoolWinners(*_geometry(op), op.window)(x)] if op.combine == "maximum" else []
    return Unpool(*_geometry(op), op.window, x.shape[2:])(g, *winners)


def _unpool(op: Unpool, index: int, g: Output, y: Output, values: Output, winners: Output | None = None) -> Output:
    if winners is None:
        return ops.Pool(*_geometry(op), op.window, "add")(g)
    flat = ops.reshape(g, (*g.shape[:2], product(op.space)))
    return ops.where(ops.less(winners, 0), 0, ops.gather(flat, [*indices_along_axis(winners, 2)[:2], winners]))


# Layers


def _softmax(op: ops.Softmax, index: int, g: Output, y: Output, x: Output) -> Output:
    g, y = at_least_float32(g), at_least_float32(y)
    return ops.cast(y * (g - ops.reduce_sum(g * y, op.axis, keep=True)), x.dtype)


def _log_softmax(op: LogSoftmax, index: int, g: Output, y: Output, x: Output) -> Output:
    g = at_least_float32(g)
    return ops.cast(g - ops.softmax(at_least_float32(x), op.axis) * ops.reduce_sum(g, op.axis, keep=True), x.dtype)


def _normalize(op: ops.Normalize, index: int, g: Output, y: Output, x: Output) -> Output:
    return NormalizeGradient(op.axes, op.epsilon, op.centered)(g, x)


def _attention(op: ops.Attention, index: int, g: Output, y: Output, *inputs: Output) -> Output:
    """Not for the mask, whose gradient is as large as the scores, and comes from the decomposition."""
    gradient = AttentionGradient(op.scale, isinstance(op, MaskedAttention), index)(g, *inputs)
    return sum_to(gradient, inputs[index].shape)


def _cross_entropy(op: CrossEntropy, index: int, g: Output, y: Output, logits: Output, labels: Output) -> Output:
    shares = ops.softmax(at_least_float32(logits))
    return ops.cast(ops.where(op.is_label(logits, labels), shares - 1, shares) * at_least_float32(g), logits.dtype)


def _swish(op: Swish, index: int, g: Output, y: Output, x: Output, *factor: Output) -> Output:
    return op(x, g) if index else SwishGradient()(g * factor[0] if factor else g, x)


def _variance(op: Variance, index: int, g: Output, y: Output, x: Output, center: Output) -> Output:
    if index:
        return (center - ops.reduce_mean(x, op.axes, keep=True)) * g * 2
    return BatchNormalize()(x, center, g * 2 / product(x.shape[axis] for axis in op.axes), ops.constant(0, x.dtype))


def _batch_normalize(op: BatchNormalize, index: int, g: Output, y: Output, *inputs: Output) -> Output:
    x, center, gain, _ = inputs
    if index == 0:
        return g * gain
    if index == 1:  # Summed first, which shares the pass with the bias's gradient.
        return sum_to(-sum_to(g, broadcast_shapes(center.shape, gain.shape)) * gain, center.shape)
    return sum_to(g * (x - center) if index == 2 else g, inputs[index].shape)


RULES: dict[type, Callable[..., Output | Piece]] = {
    ops.Elementwise: elementwise,
    **dict.fromkeys([ops.Cast, RelaxedCast], lambda op, index, g, y, x: ops.cast(g, x.dtype)),
    ops.Reshape: lambda op, index, g, y, x: ops.reshape(g, x.shape),
    ops.Broadcast: lambda op, index, g, y, x: sum_to(g, x.shape),
    ops.Transpose: _transpose,
    ops.Slice: _slice,
    ops.Concat: _concat,
    ops.Gather: _gather,
    ops.Scatter: _scatter,
    Propagate: _propagate,
    ops.Reduce: _reduce,
    ops.Cumulative: _cumulative,
    ops.MatMul: _matmul,
    ops.Conv: _conv,
    ops.ConvTranspose: _conv_transpose,
    ConvWeightGradient: _weight_gradient,
    ops.Pool: _pool,
    Unpool: _unpool,
    ops.Softmax: _softmax,
    LogSoftmax: _log_softmax,
    ops.Normalize: _normalize,
    ops.Gelu: lambda op, index, g, y, x: GeluGradient(op.approximate)(g, x),
    **dict.fromkeys([ops.Attention, MaskedAttention], _attention),
    CrossEntropy: _cross_entropy,
    Variance: _variance,
    Swish: _swish,
    BatchNormalize: _batch_normalize,
}
