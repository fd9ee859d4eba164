"""Arithmetic, comparisons, logic and bits."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any

from ferrule import ops
from ferrule.formats.onnx.registry import onnx_op
from ferrule.ir import Output
from ferrule.ir.types import FLOAT32, FLOAT64, INT64, is_float
from ferrule.ops.builders.arguments import Ints, as_real, one_of, scalar, widen
from ferrule.ops.builders.arithmetic import is_infinite
from ferrule.ops.checks import normalize_axis
from ferrule.ops.elementwise import relaxed_cast
from ferrule.ops.known import constant_scalar

_UNARY: dict[str, Callable[[Output], Output]] = {
    **{name: getattr(ops, name.lower()) for name in ("Ceil", "Floor", "Round", "Sign", "Sqrt", "Relu", "Sigmoid")},
    **{name: getattr(ops, name.lower()) for name in ("Exp", "Expm1", "Log", "Log1p", "Sin", "Cos", "Tan")},
    **{name: getattr(ops, name.lower()) for name in ("Sinh", "Cosh", "Tanh", "Asin", "Acos", "Atan")},
    **{name: getattr(ops, name.lower()) for name in ("Asinh", "Acosh", "Atanh")},
    "Abs": ops.absolute,
    "Neg": ops.negative,
    "Not": ops.bitwise_not,
    "BitwiseNot": ops.bitwise_not,
    "IsNaN": ops.is_nan,
    "Reciprocal": lambda x: ops.divide(1, x),
    "Erf": lambda x: ops.erf(x) if is_float(x.dtype) else ops.cast(ops.erf(as_real(x)), x.dtype),
}


def _power(base: Output, exponent: Output) -> Output:
    """The result has the type of the base, whatever that of the exponent."""
    if base.dtype == exponent.dtype:
        return base**exponent
    if not is_float(base.dtype) and not is_float(exponent.dtype):
        return ops.cast(ops.cast(base, INT64) ** ops.cast(exponent, INT64), base.dtype)
    # The common type must hold the exponent exactly: rounding an odd one would lose the sign of the result.
    is_short = widen(exponent).dtype == FLOAT32 or constant_scalar(exponent) in range(-(2**10), 2**10)
    common = as_real(base).dtype if is_short else FLOAT64
    return relaxed_cast(ops.cast(base, common) ** ops.cast(exponent, common), base.dtype)


_BINARY: dict[str, Callable[[Output, Output], Output]] = {
    "Add": ops.add,
    "Sub": ops.subtract,
    "Mul": ops.multiply,
    "Div": ops.divide,
    "Pow": _power,
    "Equal": ops.equal,
    "Less": ops.less,
    "LessOrEqual": ops.less_equal,
    "Greater": ops.greater,
    "GreaterOrEqual": ops.greater_equal,
    **{prefix + "And": ops.bitwise_and for prefix in ("", "Bitwise")},
    **{prefix + "Or": ops.bitwise_or for prefix in ("", "Bitwise")},
    **{prefix + "Xor": ops.bitwise_xor for prefix in ("", "Bitwise")},
}

_VARIADIC: dict[str, Callable[[Any, Any], Output]] = {"Max": ops.maximum, "Min": ops.minimum, "Sum": ops.add}


def _register_unary(name: str, function: Callable[[Output], Output]) -> None:
    @onnx_op(name)
    def unary(x: Output, *, consumed_inputs: Ints = ()) -> Output:
        return function(x)


def _register_binary(name: str, function: Callable[[Output, Output], Output]) -> None:
    @onnx_op(name, since=7)
    def binary(a: Output, b: Output) -> Output:
        return function(a, b)

    @onnx_op(name)
    def aligned_at_axis(
        a: Output, b: Output, *, axis: int | None = None, broadcast: int = 0, consumed_inputs: Ints = ()
    ) -> Output:
        if broadcast and axis is not None:
            b = ops.reshape(b, (*b.shape, *(1,) * (a.rank - normalize_axis(axis, a.rank) - b.rank)))
        return function(a, b)


def _register_variadic(name: str, function: Callable[[Output, Output], Output]) -> None:
    @onnx_op(name)
    def variadic(first: Output, *others: Output, consumed_inputs: Ints = ()) -> Output:
        return functools.reduce(function, others, first)


for _name in _UNARY:
    _register_unary(_name, _UNARY[_name])
for _name in _BINARY:
    _register_binary(_name, _BINARY[_name])
for _name in _VARIADIC:
    _register_variadic(_name, _VARIADIC[_name])


@onnx_op("Mean")
def mean(first: Output, *others: Output, consumed_inputs: Ints = ()) -> Output:
    total = functools.reduce(ops.add, map(widen, others), widen(first))
    return relaxed_cast(ops.divide(total, 1 + len(others)), first.dtype)


@onnx_op("Mod")
def mod(a: Output, b: Output, *, fmod: int = 0) -> Output:
    return ops.remainder(a, b) if one_of("fmod", fmod, (0, 1)) else ops.modulo(a, b)


@onnx_op("BitShift")
def bit_shift(x: Output, count: Output, *, direction: str) -> Output:
    is_left = one_of("direction", direction, ("LEFT", "RIGHT")) == "LEFT"
    return ops.shift_left(x, count) if is_left else ops.shift_right(x, count)


@onnx_op("Where")
def where(condition: Output, then: Output, otherwise: Output) -> Output:
    return ops.where(condition, then, otherwise)


@onnx_op("Clip", since=11)
def clip(x: Output, low: Output | None = None, high: Output | None = None) -> Output:
    x = x if low is None else ops.maximum(x, scalar(low, "min"))
    return x if high is None else ops.minimum(x, scalar(high, "max"))


@onnx_op("Clip")
def clip_to_attributes(
    x: Output, *, min: float = -3.4028234663852886e38, max: float = 3.4028234663852886e38, consumed_inputs: Ints = ()
) -> Output:
    return ops.clip(x, min, max)


onnx_op("IsInf")(is_infinite)
