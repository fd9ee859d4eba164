"""Composites of training steps. Each has a gradient, or a kernel, that spares passes over memory."""

from __future__ import annotations

import math
from dataclasses import dataclass
from typing import Any

from ferrule.ir import Output, TensorType
from ferrule.ir.types import is_integer
from ferrule.ops.checks import common_dtype, common_size, require, require_axes, require_broadcasts_to, require_float
from ferrule.ops.composite import Composite
from ferrule.ops.elementwise import (
    at_least_float32,
    cast,
    equal,
    erf,
    exp,
    expm1,
    less,
    log1p,
    sigmoid,
    sqrt,
    tanh,
    where,
)
from ferrule.ops.indexing import take_along_axis
from ferrule.ops.layers import HIDING, Attention, MaskedAttention, softmax
from ferrule.ops.movement import broadcast_to, move_axis
from ferrule.ops.reduction import reduce_max, reduce_mean, reduce_sum
from ferrule.ops.sources import iota


def _alike(gradient: TensorType, x: TensorType) -> TensorType:
    require_float(x)
    require(gradient.rank == x.rank, f"ranks {gradient.rank} and {x.rank} differ")
    pairs = zip(x.shape, gradient.shape, strict=True)
    shape = tuple(common_size(*pair, "the gradient does not have the shape of the result") for pair in pairs)
    return TensorType(common_dtype(gradient, x), shape)


@dataclass(frozen=True)
class Recompute(Composite):
    """`op` once more. It is not merged with the first, whose result then need not be kept."""

    op: Composite

    def infer(self, *inputs: TensorType) -> Any:
        require(isinstance(self.op, Composite), "only a composite can be recomputed")
        return self.op.infer(*inputs)

    def decompose(self, *inputs: Output) -> Output:
        return self.op(*inputs)


@dataclass(frozen=True)
class CrossEntropy(Composite):
    """Minus the log softmax of each row of `logits` at its label. Labels and results end in an axis of 1."""

    def infer(self, logits: TensorType, labels: TensorType) -> TensorType:
        require_float(logits)
        require(is_integer(labels.dtype), "labels must be integers")
        require(labels.rank == logits.rank > 0 and labels.shape[-1] == 1, "each row of logits needs one label")
        pairs = zip(logits.shape[:-1], labels.shape[:-1], strict=True)
        return TensorType(logits.dtype, (*(common_size(*pair, "each row needs one label") for pair in pairs), 1))

    def decompose(self, logits: Output, labels: Output) -> Output:
        wide = at_least_float32(logits)
        top = reduce_max(wide, -1, keep=True)
        own = take_along_axis(wide, labels, -1) - top
        # Leaving the label's term out of the sum keeps a loss near zero exact.
        others = reduce_sum(where(self.is_label(logits, labels), 0, exp(wide - top)), -1, keep=True)
        return cast(log1p(others + expm1(own)) - own, logits.dtype)

    @staticmethod
    def is_label(logits: Output, labels: Output) -> Output:
        """Labels count from 0."""
        return equal(cast(labels, "int64"), iota(logits.shape[-1]))


@dataclass(frozen=True)
class Variance(Composite):
    """The mean along `axes` of the squared distance from `center`, which like the result has size 1 along them."""

    axes: tuple[int, ...]

    def infer(self, x: TensorType, center: TensorType) -> TensorType:
        require_float(x)
        require_axes(self.axes, x)
        return _alike(
            center, TensorType(x.dtype, tuple(1 if n in self.axes else size for n, size in enumerate(x.shape)))
        )

    def decompose(self, x: Output, center: Output) -> Output:
        distance = x - center
        return reduce_mean(distance * distance, self.axes, keep=True)


@dataclass(frozen=True)
class BatchNormalize(Composite):
    """`(x - center) * gain + bias`. Whole, it shares no `x - center` with other ops, so that none is stored."""

    def infer(self, x: TensorType, center: TensorType, gain: TensorType, bias: TensorType) -> TensorType:
        require_float(x)
        for type in (center, gain, bias):
            require_broadcasts_to(type.shape, x.shape)
        return TensorType(common_dtype(x, center, gain, bias), x.shape)

    def decompose(self, x: Output, center: Output, gain: Output, bias: Output) -> Output:
        return (x - center) * gain + bias


