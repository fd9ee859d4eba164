"""The C library's mathematical functions on float64, for a device that has none.

`llvm.maths` has the quick float32 functions, and calls the C library for the rest. On CUDA those calls come here, and
float32 is computed through float64. Series are Taylor's, so that every coefficient can be read off. Results are within
1e-14 of the true value.
"""

from __future__ import annotations

import math
from collections.abc import Callable
from functools import cache
from itertools import pairwise
from typing import Any

import numpy as np

from ferrule.ir.types import FLOAT64, INT64, UINT64
from ferrule.llvm.builder import Value
from ferrule.llvm.maths import polynomial

# ln 2 in two parts. The first has so few bits that its product with any exponent is exact.
_LN2_HIGH, _LN2_LOW = float.fromhex("0x1.62e42feep-1"), float.fromhex("0x1.a39ef35793c76p-33")
_FRACTION = (1 << 52) - 1


def _size(x: Value) -> Value:
    return x.builder.intrinsic("fabs", x)


def _root(x: Value) -> Value:
    return x.builder.intrinsic("sqrt", x)


def _signed(size: Value, like: Value) -> Value:
    return size.builder.intrinsic("copysign", size, like)


def _fused(a: Value, b: Any, c: Any) -> Value:
    return a.builder.intrinsic("fma", *a.builder.alike(a, b, c))


def _exact_sum(a: Any, b: Value) -> tuple[Value, Value]:
    """The rounded sum, and what rounding dropped."""
    total = b + a
    part = total - a
    return total, (a - (total - part)) + (b - part)


def _past_linear(x: Value) -> Value:
    """exp(x) - 1 - x, for x up to 0.35."""
    return x * x * polynomial(x, [1 / math.factorial(n) for n in range(2, 15)])


def exp(x: Value, low: Any = 0.0) -> Value:
    """Of `x + low`, where `low` is far smaller."""
    builder = x.builder
    inside = builder.least(builder.greatest(x, -800), 800)
    whole = builder.intrinsic("rint", builder.select(x.differs(x), 0, inside) * math.log2(math.e))
    rest, tail = _exact_sum(_fused(whole, -_LN2_HIGH, inside), _fused(whole, -_LN2_LOW, low))
    high, dropped = _exact_sum(1.0, rest)
    mantissa, n = high + (dropped + _fused(tail, high, _past_linear(rest))), whole.to(INT64)
    for half in (n >> 1, n - (n >> 1)):  # Two factors reach both the subnormals and infinity.
        mantissa = mantissa * ((half + 1023) << 52).view(FLOAT64)
    return mantissa


def expm1(x: Value) -> Value:
    return x.builder.select(_size(x) < 0.35, _signed(x + _past_linear(x), x), exp(x) - 1)


def _log_parts(x: Value) -> tuple[Value, Value]:
    """For a positive, finite number: its logarithm, and what rounding dropped."""
    builder = x.builder
    subnormal = x < 2.0**-1022
    bits = builder.select(subnormal, x * 2.0**54, x).view(INT64)
    n = (bits - int(np.float64(math.sqrt(0.5)).view(np.int64))) >> 52
    above, power = (bits - (n << 52)).view(FLOAT64) - 1, builder.select(subnormal, n - 54, n).to(FLOAT64)
    below, below_low = _exact_sum(2.0, above)
    s = above / below  # log(1 + above) is twice atanh(s).
    s_low = (_fused(-s, below, above) - s * below_low) / below
    series = s * s * s * polynomial(s * s, [2 / n for n in range(3, 27, 2)])
    high, low = _exact_sum(power * _LN2_HIGH, s * 2)
    return _exact_sum(high, low + _fused(power, _LN2_LOW, _fused(s_low * 2, s * s + 1, series)))


def log(x: Value) -> Value:
    builder = x.builder
    special = builder.select(x < 0, math.nan, builder.select(x.equals(0), -math.inf, x))
    return builder.select((x > 0) & (x < math.inf), _log_parts(x)[0], special)


def log1p(x: Value) -> Value:
    builder, near = x.builder, x + 1
    correction = builder.select((near > 0) & (near < math.inf), (x - (near - 1)) / near, 0)
    return builder.select(near.equals(1), x, log(near) + correction)


