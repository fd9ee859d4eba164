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
_EXP2 = (1, 0.693146978, 0.24022242, 0.0555073376, 0.00967151798, 0.00132647423)
# The same from 0 to 1, and not around 0.
_EXP2_UP = (1, 0.693151312, 0.24016445, 0.0557999143, 0.00901702865, 0.00186713084)
_ERF_NEAR_ZERO = (0.128379122, -0.376123261, 0.112801797, -0.0267113003, 0.00491753801, -0.000563136486)
# log2(1 - erf(1 + x)), for x from 0 to 3.
_ERF_TAIL = (-2.66841673, -3.80722197, -1.21639382, -0.0597368463, 0.0140239505, -0.0024459962, 0.000217381057)
# log2 of the normal distribution function of -x, for x from 0 to 5.6.
_NORMAL_TAIL = (-1, -1.15112869, -0.458987506, -0.0531546924, 0.00794465358, -0.000738656448, 3.09357352e-05)
_TANH_NEAR_ZERO = (-0.333332839, 0.133314911, -0.0537434848, 0.0206505414, -0.00571699106)
_LN2_HIGH, _LN2_LOW = 0.693145751953125, math.log(2) - 0.693145751953125
# Adding this rounds a float32 to a whole number, and leaves that number in the low bits.
ROUNDER = 1.5 * 2**23
ROUNDER_BITS = int(np.float32(ROUNDER).view(np.int32))


def polynomial(x: Value, coefficients: Sequence[float]) -> Value:
    total = x.builder.constant(coefficients[-1], x.dtype, x.lanes)
    for coefficient in coefficients[-2::-1]:
        total = x.builder.multiply_add(total, x, coefficient)
    return total


def _exp_parts(x: Value) -> tuple[Value, Value]:
    """`m` near one, and `bits` whose low end is `n`, with exp(x) = m * 2**n."""
    builder = x.builder
    shifted = builder.multiply_add(x, math.log2(math.e), ROUNDER)
    whole = shifted - ROUNDER
    rest = builder.multiply_add(whole, -_LN2_LOW, builder.multiply_add(whole, -_LN2_HIGH, x))
    return polynomial(rest, (1, 1, *_EXP)), shifted.view(INT32)


def _power_of_two(n: Value) -> Value:
    return ((n + 127) << 23).view(FLOAT32)


def _has_scalef(x: Value) -> bool:
    return x.lanes == 16 and x.builder.target.has("avx512dq") and not x.builder.target.emulated


def _avx512(name: str, a: Value, b: Value) -> Value:
    all_lanes, usual_rounding = a.builder.constant(-1, np.int16), a.builder.constant(4, INT32)
    result: Value = a.builder.call(
        f"llvm.x86.avx512.mask.{name}.ps.512", (FLOAT32, 16), a, b, a, all_lanes, usual_rounding
    )
    return result


def exp(x: Value) -> Value:
    if x.dtype != FLOAT32:
        return from_library("exp", x)
    mantissa, bits = _exp_parts(x.builder.least(x.builder.greatest(x, -105), 89))
    if _has_scalef(x):
        return _avx512("scalef", mantissa, bits.view(FLOAT32) - ROUNDER)
    n = bits - ROUNDER_BITS
    half = n >> 1  # Two factors reach both the subnormals and infinity.
    return mantissa * _power_of_two(half) * _power_of_two(n - half)


def exp_of_negative(x: Value) -> Value:
    """For softmax: `x` is at most zero, and what is too small for a normal float32 may be zero."""
    if x.dtype != FLOAT32:
        return from_library("exp", x)
    mantissa, bits = _exp_parts(x.builder.greatest(x, -88))  # There n is -127, whose power is written as zero.
    return mantissa * _power_of_two(bits)


def quick_exp(x: Value) -> Value:
    """`exp` in half the instructions, for weights and gates. Its error is that of moving `x` by one in the last place.

    What is too small for a normal float32 may be zero.
    """
    builder, power = x.builder, x * math.log2(math.e)
    if not _has_scalef(x):
        shifted = (power := builder.least(builder.greatest(power, -127), 128)) + ROUNDER
        return polynomial(power - (shifted - ROUNDER), _EXP2) * _power_of_two(shifted.view(INT32))
    # Both instructions round down, and take infinities.
    part = _avx512("reduce", power, builder.constant(9, INT32))
    scaled = _avx512("scalef", polynomial(part, _EXP2_UP), power)
    return builder.select(power < -126, 0, scaled)


