"""Elementwise functions and casts on vectors, agreeing with `ops.elementwise`.

In registers a short float is a float32 that has been rounded, and a boolean is one bit.
"""

from __future__ import annotations

import operator
from collections.abc import Callable
from typing import Any

from ferrule.ir import DType
from ferrule.ir.types import (
    BFLOAT16,
    BOOL,
    FLOAT16,
    FLOAT32,
    FLOAT64,
    INT32,
    SHORT_FLOATS,
    UINT8,
    UINT16,
    UINT32,
    register_type,
)
from ferrule.llvm import maths
from ferrule.llvm.builder import Value, mangled, type_name


def memory_type(dtype: DType) -> DType:
    return UINT16 if dtype in SHORT_FLOATS else UINT8 if dtype == BOOL else dtype


def from_memory(x: Value, dtype: DType) -> Value:
    if dtype == BFLOAT16:
        return (x.to(UINT32) << 16).view(FLOAT32)
    if dtype != FLOAT16:
        return x.to(dtype)
    if x.builder.target.converts_halves:
        return x.view(FLOAT16).to(FLOAT32)
    bits = x.to(UINT32)
    size = (bits & 0x7FFF) << 13
    finite = (size.view(FLOAT32) * 2.0**112).view(UINT32)
    return (x.builder.select(size >= 0x7C00 << 13, size | 0x7F800000, finite) | (bits & 0x8000) << 16).view(FLOAT32)


def to_memory(x: Value, dtype: DType) -> Value:
    if dtype not in SHORT_FLOATS:
        return x.to(memory_type(dtype))
    builder, bits = x.builder, x.view(UINT32)
    if dtype == BFLOAT16 and builder.target.is_arm and builder.target.has("bf16"):
        return builder.emit(BFLOAT16, x.lanes, f"fptrunc {x} to {type_name(BFLOAT16, x.lanes)}").view(UINT16)
    if dtype == BFLOAT16:
        return builder.select(x.differs(x), 0x7FC0, (bits + 0x7FFF + (bits >> 16 & 1)) >> 16).to(UINT16)
    if x.builder.target.converts_halves:
        return x.to(FLOAT16).view(UINT16)
    size = bits & 0x7FFFFFFF
    normal = (size - (112 << 23) + 0xFFF + (size >> 13 & 1)) >> 13
    subnormal = (size.view(FLOAT32) + 0.5).view(UINT32) - 0x3F000000  # Beside a half, one unit is 2**-24.
    result = builder.select(
        x.differs(x), 0x7E00, builder.select(size < 113 << 23, subnormal, builder.least(normal, 0x7C00))
    )
    return (result | bits >> 16 & 0x8000).to(UINT16)


def rounded(x: Value, dtype: DType) -> Value:
    return from_memory(to_memory(x, dtype), dtype) if dtype in SHORT_FLOATS else x


def cast(x: Value, dtype: DType) -> Value:
    builder = x.builder
    if x.dtype.kind == "f" and dtype.kind in "iu":
        wide = dtype if dtype.itemsize >= 4 else INT32
        name = f"llvm.fpto{'s' if wide.kind == 'i' else 'u'}i.sat.{mangled(wide, x.lanes)}.{mangled(x.dtype, x.lanes)}"
        if wide.kind != "i" or x.dtype != FLOAT32 or (wide != INT32 and x.lanes == 1):
            return builder.call(name, (wide, x.lanes), x).to(dtype)
        # The same by hand, since LLVM would take these one lane at a time.
        end = 2 ** (8 * wide.itemsize - 1)
        inside = builder.select(x.differs(x), 0, builder.least(builder.greatest(x, -end), end - (end >> 24)))
        return builder.select(x >= end, end - 1, inside.to(wide)).to(dtype)
    if x.dtype == FLOAT64 and dtype == FLOAT16:
        # Rounding twice goes wrong near a tie, unless the first rounding leaves a trace of what it dropped.
        near = x.to(FLOAT32)
        back = near.to(FLOAT64)
        inward = near.view(UINT32) - (builder.intrinsic("fabs", back) > builder.intrinsic("fabs", x)).to(UINT32)
        x = (inward | back.differs(x).to(UINT32)).view(FLOAT32)
    return rounded(x.to(register_type(dtype)), dtype)


def bitcast(x: Value, old: DType, new: DType) -> Value:
    return from_memory(to_memory(x, old).view(memory_type(new)), new)


def _extreme(name: str) -> Callable[[Value, Value], Value]:
    def extreme(a: Value, b: Value) -> Value:
        builder = a.builder
        if a.dtype == BOOL:
            return a | b if name == "greatest" else a & b
        if a.is_constant:
            a, b = b, a
        result: Value = getattr(builder, name)(a, b)  # This keeps a NaN in `a`.
        is_number = b.is_constant and "0x7FF8" not in b.text and "0xFFF8" not in b.text
        return result if a.dtype.kind != "f" or is_number else builder.select(b.differs(b), b, result)

    return extreme


