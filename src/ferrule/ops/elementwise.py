"""Functions of single elements, broadcast as in NumPy, and changes of element type."""

from __future__ import annotations

import math
from collections.abc import Callable
from dataclasses import dataclass
from numbers import Integral, Real
from typing import Any

import numpy as np
from numpy.typing import DTypeLike

from ferrule.errors import DivisionError, ShapeError
from ferrule.ir import Array, DType, Op, Output, TensorType
from ferrule.ir.node import refuse_handle_comparison
from ferrule.ir.sizes import Expression
from ferrule.ir.types import BOOL, FLOAT32, FLOAT64, INT64, SHORT_FLOATS, STRING, highest, is_float, is_integer, lowest
from ferrule.ops.checks import broadcast_shapes, common_dtype, require
from ferrule.ops.sources import constant, size_tensor


@dataclass(frozen=True)
class Function:
    """One row of the table. `kinds` holds b, i, f or s for each kind of element that it accepts."""

    arity: int
    kinds: str
    evaluate: Callable[..., Any]
    compares: bool = False
    commutative: bool = False


def _checked_divisor(a: Array, b: Array) -> Array:
    if b.dtype.kind in "iu" and a.size and not b.all():
        raise DivisionError("an integer was divided by zero")
    return b


def _divide(a: Array, b: Array) -> Array:
    """Integers round toward zero."""
    return a / b if a.dtype.kind == "f" else (a - np.fmod(a, _checked_divisor(a, b))) // b


def _power(a: Array, b: Array) -> Array:
    if a.dtype.kind == "f":  # NumPy takes a square root for a lone 0.5, which differs at -inf and -0.
        return np.power(np.where((b == 0.5) & ((a == 0) | np.isinf(a)), np.abs(a), a), b)
    if a.dtype.kind == "u":
        return np.power(a, b)
    reciprocal = np.where(np.abs(a) == 1, np.where(b & 1, a, 1), 0)
    return np.where(b < 0, reciprocal, np.power(a, np.maximum(b, 0)))


def _erf(x: Array) -> Array:
    return np.fromiter(map(math.erf, x.ravel().tolist()), np.float64, x.size).reshape(x.shape)


_FLOAT_FUNCTIONS: dict[str, Callable[..., Any]] = {
    "floor": np.floor,
    "ceil": np.ceil,
    "round": np.rint,
    "sqrt": np.sqrt,
    "exp": np.exp,
    "expm1": np.expm1,
    "log": np.log,
    "log1p": np.log1p,
    "sigmoid": lambda x: 1 / (1 + np.exp(-x.astype(np.float64))),
    "erf": _erf,
    **{name: getattr(np, name) for name in ("sin", "cos", "tan", "sinh", "cosh", "tanh")},
    **{"a" + name: getattr(np, "arc" + name) for name in ("sin", "cos", "tan", "sinh", "cosh", "tanh")},
}

FUNCTIONS: dict[str, Function] = {
    **{name: Function(1, "f", evaluate) for name, evaluate in _FLOAT_FUNCTIONS.items()},
    "negative": Function(1, "if", np.negative),
    "absolute": Function(1, "if", np.abs),
    "sign": Function(1, "if", np.sign),
    "add": Function(2, "if", np.add, commutative=True),
    "subtract": Function(2, "if", np.subtract),
    "multiply": Function(2, "if", np.multiply, commutative=True),
    "divide": Function(2, "if", _divide),
    "remainder": Function(2, "if", lambda a, b: np.fmod(a, _checked_divisor(a, b))),  # The sign of the dividend.
    "modulo": Function(2, "if", lambda a, b: np.mod(a, _checked_divisor(a, b))),  # The sign of the divisor.
    "power": Function(2, "if", _power),
    "maximum": Function(2, "bif", np.maximum, commutative=True),  # NaN wins, as in IEEE 754's maximum.
    "minimum": Function(2, "bif", np.minimum, commutative=True),
    "equal": Function(2, "bifs", np.equal, compares=True, commutative=True),
    "less": Function(2, "if", np.less, compares=True),
    "less_equal": Function(2, "if", np.less_equal, compares=True),
    "bitwise_not": Function(1, "bi", np.invert),
    "bitwise_and": Function(2, "bi", np.bitwise_and, commutative=True),
    "bitwise_or": Function(2, "bi", np.bitwise_or, commutative=True),
    "bitwise_xor": Function(2, "bi", np.bitwise_xor, commutative=True),
    "shift_left": Function(2, "i", np.left_shift),  # A count outside the width shifts every bit out.
    "shift_right": Function(2, "i", np.right_shift),
    "where": Function(3, "bifs", np.where),
}