def gated(x: Value, gate: Value) -> Value:
    """`x * sigmoid(gate)`."""
    return x / (quick_exp(-gate) + 1)


def sigmoid(x: Value) -> Value:
    builder = x.builder
    small = exp_of_negative(-builder.intrinsic("fabs", x))
    return builder.select(x < 0, small, 1) / (small + 1)


def _exp2(power: Value) -> Value:
    """For a result that is a normal number."""
    shifted = power + ROUNDER
    return (polynomial(power - (shifted - ROUNDER), _EXP2).view(INT32) + (shifted.view(INT32) << 23)).view(FLOAT32)


# These work out their distance from one, which keeps `1 + erf(x)` and `1 + tanh(x)` right far to the left.


def erf(x: Value) -> Value:
    if x.dtype != FLOAT32:
        return from_library("erf", x)
    builder, size = x.builder, x.builder.intrinsic("fabs", x)
    tail = _exp2(polynomial(builder.least(size, 4) - 1, _ERF_TAIL))
    near_zero = builder.multiply_add(x, polynomial(x * x, _ERF_NEAR_ZERO), x)
    return builder.select(size >= 1, builder.intrinsic("copysign", 1 - tail, x), near_zero)


def gelu(x: Value) -> Value:
    """In half the instructions of the formula with `erf`, since one polynomial serves both sides and the middle."""
    builder, size = x.builder, x.builder.intrinsic("fabs", x)
    tail = builder.select(size < 5.6, _exp2(polynomial(size, _NORMAL_TAIL)), 0)
    return x * builder.select(x < 0, tail, 1 - tail)


def tanh(x: Value) -> Value:
    if x.dtype != FLOAT32:
        return from_library("tanh", x)
    builder, size, square = x.builder, x.builder.intrinsic("fabs", x), x * x
    near_zero = builder.multiply_add(size * square, polynomial(square, _TANH_NEAR_ZERO), size)
    return builder.intrinsic("copysign", builder.select(size >= 0.625, 1 - 2 / (quick_exp(size * 2) + 1), near_zero), x)


def log(x: Value) -> Value:
    if x.dtype != FLOAT32:
        return from_library("log", x)
    builder = x.builder
    subnormal = x < 2.0**-126
    bits = builder.select(subnormal, x * 2.0**23, x).view(INT32)
    n = (bits - int(np.float32(math.sqrt(0.5)).view(np.int32))) >> 23
    mantissa = (bits - (n << 23)).view(FLOAT32)
    power = n.to(FLOAT32)
    power = builder.select(subnormal, power - 23, power)
    s = (mantissa - 1) / (mantissa + 1)  # log(m) is twice atanh(s).
    series = builder.multiply_add(s * s * s, polynomial(s * s, (2 / 3, 2 / 5, 2 / 7, 2 / 9)), power * _LN2_LOW)
    result = builder.multiply_add(power, _LN2_HIGH, builder.multiply_add(s, 2, series))
    special = builder.select(x < 0, math.nan, builder.select(x.equals(0), -math.inf, x))
    return builder.select((x > 0) & (x < math.inf), result, special)


def expm1(x: Value) -> Value:
    if x.dtype != FLOAT32:
        return from_library("expm1", x)
    builder = x.builder
    near_zero = builder.multiply_add(x * x, polynomial(x, [1 / math.factorial(n) for n in range(2, 10)]), x)
    return builder.select(x.equals(0), x, builder.select(builder.intrinsic("fabs", x) < 0.5, near_zero, exp(x) - 1))


def log1p(x: Value) -> Value:
    if x.dtype != FLOAT32:
        return from_library("log1p", x)
    builder, rounded = x.builder, x + 1
    # The second term makes up for the rounding of the sum.
    result = builder.select((x > -1) & (x < 2.0**24), log(rounded) + (x - (rounded - 1)) / rounded, log(rounded))
    return builder.select(rounded.equals(1), x, result)


