"""Layers that work on the last axis, or on each element."""

from __future__ import annotations

from typing import Any

from ferrule import ops
from ferrule.errors import ShapeError
from ferrule.ir import Output, Size
from ferrule.ir.node import originating
from ferrule.ir.sizes import product
from ferrule.nn.activations import Activation, activated, default_initializer
from ferrule.nn.graphs import Graphs, Sequences, map_rows, rows_of, with_rows
from ferrule.nn.initializers import InitializerLike, Normal
from ferrule.nn.module import Module
from ferrule.nn.variables import Variable, current_trace, is_training
from ferrule.ops.checks import require
from ferrule.ops.elementwise import at_least_float32
from ferrule.ops.movement import along_axis
from ferrule.ops.random import uniform
from ferrule.ops.training import BatchNormalize, Variance

# How errors tell an index that `checked_take` has moved.
FROM_ZERO = "which count from 0"


def positive(value: Any, what: str) -> int:
    require(hasattr(value, "__index__") and value > 0, f"{what} must be a whole number above 0, not {value!r}")
    return int(value)


def checked_rate(rate: float) -> float:
    require(0 <= rate < 1, f"the rate of dropping must be at least 0 and below 1, not {rate}")
    return rate


def checked_take(table: Output, indices: Output, what: str) -> Output:
    """Negative indices are moved out of range, so that the gather reports them and does not count from the end."""
    require(indices.dtype.kind in "iu", f"class and row numbers must be integers, not {indices.type}; cast them")
    with originating([f"{what}, {FROM_ZERO}"]):
        indices = ops.cast(indices, "int64")
        return ops.take(table, ops.where(ops.less(indices, 0), indices - table.shape[0], indices))


class Weighted(Module):
    """A layer with a width, a weight, perhaps a bias, and an activation that decides the default initializer."""

    def __init__(
        self,
        width: int,
        activation: Activation = None,
        *,
        bias: bool = True,
        initializer: InitializerLike | None = None,
        bias_initializer: InitializerLike = "zeros",
    ) -> None:
        self.width, self.activation = positive(width, f"the width of {type(self).__name__}"), activation
        self.initializer = default_initializer(activation) if initializer is None else initializer
        self.bias_initializer = bias_initializer if bias else None

    def _biased(self, y: Output, axis: int = -1) -> Output:
        if self.bias_initializer is None:
            return y
        return y + along_axis(self.variable("bias", [self.width], self.bias_initializer), axis, y.rank)


class Dense(Weighted):
    """`activation(x @ weight + bias)` along the last axis."""

    def __call__(self, x: Any) -> Any:
        rows = at_least_float32(rows_of(x))
        require(rows.rank > 1, f"Dense needs a row of features for each sample, not {rows.type}; use x[:, None]")
        weight = self.variable("weight", (rows.shape[-1], self.width), self.initializer)
        return activated(self.activation, with_rows(x, self._biased(rows @ weight)))


class Embedding(Module):
    """A row of `width` numbers for each of the integers below `count`. If `sparse`, steps touch only the rows used."""

    weight: Variable

    def __init__(
        self, count: int, width: int, *, initializer: InitializerLike | None = None, sparse: bool = False
    ) -> None:
        self.sparse = sparse
        self.shape = (positive(count, "the count of Embedding"), positive(width, "the width of Embedding"))
        self.initializer = Normal() if initializer is None else initializer

    def __call__(self, x: Any) -> Any:
        table = self.variable("weight", self.shape, self.initializer)
        self.weight.sparse |= self.sparse
        rows = checked_take(table, rows_of(x), "the row numbers of an Embedding")
        # A vertex keeps one row, so those of its several categories add up.
        return with_rows(x, ops.reduce_sum(rows, 1) if isinstance(x, Graphs) else rows)


class LayerNorm(Module):
    """Over the last axis."""

    def __init__(self, epsilon: float = 1e-5) -> None:
        self.epsilon = epsilon

    def __call__(self, x: Any) -> Any:
        rows = at_least_float32(rows_of(x))
        scale, bias = self.variable("scale", rows.shape[-1:], "ones"), self.variable("bias", rows.shape[-1:], "zeros")
        return with_rows(x, ops.normalize(rows, -1, self.epsilon) * scale + bias)


class BatchNorm(Module):
    """Over all axes but the channels, axis 1. Each step keeps `momentum` of the running mean and biased variance."""

    mean: Variable
    variance: Variable

    def __init__(self, momentum: float = 0.9, epsilon: float = 1e-5) -> None:
        require(0 <= momentum <= 1, f"the momentum of BatchNorm must be from 0 to 1, not {momentum}")
        self.momentum, self.epsilon = momentum, epsilon

    def __call__(self, x: Any) -> Any:
        if isinstance(x, Sequences):
            raise ShapeError("BatchNorm would count the padding of sequences; use LayerNorm")
        rows = at_least_float32(x.vertices if isinstance(x, Graphs) else rows_of(x))
        require(rows.rank > 1, f"BatchNorm takes [batch, channels, ...], not {rows.type}")
        shape, axes = rows.shape[1:2], [0, *range(2, rows.rank)]
        scale, bias = self.variable("scale", shape, "ones"), self.variable("bias", shape, "zeros")
        mean = self.variable("mean", shape, "zeros", trainable=False)
        variance = self.variable("variance", shape, "ones", trainable=False)
        scale, bias = (along_axis(value, 1, rows.rank) for value in (scale, bias))
        if not is_training() or getattr(self, "_frozen", False):
            mean, variance = (along_axis(value, 1, rows.rank) for value in (mean, variance))
            return with_rows(x, (rows - mean) * (scale / ops.sqrt(variance + self.epsilon)) + bias)
        count, updates = product(rows.shape[axis] for axis in axes), current_trace().updates
        mean = _over_ranks(ops.reduce_mean(rows, axes, keep=True), count)
        variance = _over_ranks(Variance(tuple(axes))(rows, mean), count)
        for running, seen in ((self.mean, mean), (self.variance, variance)):
            seen = ops.reshape(seen, running.shape)
            updates[running] = updates.get(running, running()) * self.momentum + seen * (1 - self.momentum)
        return with_rows(x, BatchNormalize()(rows, mean, scale / ops.sqrt(variance + self.epsilon), bias))


def _over_ranks(mean: Output, count: Size) -> Output:
    """From this rank's mean of `count` numbers, that of all ranks' numbers."""
    if (total := current_trace().total) is None:
        return mean
    sums = total(ops.concat([ops.reshape(mean, [-1]), ops.full([1], 1, mean.dtype)]) * count)
    return ops.reshape(sums[:-1] / sums[-1], mean.shape)


class Dropout(Module):
    """In training, zeroes each element with the chance `rate` and scales up the others."""

    def __init__(self, rate: float = 0.5) -> None:
        self.rate = checked_rate(rate)

    def __call__(self, x: Any) -> Any:
        return map_rows(self._drop, x) if is_training() and self.rate else x

    def _drop(self, x: Output) -> Output:
        kept = ops.greater_equal(uniform(x.shape, "float32", current_trace().new_key()), self.rate)
        return ops.where(kept, at_least_float32(x) * (1 / (1 - self.rate)), 0)