def power(x: Value, y: Value) -> Value:
    builder, size = x.builder, _size(x)
    high, low = _log_parts(size)
    product = y * high
    result = exp(product, builder.select(_size(product) < 800, _fused(y, low, _fused(y, high, -product)), 0))
    extreme = size.equals(0) | size.equals(math.inf) | _size(y).equals(math.inf)
    result = builder.select(
        extreme, builder.select((size > 1) ^ (y < 0), builder.constant(math.inf, FLOAT64), 0), result
    )
    result = builder.select(size.equals(1), 1, result)
    is_whole = builder.intrinsic("floor", y).equals(y)
    result = builder.select(is_whole & builder.intrinsic("floor", y * 0.5).differs(y * 0.5), _signed(result, x), result)
    undefined = x.differs(x) | y.differs(y) | ((x < 0) & (x > -math.inf) & ~is_whole)
    return builder.select(x.equals(1) | y.equals(0), 1, builder.select(undefined, math.nan, result))


def remainder(x: Value, y: Value) -> Value:
    """Long division, 40 bits at a time. Every step is exact."""
    builder, divisor, digit = x.builder, _size(y), 2.0**40
    rest, defined = builder.variable(_size(x)), (_size(x) < math.inf) & (divisor > 0)
    with builder.when(defined & (divisor <= rest.value)):
        scaled = builder.variable(divisor)
        with builder.forever() as loop:
            builder.leave(loop, scaled.value * digit > rest.value)
            scaled.value = scaled.value * digit
        with builder.forever() as loop:
            left = _fused(-builder.intrinsic("floor", rest.value / scaled.value), scaled.value, rest.value)
            rest.value = builder.select(left < 0, left + scaled.value, left)
            builder.leave(loop, scaled.value <= divisor)
            scaled.value = scaled.value * (1 / digit)
    return builder.select(defined, _signed(rest.value, x), math.nan)


