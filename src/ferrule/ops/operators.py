"""Python's operators on graph values. Each gives what NumPy would, or raises."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import numpy as np

from ferrule.errors import ShapeError
from ferrule.ir import Output
from ferrule.ir.node import refuse_handle_comparison
from ferrule.ir.sizes import Expression
from ferrule.ir.types import BOOL, STRING, is_float
from ferrule.ops import elementwise, movement
from ferrule.ops.checks import require
from ferrule.ops.elementwise import as_values, at_least_float32, cast, equal, less, not_equal, remainder, where
from ferrule.ops.products import matmul

_Binary = Callable[[Any, Any], Output]


def _operands(a: Any, b: Any) -> list[Output]:
    """Beside a tensor of numbers, one of booleans counts as ones and zeros."""
    a, b = as_values(a, b)
    return [cast(a, b.dtype), b] if a.dtype == BOOL else [a, cast(b, a.dtype)] if b.dtype == BOOL else [a, b]


def _arithmetic(function: _Binary) -> _Binary:
    return lambda a, b: function(*_operands(a, b))


def _true_divide(a: Output, b: Output) -> Output:
    if not is_float(a.dtype) and not is_float(b.dtype):
        raise ShapeError(
            f"`/` between integers ({a.type} and {b.type}) is ambiguous: use `//` to round down, ops.divide to round "
            "toward zero, or cast to a float first, as ops.cast(x, 'float32') and `x / 2.0` do"
        )
    return elementwise.divide(a, b)


def _floor_divide(a: Output, b: Output) -> Output:
    if not is_float(a.dtype) or a.dtype != b.dtype:
        quotient = elementwise.divide(a, b)
        return quotient if a.dtype.kind == "u" else _rounded_down(quotient, remainder(a, b), b)
    # The floor of `a / b` is one too many where the division rounds up to a whole number, as 1 / 0.1 does.
    dtype, a, b = a.dtype, at_least_float32(a), at_least_float32(b)
    rest = remainder(a, b)
    quotient = _rounded_down(elementwise.round((a - rest) / b), rest, b)
    return cast(where(equal(b, 0), a / b, where(equal(quotient, 0), a / b * 0, quotient)), dtype)


def _rounded_down(truncated: Output, rest: Output, divisor: Output) -> Output:
    return where(not_equal(rest, 0) & (less(rest, 0) ^ less(divisor, 0)), truncated - 1, truncated)


def _power(base: Any, exponent: Any) -> Output:
    a, b = _operands(base, exponent)
    if not is_float(a.dtype) and not isinstance(exponent, Output | Expression) and np.any(np.less(exponent, 0)):
        raise ShapeError(f"{a.type} has no negative powers; cast it to a float first, or write the exponent as a float")
    return elementwise.power(a, b)


def _positive(x: Output) -> Output:
    require(x.dtype not in (BOOL, STRING), f"unary `+` is not defined on {x.dtype.name}; cast the input first")
    return x


def _equality(function: _Binary) -> Callable[[Output, Any], Any]:
    """What holds no elements to compare, such as None, is left to Python, which finds it unequal."""

    def compare(x: Output, other: Any) -> Any:
        return function(x, other) if _is_data(other, x) else NotImplemented

    return compare


def _is_data(other: Any, x: Output) -> bool:
    if isinstance(other, list | tuple):
        return bool(other) and all(_is_data(item, x) for item in other)
    if isinstance(other, str):
        return x.type.dtype == STRING
    return isinstance(other, int | float | complex | Expression) or (
        hasattr(other, "__array__") and not isinstance(other, Output)
    )


def _subscript(x: Output, key: Any) -> Output:
    items = key if isinstance(key, tuple) else (key,)
    require(sum(item is ... for item in items) <= 1, "an index can have only one ellipsis")
    for item in items:
        for part in (item.start, item.stop, item.step) if isinstance(item, slice) else (item,):
            refuse_handle_comparison(part)
            is_whole = isinstance(part, int | np.integer | Expression) and not isinstance(part, bool)
            if not (is_whole or part is None or part is item is ...):
                raise ShapeError(
                    f"{x.type} cannot be indexed by {type(part).__name__}, only by integers, their slices, None and "
                    "`...`; pick by a tensor or a list with ferrule.ops.take, and by a condition with ops.where"
                )
    return movement.subscript(x, key)


BY_NAME: dict[str, Callable[..., Any]] = {
    "add": _arithmetic(elementwise.add),
    "sub": _arithmetic(elementwise.subtract),
    "mul": _arithmetic(elementwise.multiply),
    "truediv": _arithmetic(_true_divide),
    "floordiv": _arithmetic(_floor_divide),
    "mod": _arithmetic(elementwise.modulo),
    "matmul": _arithmetic(matmul),
    "lshift": _arithmetic(elementwise.shift_left),
    "rshift": _arithmetic(elementwise.shift_right),
    "pow": _power,
    "and": elementwise.bitwise_and,
    "or": elementwise.bitwise_or,
    "xor": elementwise.bitwise_xor,
    "eq": _equality(equal),
    "ne": _equality(not_equal),
    "lt": less,
    "le": elementwise.less_equal,
    "gt": elementwise.greater,
    "ge": elementwise.greater_equal,
    "neg": elementwise.negative,
    "pos": _positive,
    "abs": elementwise.absolute,
    "invert": elementwise.bitwise_not,
    "getitem": _subscript,
}