def widened(x: Array) -> Array:
    """Short floats as float32 and short integers as int32, which NumPy can compute with."""
    if is_float(x.dtype) and x.dtype.itemsize < 4:
        return x.astype(np.float32)
    return x.astype(np.int32) if x.dtype.kind == "V" else x


@dataclass(frozen=True)
class Elementwise(Op):
    """A function from the table, applied at every position."""

    function: str

    @property
    def name(self) -> str:
        return self.function.title().replace("_", "")

    @property
    def commutative(self) -> bool:
        return FUNCTIONS[self.function].commutative

    def infer(self, *types: TensorType) -> TensorType:
        row = FUNCTIONS[self.function]
        require(len(types) == row.arity, f"it takes {row.arity} inputs, not {len(types)}")
        selects = self.function == "where"
        require(not selects or types[0].dtype == BOOL, "the condition must be boolean")
        dtype = common_dtype(*types[selects:])
        kind = "b" if dtype == BOOL else "s" if dtype == STRING else "i" if is_integer(dtype) else "f"
        if kind not in row.kinds:
            raise ShapeError(f"it is not defined on {dtype.name}; cast the input first")
        return TensorType(BOOL if row.compares else dtype, broadcast_shapes(*(type.shape for type in types)))

    def evaluate(self, *values: Array) -> Array:
        row = FUNCTIONS[self.function]
        with np.errstate(all="ignore"):
            return np.asarray(row.evaluate(*map(widened, values))).astype(
                BOOL if row.compares else values[-1].dtype, copy=False
            )


@dataclass(frozen=True)
class Cast(Op):
    """Convert numbers. Floats round to nearest, ties to even; narrower integers keep their low bits.

    A float becomes an integer by dropping its fraction. Beyond the range of int32 or a wider target it saturates,
    and NaN gives 0; narrower targets keep the low bits of that int32.
    """

    dtype: DType

    def infer(self, x: TensorType) -> TensorType:
        require(STRING not in (x.dtype, self.dtype), "strings are not numbers")
        return TensorType(self.dtype, x.shape)

    def evaluate(self, x: Array) -> Array:
        with np.errstate(all="ignore"):
            x = widened(x)
            if x.dtype.kind == "f" and is_integer(self.dtype):
                wide = self.dtype if self.dtype.itemsize >= 4 else np.dtype(np.int32)
                low, high = wide.type(lowest(wide)), wide.type(highest(wide))
                x = np.nan_to_num(x.astype(np.float64))
                x = np.where(x >= float(high), high, np.where(x <= float(low), low, x.astype(wide)))
            elif self.dtype.kind == "V" and is_float(self.dtype):
                x = x.astype(np.float32, copy=False)
            return x.astype(self.dtype)


@dataclass(frozen=True)
class RelaxedCast(Cast):
    """A cast that only restores a tensor's type. Float16 and bfloat16 stay float32 until they must be stored."""


@dataclass(frozen=True)
class Bitcast(Op):
    """The same bits read as another type of the same width."""

    dtype: DType

    def infer(self, x: TensorType) -> TensorType:
        require(x.dtype.itemsize == self.dtype.itemsize, f"{self.dtype.name} has another width")
        require(STRING not in (x.dtype, self.dtype), "strings have no bits")
        return TensorType(self.dtype, x.shape)

    def evaluate(self, x: Array) -> Array:
        return x.view(np.uint8) != 0 if self.dtype == BOOL else x.view(self.dtype)


def cast(x: Output, dtype: DTypeLike) -> Output:
    """`x` converted to `dtype`. A float becomes an integer by dropping its fraction."""
    return x if x.dtype == np.dtype(dtype) else Cast(np.dtype(dtype))(x)


def relaxed_cast(x: Output, dtype: DTypeLike) -> Output:
    """`cast`, except that the rounding to float16 or bfloat16 may be skipped."""
    return RelaxedCast(np.dtype(dtype))(x) if x.dtype != dtype and dtype in SHORT_FLOATS else cast(x, dtype)


def bitcast(x: Output, dtype: DTypeLike) -> Output:
    """The bits of `x` read as `dtype`, which must have the same width."""
    return x if x.dtype == np.dtype(dtype) else Bitcast(np.dtype(dtype))(x)