@cache
def _turns_per_radian() -> list[int]:
    """The bits of 1 / 2pi in words, after two of zeros. Pi is from Machin's formula."""
    one = 1 << 1400

    def inverse_tangent(n: int) -> int:
        return sum((-1) ** k * (one // (n ** (2 * k + 1) * (2 * k + 1))) for k in range(310))

    bits = (one << 64 * 19) // (32 * inverse_tangent(5) - 8 * inverse_tangent(239))
    return [bits >> 64 * word & (1 << 64) - 1 for word in reversed(range(21))]


def _quarter_turns(size: Value) -> tuple[Value, Value]:
    """An angle of 0.5 or more as a number of right angles and the rest, however large it is (Payne and Hanek)."""
    builder, bits = size.builder, size.view(UINT64)
    # The angle is a 53-bit integer times 2**e. Bits of 1 / 2pi before the e-th give only whole turns.
    skipped, table = (bits >> 52) - (1075 - 128), _turns_per_radian()
    words = [builder.constant(word, UINT64) for word in table[1:5]]
    for first in range(2, len(table) - 3):
        is_here = (skipped >> 6).equals(first)
        words = [builder.select(is_here, new, old) for new, old in zip(table[first:], words, strict=False)]
    window = "0"
    for word, following in pairwise(words):
        wide = builder.name(f"zext {builder.intrinsic('fshl', word, following, skipped & 63)} to i192")
        window = builder.name(f"or i192 {builder.name(f'shl i192 {window}, 64')}, {wide}")
    turns = builder.name(f"mul i192 {window}, {builder.name(f'zext {bits & _FRACTION | 1 << 52} to i192')}")
    top, high, low = (
        builder.emit(dtype, 1, f"trunc i192 {builder.name(f'lshr i192 {turns}, {shift}')} to i64")
        for dtype, shift in ((UINT64, 128), (INT64, 126), (UINT64, 62))
    )
    # A small negative rest has a high word of -1, so the low word is signed too, lest the two cancel.
    rest = (high.to(FLOAT64) + (low >> 63).to(FLOAT64)) + low.to(INT64).to(FLOAT64) * 2.0**-64
    return (top + (1 << 61)) >> 62, rest * (math.pi * 2.0**-65)


def _sine_and_cosine(x: Value) -> tuple[Value, Value]:
    builder, size = x.builder, _size(x)
    quarters = builder.variable(builder.constant(0, UINT64))
    rest = builder.variable(builder.select(size < math.inf, size, math.nan))
    with builder.when(rest.value > math.pi / 4):
        quarters.value, rest.value = _quarter_turns(size)
    angle, turned = rest.value, quarters.value
    sine = angle * polynomial(angle * angle, [(-1) ** n / math.factorial(2 * n + 1) for n in range(9)])
    cosine = polynomial(angle * angle, [(-1) ** n / math.factorial(2 * n) for n in range(10)])
    is_odd, is_opposite = (turned & 1).equals(1), turned >= 2
    sine, cosine = builder.select(is_odd, cosine, sine), builder.select(is_odd, -sine, cosine)
    return builder.select(is_opposite ^ (x.view(INT64) < 0), -sine, sine), builder.select(is_opposite, -cosine, cosine)


def tan(x: Value) -> Value:
    sine, cosine = _sine_and_cosine(x)
    return sine / cosine


def atan(x: Value) -> Value:
    builder, size = x.builder, _size(x)
    t = builder.select(size > 1, 1 / size, size)
    for _ in range(2):  # Each halves the angle.
        t = t / (_root(t * t + 1) + 1)
    angle = t * 4 * polynomial(t * t, [(-1) ** n / (2 * n + 1) for n in range(12)])
    return builder.select(size < 1e-9, x, _signed(builder.select(size > 1, math.pi / 2 - angle, angle), x))


def sinh(x: Value) -> Value:
    size = _size(x)
    grown = expm1(x.builder.select(size > 40, size * 0.5, size))  # exp(x) overflows a little before its half does.
    return _signed(x.builder.select(size > 40, (grown + 1) * 0.5 * (grown + 1), (grown + grown / (grown + 1)) * 0.5), x)


def cosh(x: Value) -> Value:
    root = exp(_size(x) * 0.5)
    return root * 0.5 * root + 0.5 / (root * root)


def tanh(x: Value) -> Value:
    shrunk = expm1(_size(x) * -2)
    return _signed(shrunk / (shrunk + 2), x)


def asinh(x: Value) -> Value:
    builder, size = x.builder, _size(x)
    near = log1p(builder.select(size > 1e9, size - 1, size + x * x / (_root(x * x + 1) + 1)))
    return _signed(builder.select(size > 1e9, near + math.log(2), near), x)


def acosh(x: Value) -> Value:
    builder, above = x.builder, x - 1
    near = log1p(builder.select(x > 1e9, above, above + _root(above * (above + 2))))
    return builder.select(x < 1, math.nan, builder.select(x > 1e9, near + math.log(2), near))


def erf(x: Value) -> Value:
    """By the series whose terms are all positive. From 6 on the result rounds to 1."""
    builder, size = x.builder, x.builder.least(_size(x), 6)
    square = size * size
    term, total, odd = builder.variable(size), builder.variable(size), builder.variable(builder.constant(1, FLOAT64))
    with builder.forever() as loop:
        builder.leave(loop, ~(term.value > total.value * 1e-17))
        odd.value = odd.value + 2
        term.value = term.value * (square * 2) / odd.value
        total.value = total.value + term.value
    result = total.value * exp(-square) * (2 / math.sqrt(math.pi))
    return _signed(builder.select(size >= 6, 1, builder.least(result, 1)), x)


FUNCTIONS: dict[str, Callable[..., Value]] = {
    **{each.__name__: each for each in (exp, expm1, log, log1p, tan, atan, sinh, cosh, tanh, asinh, acosh, erf)},
    "pow": power,
    "fmod": remainder,
    "sin": lambda x: _sine_and_cosine(x)[0],
    "cos": lambda x: _sine_and_cosine(x)[1],
    "asin": lambda x: atan(x / _root((1 - x) * (x + 1))),
    "acos": lambda x: atan(_root(1 - x) / _root(x + 1)) * 2,
    "atanh": lambda x: _signed(log1p(_size(x) * 2 / (1 - _size(x))) * 0.5, x),
}
