"""The composites that networks are made of. Short floats are computed in float32 and rounded once."""

from __future__ import annotations

import math
from dataclasses import dataclass

from ferrule.ir import Output, TensorType
from ferrule.ops.checks import (
    broadcast_shapes,
    common_dtype,
    common_size,
    normalize_axes,
    normalize_axis,
    require,
    require_axes,
    require_broadcasts_to,
    require_float,
)
from ferrule.ops.composite import Composite
from ferrule.ops.elementwise import at_least_float32, cast, equal, erf, exp, less, log1p, sqrt, tanh, where
from ferrule.ops.movement import move_axis
from ferrule.ops.reduction import Axes, reduce_max, reduce_mean, reduce_sum

HIDING = -1e30


@dataclass(frozen=True)
class Softmax(Composite):
    """Exponentials of `x`, scaled to sum to one along `axis`."""

    axis: int

    def infer(self, x: TensorType) -> TensorType:
        require_float(x)
        require_axes([self.axis], x)
        return x

    def decompose(self, x: Output) -> Output:
        wide = at_least_float32(x)
        weights = exp(wide - reduce_max(wide, self.axis, keep=True))
        return cast(weights / reduce_sum(weights, self.axis, keep=True), x.dtype)


@dataclass(frozen=True)
class LogSoftmax(Composite):
    """The logarithm of `Softmax`."""

    axis: int

    def infer(self, x: TensorType) -> TensorType:
        return Softmax(self.axis).infer(x)

    def decompose(self, x: Output) -> Output:
        wide = at_least_float32(x)
        shifted = wide - reduce_max(wide, self.axis, keep=True)
        top = equal(shifted, 0)  # Leaving one largest term out of the sum keeps log probabilities near zero exact.
        ties = reduce_sum(cast(top, wide.dtype), self.axis, keep=True) - 1
        return cast(shifted - log1p(reduce_sum(where(top, 0, exp(shifted)), self.axis, keep=True) + ties), x.dtype)


@dataclass(frozen=True)
class Normalize(Composite):
    """Layer norm along `axes` without its scale and bias; RMS norm if not `centered`."""

    axes: tuple[int, ...]
    epsilon: float
    centered: bool = True

    def infer(self, x: TensorType) -> TensorType:
        require_float(x)
        require_axes(self.axes, x)
        return x

    def decompose(self, x: Output) -> Output:
        wide = at_least_float32(x)
        if self.centered:
            wide = wide - reduce_mean(wide, self.axes, keep=True)
        return cast(wide / sqrt(reduce_mean(wide * wide, self.axes, keep=True) + self.epsilon), x.dtype)


@dataclass(frozen=True)
class Gelu(Composite):
    """`x` times the normal distribution function of `x`, or the usual tanh formula if `approximate`."""

    approximate: bool = False

    def infer(self, x: TensorType) -> TensorType:
        require_float(x)
        return x

    def decompose(self, x: Output) -> Output:
        wide = at_least_float32(x)
        if self.approximate:
            curve = tanh(wide * (wide * wide * (0.044715 * math.sqrt(2 / math.pi)) + math.sqrt(2 / math.pi)))
        else:
            curve = erf(wide * math.sqrt(0.5))
        return cast(wide * (curve * 0.5 + 0.5), x.dtype)


@dataclass(frozen=True)
class Attention(Composite):
    """`softmax(scale * queries @ keys' + mask) @ values`, on [..., q, d], [..., k, d] and [..., k, e].

    Leading axes broadcast, which is how several query heads share one key head. The mask is optional.
    """

    scale: float

    def infer(self, queries: TensorType, keys: TensorType, values: TensorType, *mask: TensorType) -> TensorType:
        require_float(queries)
        require(min(queries.rank, keys.rank, values.rank) >= 2, "queries, keys and values need at least two axes")
        common_size(queries.shape[-1], keys.shape[-1], "queries and keys differ in width")
        count = common_size(keys.shape[-2], values.shape[-2], "keys and values differ in number")
        rows = (*broadcast_shapes(queries.shape[:-2], keys.shape[:-2], values.shape[:-2]), queries.shape[-2])
        require(len(mask) <= 1, "it takes at most one mask")
        for type in mask:
            require_broadcasts_to(type.shape, (*rows, count))
        return TensorType(common_dtype(queries, keys, values, *mask), (*rows, values.shape[-1]))

    def decompose(self, queries: Output, keys: Output, values: Output, mask: Output | None = None) -> Output:
        scores = self.capped(at_least_float32(queries) @ move_axis(at_least_float32(keys), -1, -2) * self.scale)
        if mask is not None:
            scores = self.masked(scores, at_least_float32(mask))
        return cast(softmax(scores) @ at_least_float32(values), queries.dtype)

    def capped(self, scores: Output) -> Output:
        return scores

    def masked(self, scores: Output, mask: Output) -> Output:
        return scores + mask


@dataclass(frozen=True)
class MaskedAttention(Attention):
    """Attention in which a mask below `HIDING` takes the score's place, so that a hidden NaN or infinity stays hidden.

    Passes make it of `where(visible, scores, fill)`.
    """

    def masked(self, scores: Output, mask: Output) -> Output:
        return where(less(mask, HIDING), mask, scores + mask)


@dataclass(frozen=True)
class CappedAttention(Attention):
    """Attention whose scores become `cap * tanh(scores)` before the mask is added. Only passes make it."""

    cap: float

    def capped(self, scores: Output) -> Output:
        return tanh(scores) * self.cap


def softmax(x: Output, axis: int = -1) -> Output:
    """The exponentials of `x`, scaled to sum to one along `axis`."""
    return Softmax(normalize_axis(axis, x.rank))(x)


def log_softmax(x: Output, axis: int = -1) -> Output:
    """The logarithm of `softmax`, computed without overflow."""
    return LogSoftmax(normalize_axis(axis, x.rank))(x)


def normalize(x: Output, axes: Axes = -1, epsilon: float = 1e-5, centered: bool = True) -> Output:
    """Layer norm along `axes` without its scale and bias, or RMS norm if not `centered`."""
    return Normalize(normalize_axes(axes, x.rank), float(epsilon), centered)(x)


def gelu(x: Output, approximate: bool = False) -> Output:
    """`x` times the normal distribution function of `x`, or the usual tanh formula if `approximate`."""
    return Gelu(approximate)(x)


def attention(queries: Output, keys: Output, values: Output, scale: float, mask: Output | None = None) -> Output:
    """`softmax(scale * queries @ keys' + mask) @ values`, on [..., q, d], [..., k, d] and [..., k, e].

    Leading axes broadcast, and the mask is optional.
    """
    return Attention(float(scale))(queries, keys, values, *([] if mask is None else [mask]))