def at_least_float32(x: Output) -> Output:
    """For sums and other steps that a short float would spoil."""
    return cast(x, FLOAT64 if x.dtype == FLOAT64 else FLOAT32)


def _numbers(value: Any) -> Array:
    """`value` as an array of one of NumPy's own types, or of objects for integers beyond 64 bits."""
    refuse_handle_comparison(value)
    array = np.asarray(value)
    if array.dtype.kind in "biufV" or all(isinstance(item, Integral) for item in array.flat):
        return widened(array)
    if all(isinstance(item, Real) for item in array.flat):
        return array.astype(FLOAT64)
    raise ShapeError(f"a tensor of numbers combines only with real numbers and arrays of them, not with {value!r}")


def _is_whole(numbers: Array) -> bool:
    return numbers.dtype.kind != "f" or bool(np.all(np.isfinite(numbers) & (numbers == np.floor(numbers))))


def _fits(numbers: Array, dtype: DType) -> bool:
    """Whether whole numbers are in the range of an integer or boolean type."""
    return not numbers.size or lowest(dtype) <= int(numbers.min()) <= int(numbers.max()) <= highest(dtype)


def as_value(value: Any, dtype: DType | None) -> Output:
    """A graph value for a number, array or size, in the element type of the value that it is combined with."""
    if isinstance(value, Output):
        return value
    if isinstance(value, Expression):
        return size_tensor(value) if dtype is None else cast(size_tensor(value), dtype)
    if dtype is not None and dtype != STRING:
        numbers = _numbers(value)
        if not is_float(dtype) and not _is_whole(numbers):
            raise ShapeError(f"{value} is not whole, but is combined with {dtype.name}; cast the tensor to a float")
        if not is_float(dtype) and not _fits(numbers, dtype):
            raise ShapeError(f"{value} does not fit in {dtype.name}; cast the tensor to a wider type first")
    return constant(value, dtype)


def _in_one_type(a: Any, b: Any, choose: Callable[[DType, Any], DType] | None = None) -> list[Output]:
    """Both operands as values. `choose` gives the type in which a tensor of integers or booleans meets other data."""
    x, other = (a, b) if isinstance(a, Output) else (b, a)
    if not isinstance(x, Output):
        return [as_value(a, None), as_value(b, None)]
    if isinstance(other, Output):
        return [a, b]
    if choose is not None and (x.dtype == BOOL or is_integer(x.dtype)):
        x = cast(x, choose(x.dtype, other))
    return [x, as_value(other, x.dtype)] if isinstance(a, Output) else [as_value(other, x.dtype), x]


def _arithmetic_type(dtype: DType, other: Any) -> DType:
    """NumPy's promotion, except that floats give float32, and that integers of 32 bits or more keep their type."""
    other_dtype = INT64 if isinstance(other, Expression) else _numbers(other).dtype
    if other_dtype.kind == "f":
        return FLOAT32
    if dtype.itemsize >= 4 or dtype.kind == "V" or other_dtype.kind == "O" or (type(other) is int and dtype != BOOL):
        return dtype
    return np.promote_types(dtype, other_dtype)


def _comparison_type(dtype: DType, other: Any) -> DType:
    """A type in which the comparison is exact."""
    if isinstance(other, Expression):
        return dtype if dtype.itemsize >= 4 else INT64
    numbers = _numbers(other)
    if dtype == BOOL and numbers.dtype != BOOL:
        dtype = np.dtype(np.uint8)
    if _is_whole(numbers) and _fits(numbers, dtype):
        return dtype
    if numbers.dtype.kind != "f":
        return INT64 if dtype != np.uint64 else dtype
    # Rounding to float32 moves no integer past a number below 2**24. Not every device has float64.
    numbers = numbers.astype(FLOAT64)
    return FLOAT32 if np.all(np.abs(numbers) < 2**24) and np.all(numbers.astype(FLOAT32) == numbers) else FLOAT64


def as_values(a: Any, b: Any) -> list[Output]:
    """The operands of arithmetic, as graph values."""
    return _in_one_type(a, b, _arithmetic_type)


def _documented(function: Callable[..., Output], name: str, doc: str) -> Callable[..., Output]:
    function.__name__, function.__qualname__, function.__doc__ = name, name, doc
    return function


def _unary(function: str, doc: str) -> Callable[[Output], Output]:
    op = Elementwise(function)
    return _documented(lambda x: op(x), function, doc)


