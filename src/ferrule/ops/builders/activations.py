"""Activation functions that are formulas of several ops."""

from __future__ import annotations

from ferrule import ops
from ferrule.ir import Output
from ferrule.ops.builders.arguments import widen
from ferrule.ops.elementwise import as_value, relaxed_cast


def leak(x: Output, slope: Output | float) -> Output:
    return ops.where(ops.less_equal(x, 0), x * as_value(slope, x.dtype), x)


def leaky_relu(x: Output, *, alpha: float = 0.01) -> Output:
    return relaxed_cast(leak(widen(x), alpha), x.dtype)


def elu(x: Output, *, alpha: float = 1.0) -> Output:
    wide = widen(x)
    return relaxed_cast(ops.where(ops.less_equal(wide, 0), ops.expm1(wide) * alpha, wide), x.dtype)


def selu(x: Output, *, alpha: float = 1.6732631921768188, gamma: float = 1.0507010221481323) -> Output:
    return relaxed_cast(elu(widen(x), alpha=alpha) * gamma, x.dtype)


def hard_sigmoid(x: Output, *, alpha: float = 0.2, beta: float = 0.5) -> Output:
    return relaxed_cast(ops.clip(widen(x) * alpha + beta, 0, 1), x.dtype)


def softplus(x: Output) -> Output:
    wide = widen(x)
    return relaxed_cast(ops.maximum(0, wide) + ops.log1p(ops.exp(-abs(wide))), x.dtype)


def softsign(x: Output) -> Output:
    wide = widen(x)
    return relaxed_cast(wide / (abs(wide) + 1), x.dtype)


def mish(x: Output) -> Output:
    wide = widen(x)
    return relaxed_cast(wide * ops.tanh(softplus(wide)), x.dtype)