def _without_overflow(b: Value) -> Value:
    """The lowest integer over -1 traps. Callers treat -1 apart."""
    return b.builder.select(b.equals(-1), 1, b)


def _divide(a: Value, b: Value) -> Value:
    if a.dtype.kind != "i":
        return a / b if a.dtype.kind == "f" else a.binary("udiv", b)
    return a.builder.select(b.equals(-1), -a, a.binary("sdiv", _without_overflow(b)))


def _remainder(a: Value, b: Value) -> Value:
    if a.dtype.kind == "f":
        return maths.fmod(a, b) if a.lanes > 1 and a.builder.target.is_x86 else maths.from_library("fmod", a, b)
    return a.binary("srem", _without_overflow(b)) if a.dtype.kind == "i" else a.binary("urem", b)


def _modulo(a: Value, b: Value) -> Value:
    rest, builder = _remainder(a, b), a.builder
    if a.dtype.kind == "u":
        return rest
    result = builder.select(rest.differs(0) & ((rest < 0) ^ (b < 0)), rest + b, rest)
    return (
        builder.select(rest.equals(0), builder.intrinsic("copysign", *builder.alike(0, b)), result)
        if a.dtype.kind == "f"
        else result
    )


def _power(a: Value, b: Value) -> Value:
    if a.dtype.kind == "f":
        return maths.from_library("pow", a, b)
    builder = a.builder
    one, a, b = builder.alike(1, a, b)
    result, square, bits = builder.variable(one), builder.variable(a), builder.variable(b.view(f"u{b.dtype.itemsize}"))
    with builder.forever() as loop:
        builder.leave(loop, ~builder.any(bits.value.differs(0)))
        result.value = builder.select((bits.value & 1).equals(1), result.value * square.value, result.value)
        square.value, bits.value = square.value * square.value, bits.value >> 1
    return builder.select((b < 0) & a.differs(1) & a.differs(-1), 0, result.value)


def _shift(left: bool) -> Callable[[Value, Value], Value]:
    def shift(a: Value, b: Value) -> Value:
        builder, width = a.builder, 8 * a.dtype.itemsize
        inside = b.within(width)
        count = builder.select(inside, b, width - 1)
        return (
            a >> count
            if not left and a.dtype.kind == "i"
            else builder.select(inside, a << count if left else a >> count, 0)
        )

    return shift


def _absolute(x: Value) -> Value:
    return x.builder.intrinsic("fabs", x) if x.dtype.kind == "f" else x.builder.select(x < 0, -x, x)


def _nearest_between(x: Value, low: Value, high: Value) -> Value:
    """The nearest int32 within small whole bounds, with ties to even. NaN gives `low`."""
    builder = x.builder
    inside = builder.least(builder.greatest(low, x), high)
    return (inside + maths.ROUNDER).view(INT32) - maths.ROUNDER_BITS


def _intrinsic(name: str) -> Callable[[Value], Value]:
    return lambda x: x.builder.intrinsic(name, x)


_FUNCTIONS: dict[str, Callable[..., Any]] = {
    **maths.FUNCTIONS,
    **{name: _intrinsic(name) for name in ("floor", "ceil", "sqrt")},
    "round": _intrinsic("rint"),
    "negative": operator.neg,
    "absolute": _absolute,
    "sign": lambda x: x.builder.select(x > 0, 1, x.builder.select(x < 0, -1, x.builder.select(x.equals(0), 0, x))),
    "add": operator.add,
    "subtract": operator.sub,
    "multiply": operator.mul,
    "divide": _divide,
    "remainder": _remainder,
    "modulo": _modulo,
    "power": _power,
    "maximum": _extreme("greatest"),
    "minimum": _extreme("least"),
    "equal": Value.equals,
    "less": operator.lt,
    "less_equal": operator.le,
    "bitwise_not": operator.invert,
    "bitwise_and": operator.and_,
    "bitwise_or": operator.or_,
    "bitwise_xor": operator.xor,
    "shift_left": _shift(left=True),
    "shift_right": _shift(left=False),
    "nearest_between": _nearest_between,
    "multiply_add": lambda a, b, c: a.builder.multiply_add(a, b, c),
    "where": lambda condition, a, b: a.builder.select(condition, a, b),
}

# Rough cycles a vector, to judge whether a kernel is worth sharing among threads.
COSTS = {"divide": 4, "sqrt": 5, **dict.fromkeys(maths.FUNCTIONS, 12)}


def cost(function: str) -> int:
    return COSTS.get(function, 1 if function in _FUNCTIONS or function.endswith("cast") else 150)


def compute(function: str, *operands: Value) -> Value:
    if function in _FUNCTIONS:
        return _FUNCTIONS[function](*operands)
    return maths.from_library(function, *operands)