def _binary(function: str, doc: str) -> Callable[[Any, Any], Output]:
    op, row = Elementwise(function), FUNCTIONS[function]
    # Functions that only choose among elements, or work on bits, keep the type.
    choose = _comparison_type if row.compares else _arithmetic_type if row.kinds == "if" else None
    return _documented(lambda a, b: op(*_in_one_type(a, b, choose)), function, doc)


negative = _unary("negative", "`-x`.")
absolute = _unary("absolute", "The magnitude of each element.")
sign = _unary("sign", "-1, 0 or 1, by the sign of each element.")
bitwise_not = _unary("bitwise_not", "Each bit inverted; for booleans, logical not.")
floor = _unary("floor", "Each element rounded down.")
ceil = _unary("ceil", "Each element rounded up.")
round = _unary("round", "The nearest whole number, ties to even.")
sqrt = _unary("sqrt", "The square root of each element.")
exp = _unary("exp", "e to the power of each element.")
expm1 = _unary("expm1", "`exp(x) - 1`, accurate near 0.")
log = _unary("log", "The natural logarithm of each element.")
log1p = _unary("log1p", "`log(1 + x)`, accurate near 0.")
sigmoid = _unary("sigmoid", "`1 / (1 + exp(-x))`.")
erf = _unary("erf", "The error function of each element.")
sin = _unary("sin", "The sine of angles in radians.")
cos = _unary("cos", "The cosine of angles in radians.")
tan = _unary("tan", "The tangent of angles in radians.")
sinh = _unary("sinh", "The hyperbolic sine of each element.")
cosh = _unary("cosh", "The hyperbolic cosine of each element.")
tanh = _unary("tanh", "The hyperbolic tangent of each element.")
asin = _unary("asin", "The inverse sine, in radians.")
acos = _unary("acos", "The inverse cosine, in radians.")
atan = _unary("atan", "The inverse tangent, in radians.")
asinh = _unary("asinh", "The inverse hyperbolic sine of each element.")
acosh = _unary("acosh", "The inverse hyperbolic cosine of each element.")
atanh = _unary("atanh", "The inverse hyperbolic tangent of each element.")
add = _binary("add", "`a + b`.")
subtract = _binary("subtract", "`a - b`.")
multiply = _binary("multiply", "`a * b`.")
divide = _binary("divide", "`a / b`. Integers round toward zero.")
remainder = _binary("remainder", "The remainder of `a / b`, with the sign of `a`.")
modulo = _binary("modulo", "The remainder of `a / b`, with the sign of `b`.")
power = _binary("power", "`a` to the power of `b`.")
maximum = _binary("maximum", "The larger of each pair, or NaN if either is.")
minimum = _binary("minimum", "The smaller of each pair, or NaN if either is.")
equal = _binary("equal", "Whether `a == b`, for each element.")
less = _binary("less", "Whether `a < b`, for each element.")
less_equal = _binary("less_equal", "Whether `a <= b`, for each element.")
bitwise_and = _binary("bitwise_and", "The bits set in both; for booleans, logical and.")
bitwise_or = _binary("bitwise_or", "The bits set in either; for booleans, logical or.")
bitwise_xor = _binary("bitwise_xor", "The bits set in exactly one.")
shift_left = _binary("shift_left", "`a` shifted left by `b` bits.")
shift_right = _binary("shift_right", "`a` shifted right by `b` bits.")


def where(condition: Output, then: Any, otherwise: Any) -> Output:
    """`then` where the boolean `condition` holds, and `otherwise` elsewhere. All three broadcast."""
    return Elementwise("where")(condition, *_in_one_type(then, otherwise))


def greater(a: Any, b: Any) -> Output:
    """Whether `a > b`, for each element."""
    return less(b, a)


def greater_equal(a: Any, b: Any) -> Output:
    """Whether `a >= b`, for each element."""
    return less_equal(b, a)


def not_equal(a: Any, b: Any) -> Output:
    """Whether `a != b`, for each element."""
    return ~equal(a, b)


def is_nan(x: Output) -> Output:
    """Whether each element is NaN."""
    return not_equal(x, x)


def clip(x: Output, low: Any, high: Any) -> Output:
    """Each element limited to the range from `low` to `high`."""
    return minimum(maximum(x, low), high)


def relu(x: Output) -> Output:
    """`x` with its negative elements set to zero."""
    return maximum(x, 0)
