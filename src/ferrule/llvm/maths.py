"""Transcendental functions on vectors. LLVM would call the C library once a lane, so float32 gets polynomials.

The coefficients are minimax fits over the reduced range. The results are within a few units in the last place.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence

import numpy as np

from ferrule.ir.types import FLOAT32, FLOAT64, INT32, INT64
from ferrule.llvm.builder import Value

_EXP = (0.499999934, 0.166665205, 0.0416683899, 0.00836873557, 0.00138145598)
_ERF = (
    (1.12837915, 0.190406451, 0.052748719, 0.00376561604, 0.00028488268, 2.05008691e-06),
    (1.0, 0.502076065, 0.114109104, 0.0149692143, 0.00116253527, 3.80917092e-05),
)
_TANH = (
    (0.999999979, 0.133797141, 0.00349402996, 2.05834061e-05, 1.33189707e-08),
    (1.0, 0.467130293, 0.0258710557, 0.000328308532, 7.76197728e-07),
)
_LN2_HIGH, _LN2_LOW = 0.693145751953125, math.log(2) - 0.693145751953125
# Adding this rounds a float32 to a whole number, and leaves that number in the low bits.
ROUNDER = 1.5 * 2**23
ROUNDER_BITS = int(np.float32(ROUNDER).view(np.int32))


def _polynomial(x: Value, coefficients: Sequence[float]) -> Value:
    total = x.f.constant(coefficients[-1], x.dtype, x.lanes)
    for coefficient in coefficients[-2::-1]:
        total = x.f.multiply_add(total, x, coefficient)
    return total


def _exp_parts(x: Value) -> tuple[Value, Value]:
    """`m` near one, and `bits` whose low end is `n`, with exp(x) = m * 2**n."""
    f = x.f
    shifted = f.multiply_add(x, math.log2(math.e), ROUNDER)
    whole = shifted - ROUNDER
    rest = f.multiply_add(whole, -_LN2_LOW, f.multiply_add(whole, -_LN2_HIGH, x))
    return _polynomial(rest, (1, 1, *_EXP)), shifted.view(INT32)


def _power_of_two(n: Value) -> Value:
    return ((n + 127) << 23).view(FLOAT32)


def exp(x: Value) -> Value:
    if x.dtype != FLOAT32:
        return from_library("exp", x)
    mantissa, bits = _exp_parts(x.f.least(x.f.greatest(x, -105), 89))
    n = bits - ROUNDER_BITS
    half = n >> 1  # Two factors reach both the subnormals and infinity.
    return mantissa * _power_of_two(half) * _power_of_two(n - half)


def exp_of_negative(x: Value) -> Value:
    """For softmax: `x` is at most zero, and what is too small for a normal float32 may be zero."""
    if x.dtype != FLOAT32:
        return from_library("exp", x)
    mantissa, bits = _exp_parts(x.f.greatest(x, -88))  # There n is -127, whose power is written as zero.
    return mantissa * _power_of_two(bits)


def sigmoid(x: Value) -> Value:
    f = x.f
    small = exp_of_negative(-f.intrinsic("fabs", x))
    return f.select(x < 0, small, 1) / (small + 1)


def _odd_ratio(x: Value, limit: float, coefficients: tuple[Sequence[float], Sequence[float]]) -> Value:
    """A function that is `x * p(x*x) / q(x*x)` up to `limit`, and one in size beyond."""
    f = x.f
    square = x * x
    ratio = x * _polynomial(square, coefficients[0]) / _polynomial(square, coefficients[1])
    return f.least(f.greatest(f.select(square > limit * limit, x, ratio), -1), 1)


def erf(x: Value) -> Value:
    return _odd_ratio(x, 3.92, _ERF) if x.dtype == FLOAT32 else from_library("erf", x)


def tanh(x: Value) -> Value:
    return _odd_ratio(x, 9.02, _TANH) if x.dtype == FLOAT32 else from_library("tanh", x)


def log(x: Value) -> Value:
    if x.dtype != FLOAT32:
        return from_library("log", x)
    f = x.f
    subnormal = x < 2.0**-126
    bits = f.select(subnormal, x * 2.0**23, x).view(INT32)
    n = (bits - int(np.float32(math.sqrt(0.5)).view(np.int32))) >> 23
    mantissa = (bits - (n << 23)).view(FLOAT32)
    power = n.to(FLOAT32)
    power = f.select(subnormal, power - 23, power)
    s = (mantissa - 1) / (mantissa + 1)  # log(m) is twice atanh(s).
    series = f.multiply_add(s * s * s, _polynomial(s * s, (2 / 3, 2 / 5, 2 / 7, 2 / 9)), power * _LN2_LOW)
    result = f.multiply_add(power, _LN2_HIGH, f.multiply_add(s, 2, series))
    special = f.select(x < 0, math.nan, f.select(x.equals(0), -math.inf, x))
    return f.select((x > 0) & (x < math.inf), result, special)


def _wave(name: str, phase: float) -> Callable[[Value], Value]:
    def wave(x: Value) -> Value:
        if x.dtype != FLOAT32:
            return from_library(name, x)
        f = x.f
        wide, rounder = x.to(FLOAT64), 1.5 * 2**52
        shifted = f.multiply_add(wide, 1 / math.pi, phase) + rounder
        rest = f.multiply_add(shifted - rounder - phase, -math.pi, wide).to(FLOAT32)
        series = [(-1) ** n / math.factorial(2 * n + 1) for n in range(7)]
        flip = shifted.view(INT64).to(INT32) << 31
        result = f.variable(((rest * _polynomial(rest * rest, series)).view(INT32) ^ flip).view(FLOAT32))
        with f.when(f.any(f.intrinsic("fabs", x) > 1e5), rarely=True):  # Float64's pi is too short from here on.
            result.value = f.select(f.intrinsic("fabs", x) > 1e5, from_library(name, x), result.value)
        return result.value

    return wave


def from_library(name: str, *operands: Value) -> Value:
    """The C library's function, lane by lane."""
    f = operands[0].f
    values = f.alike(*operands)
    dtype, lanes = values[0].dtype, values[0].lanes
    name += "f" * (dtype == FLOAT32)
    return f.vector([f.call(name, (dtype, 1), *(value.lane(lane) for value in values)) for lane in range(lanes)])


FUNCTIONS: dict[str, Callable[[Value], Value]] = {
    "exp": exp,
    "log": log,
    "sigmoid": sigmoid,
    "erf": erf,
    "tanh": tanh,
    "sin": _wave("sin", 0.0),
    "cos": _wave("cos", 0.5),
}