@dataclass(frozen=True)
class GeluGradient(Composite):
    """The gradient of a `Gelu`'s input `x`, from that of its result."""

    approximate: bool = False

    def infer(self, gradient: TensorType, x: TensorType) -> TensorType:
        return _alike(gradient, x)

    def decompose(self, gradient: Output, x: Output) -> Output:
        wide, unit = at_least_float32(x), math.sqrt(2 / math.pi)
        if self.approximate:
            curve = tanh(wide * (wide * wide * (0.044715 * unit) + unit))
            density = (1 - curve * curve) * (wide * wide * (1.5 * 0.044715 * unit) + unit / 2)
        else:
            curve, density = erf(wide * math.sqrt(0.5)), exp(wide * wide * -0.5) * (unit / 2)
        return cast(at_least_float32(gradient) * (curve * 0.5 + 0.5 + wide * density), x.dtype)


@dataclass(frozen=True)
class Swish(Composite):
    """`x * sigmoid(x)`, times a `factor` of the same shape if there is one."""

    def infer(self, x: TensorType, *factor: TensorType) -> TensorType:
        require(len(factor) <= 1, "it takes at most one factor")
        return _alike(factor[0] if factor else x, x)

    def decompose(self, x: Output, factor: Output | None = None) -> Output:
        return x * sigmoid(x) if factor is None else x * sigmoid(x) * factor


@dataclass(frozen=True)
class SwishGradient(Composite):
    """The gradient of `x`, from that of `x * sigmoid(x)`."""

    def infer(self, gradient: TensorType, x: TensorType) -> TensorType:
        return _alike(gradient, x)

    def decompose(self, gradient: Output, x: Output) -> Output:
        share = sigmoid(x)
        return gradient * (share * (1 + x * (1 - share)))


@dataclass(frozen=True)
class NormalizeGradient(Composite):
    """The gradient of a `Normalize`'s input `x`, from that of its result."""

    axes: tuple[int, ...]
    epsilon: float
    centered: bool = True

    def infer(self, gradient: TensorType, x: TensorType) -> TensorType:
        require_axes(self.axes, x)
        return _alike(gradient, x)

    def decompose(self, gradient: Output, x: Output) -> Output:
        def mean(value: Output) -> Output:
            return reduce_mean(value, self.axes, keep=True)

        g, wide = at_least_float32(gradient), at_least_float32(x)
        if self.centered:
            wide = wide - mean(wide)
        spread = mean(wide * wide) + self.epsilon
        along = wide * (mean(g * wide) / spread)
        return cast(((g - mean(g) if self.centered else g) - along) * (1 / sqrt(spread)), x.dtype)


@dataclass(frozen=True)
class AttentionGradient(Composite):
    """The gradient of an `Attention`'s input `index`: its queries, keys or values. It `selects` if that is masked.

    The inputs are the gradient of the result, and then the attention's own. The result has all of their leading axes.
    """

    scale: float
    selects: bool
    index: int

    @property
    def attention(self) -> Attention:
        return (MaskedAttention if self.selects else Attention)(self.scale)

    def infer(self, gradient: TensorType, *inputs: TensorType) -> TensorType:
        require(self.index in (0, 1, 2) and len(inputs) > 2, "only queries, keys and values have this gradient")
        result = _alike(gradient, self.attention.infer(*inputs))
        return TensorType(result.dtype, (*result.shape[:-2], *inputs[self.index].shape[-2:]))

    def decompose(self, gradient: Output, *inputs: Output) -> Output:
        g, queries, keys, values, *masks = map(at_least_float32, (gradient, *inputs))
        scores = queries @ move_axis(keys, -1, -2) * self.scale
        weights = softmax(self.attention.masked(scores, *masks) if masks else scores)
        if self.index == 2:
            result = move_axis(weights, -1, -2) @ g
        else:
            pulls = g @ move_axis(values, -1, -2)
            slopes = weights * (pulls - reduce_sum(weights * pulls, -1, keep=True)) * self.scale
            if masks and self.selects:
                slopes = where(less(masks[0], HIDING), 0, slopes)
            result = move_axis(slopes, -1, -2) @ queries if self.index else slopes @ keys
        return cast(broadcast_to(result, (*g.shape[:-2], *result.shape[-2:])), gradient.dtype)