def _angle(rise: Value, run: Value) -> Value:
    """The angle of a point in the first quadrant. It is measured from the nearest multiple of 45 degrees."""
    builder, slope = rise.builder, math.tan(math.pi / 8)
    is_flat, is_steep = rise <= run * slope, run <= rise * slope
    top = builder.select(is_flat, rise, builder.select(is_steep, -run, rise - run))
    ratio = top / builder.select(is_flat, run, builder.select(is_steep, rise, rise + run))
    series = polynomial(square := ratio * ratio, [(-1) ** n / (2 * n + 1) for n in range(1, 9)])
    start = builder.select(is_steep, math.pi / 2, builder.constant(math.pi / 4, FLOAT32))
    return builder.multiply_add(ratio * square, series, ratio) + builder.select(is_flat, 0, start)


def _inverse_wave(name: str) -> Callable[[Value], Value]:
    def inverse(x: Value) -> Value:
        if x.dtype != FLOAT32:
            return from_library(name, x)
        builder, size = x.builder, x.builder.intrinsic("fabs", x)
        other = builder.alike(1, x)[0] if name == "atan" else builder.intrinsic("sqrt", (1 - size) * (1 + size))
        if name != "acos":
            return builder.intrinsic("copysign", _angle(size, other), x)
        angle = _angle(other, size)
        return builder.select(x < 0, math.pi - angle, angle)

    return inverse


def fmod(a: Value, b: Value) -> Value:
    """Float64 holds the quotient and the product exactly, unless the quotient is huge."""
    if a.dtype != FLOAT32:
        return from_library("fmod", a, b)
    builder, (a, b) = a.builder, a.builder.alike(a, b)
    quotient = builder.intrinsic("trunc", a.to(FLOAT64) / b.to(FLOAT64))
    rest = (a.to(FLOAT64) - quotient * b.to(FLOAT64)).to(FLOAT32)
    result = builder.variable(builder.intrinsic("copysign", rest, a))
    with builder.when(builder.any(~(builder.intrinsic("fabs", quotient) < 2.0**24) | rest.differs(rest)), rarely=True):
        result.value = from_library("fmod", a, b)
    return result.value


def _wave(name: str, phase: float) -> Callable[[Value], Value]:
    def wave(x: Value) -> Value:
        if x.dtype != FLOAT32:
            return from_library(name, x)
        builder = x.builder
        wide, rounder = x.to(FLOAT64), 1.5 * 2**52
        shifted = builder.multiply_add(wide, 1 / math.pi, phase) + rounder
        rest = builder.multiply_add(shifted - rounder - phase, -math.pi, wide).to(FLOAT32)
        series = [(-1) ** n / math.factorial(2 * n + 1) for n in range(7)]
        flip = shifted.view(INT64).to(INT32) << 31
        result = builder.variable(((rest * polynomial(rest * rest, series)).view(INT32) ^ flip).view(FLOAT32))
        # Float64's pi is too short from here on.
        with builder.when(builder.any(builder.intrinsic("fabs", x) > 1e5), rarely=True):
            result.value = builder.select(builder.intrinsic("fabs", x) > 1e5, from_library(name, x), result.value)
        return result.value

    return wave


def from_library(name: str, *operands: Value) -> Value:
    """The C library's function, lane by lane."""
    builder = operands[0].builder
    values = builder.alike(*operands)
    dtype, lanes = values[0].dtype, values[0].lanes
    name += "f" * (dtype == FLOAT32)
    return builder.vector(
        [builder.call(name, (dtype, 1), *(value.lane(lane) for value in values)) for lane in range(lanes)]
    )


FUNCTIONS: dict[str, Callable[..., Value]] = {
    "exp": exp,
    "expm1": expm1,
    "log": log,
    "log1p": log1p,
    **{name: _inverse_wave(name) for name in ("asin", "acos", "atan")},
    "sigmoid": sigmoid,
    "erf": erf,
    "gelu": gelu,
    "gated": gated,
    "tanh": tanh,
    "sin": _wave("sin", 0.0),
    "cos": _wave("cos", 0.5),
}
