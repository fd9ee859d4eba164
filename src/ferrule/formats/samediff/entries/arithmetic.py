"""Functions of single elements."""

from __future__ import annotations

import math
from collections.abc import Callable
from functools import partial, reduce

from ferrule import ops
from ferrule.formats.samediff.arrays import dtype_of
from ferrule.formats.samediff.entries.registry import ENTRIES, nd4j_op, stated_type
from ferrule.formats.samediff.records import Arguments
from ferrule.ir import Output
from ferrule.ir.types import BOOL, FLOAT32, is_float
from ferrule.ops.builders import activations
from ferrule.ops.builders.arithmetic import is_infinite
from ferrule.ops.movement import along_axis


def _round_away_from_zero(x: Output) -> Output:
    whole = ops.floor(abs(x))
    return ops.sign(x) * ops.where(ops.less(abs(x) - whole, 0.5), whole, whole + 1)


def _precise_gelu(x: Output) -> Output:
    # ND4J cubes the coefficient too, unlike the published formula, and its models were trained with that.
    scaled = x * 0.044715
    return x / 2 * (1 + ops.tanh(math.sqrt(2 / math.pi) * (x + scaled * scaled * scaled)))


def _floor_divide(a: Output, b: Output) -> Output:
    return ops.floor(a / b) if is_float(a.dtype) else ops.divide(a - a % b, b)


def _truncating_divide(a: Output, b: Output) -> Output:
    return ops.sign(a / b) * ops.floor(abs(a / b)) if is_float(a.dtype) else ops.divide(a, b)


_SAME_NAMES = "sqrt exp expm1 log log1p sigmoid erf sin cos tan sinh cosh tanh asin acos atan asinh acosh atanh"
_OF_FLOATS: dict[str, Callable[[Output], Output]] = {
    **{name: getattr(ops, name) for name in _SAME_NAMES.split()},
    "rsqrt": lambda x: 1 / ops.sqrt(x),
    "erfc": lambda x: 1 - ops.erf(x),
    "isnan": ops.is_nan,
    "isinf": is_infinite,
    "isfinite": lambda x: ops.less(abs(x), math.inf),
    "softplus": activations.softplus,
    "softsign": activations.softsign,
    "selu": activations.selu,
    "mish": activations.mish,
    "hardsigmoid": activations.hard_sigmoid,
    "hardtanh": lambda x: ops.clip(x, -1, 1),
    "rectifiedtanh": lambda x: ops.relu(ops.tanh(x)),
    "swish": lambda x: x * ops.sigmoid(x),
    "logsigmoid": lambda x: -activations.softplus(-x),
    "gelu": lambda x: x * ops.sigmoid(1.702 * x),
    "precise_gelu": _precise_gelu,
}
_ROUNDINGS = {
    "floor": ops.floor,
    "Floor": ops.floor,
    "ceil": ops.ceil,
    "rint": ops.round,
    "round": _round_away_from_zero,
}
_OF_NUMBERS: dict[str, Callable[[Output], Output]] = {
    "abs": ops.absolute,
    "sign": ops.sign,
    "neg": ops.negative,
    "square": lambda x: x * x,
    "cube": lambda x: x * x * x,
    "oneminus": lambda x: 1 - x,
    "reciprocal": lambda x: ops.divide(1, x),
    "toggle_bits": ops.bitwise_not,
    "boolean_not": lambda x: ~ops.cast(x, BOOL),
    "zeros_as": lambda x: ops.full(x.shape, 0, x.dtype),
    "zeroslike": lambda x: ops.full(x.shape, 0, x.dtype),
    "ones_as": lambda x: ops.full(x.shape, 1, x.dtype),
}
_BINARY: dict[str, Callable[[Output, Output], Output]] = {
    **{name: getattr(ops, name) for name in ("add", "subtract", "multiply", "divide", "maximum", "minimum")},
    "realdiv": ops.divide,
    "reversesubtract": lambda a, b: b - a,
    "reversedivide": lambda a, b: ops.divide(b, a),
    "squaredsubtract": lambda a, b: (a - b) * (a - b),
    "floordiv": _floor_divide,
    "truncatediv": _truncating_divide,
    "floormod": ops.modulo,
    "fmod": ops.remainder,
    "Pow": ops.power,
    **{f"bitwise_{name}": getattr(ops, f"bitwise_{name}") for name in ("and", "or", "xor")},
    "shift_bits": ops.shift_left,
    "rshift_bits": ops.shift_right,
}
_COMPARISONS: dict[str, Callable[[Output, Output], Output]] = {
    **{name: getattr(ops, name) for name in ("less", "less_equal", "greater", "greater_equal")},
    "equals": ops.equal,
    "not_equals": ops.not_equal,
    "boolean_and": lambda a, b: ops.cast(a, BOOL) & ops.cast(b, BOOL),
    "boolean_or": lambda a, b: ops.cast(a, BOOL) | ops.cast(b, BOOL),
    "boolean_xor": lambda a, b: ops.cast(a, BOOL) ^ ops.cast(b, BOOL),
}
GIVE_BOOLEANS = frozenset({*_COMPARISONS, "isnan", "isinf", "isfinite", "boolean_not", "all", "any"})


def promoted(*values: Output) -> list[Output]:
    """In one type, as C++ would choose it: a float before an integer, and then the wider."""
    dtype = max((value.dtype for value in values), key=lambda each: (is_float(each), each.itemsize, each != BOOL))
    return [ops.cast(value, dtype) for value in values]


def as_float(arguments: Arguments, x: Output) -> Output:
    stated = stated_type(arguments)
    return x if is_float(x.dtype) else ops.cast(x, stated if stated is not None and is_float(stated) else FLOAT32)


def _of_float(function: Callable[[Output], Output], arguments: Arguments, x: Output) -> Output:
    return function(as_float(arguments, x))


def _of_number(function: Callable[[Output], Output], arguments: Arguments, x: Output) -> Output:
    return function(x)


def _rounding(function: Callable[[Output], Output], arguments: Arguments, x: Output) -> Output:
    return function(x) if is_float(x.dtype) else x


def _binary(function: Callable[[Output, Output], Output], arguments: Arguments, a: Output, b: Output) -> Output:
    stated = stated_type(arguments)
    if stated is not None and is_float(stated):
        return function(ops.cast(a, stated), ops.cast(b, stated))
    return function(*promoted(a, b))


def _comparison(function: Callable[[Output, Output], Output], arguments: Arguments, a: Output, b: Output) -> Output:
    return function(*promoted(a, b))


ENTRIES.update({name: partial(_of_float, function) for name, function in _OF_FLOATS.items()})
ENTRIES.update({name: partial(_of_number, function) for name, function in _OF_NUMBERS.items()})
ENTRIES.update({name: partial(_rounding, function) for name, function in _ROUNDINGS.items()})
ENTRIES.update({name: partial(_binary, function) for name, function in _BINARY.items()})
ENTRIES.update({name: partial(_comparison, function) for name, function in _COMPARISONS.items()})


@nd4j_op("relu")
def relu(arguments: Arguments, x: Output) -> Output:
    return ops.maximum(x, arguments.real(0, 0))


@nd4j_op("relu6")
def relu6(arguments: Arguments, x: Output) -> Output:
    return ops.clip(x, arguments.real(0, 0), 6)


@nd4j_op("lrelu")
def leaky_relu(arguments: Arguments, x: Output) -> Output:
    return activations.leaky_relu(x, alpha=arguments.real(0, 0.01))


@nd4j_op("elu")
def elu(arguments: Arguments, x: Output) -> Output:
    return activations.elu(x, alpha=arguments.real(0, 1))


@nd4j_op("clipbyvalue")
def clip(arguments: Arguments, x: Output, *bounds: Output) -> Output:
    low, high = [ops.cast(bound, x.dtype) for bound in bounds] or arguments.floats
    return ops.clip(x, low, high)


@nd4j_op("mergeadd")
def sum_of(arguments: Arguments, *values: Output) -> Output:
    return reduce(ops.add, promoted(*values))


@nd4j_op("mergeavg")
def mean_of(arguments: Arguments, *values: Output) -> Output:
    return as_float(arguments, sum_of(arguments, *values)) / len(values)


@nd4j_op("mergemax")
def largest_of(arguments: Arguments, *values: Output) -> Output:
    return reduce(ops.maximum, promoted(*values))


@nd4j_op("select")
def select(arguments: Arguments, condition: Output, then: Output, otherwise: Output) -> Output:
    if condition.rank == 1 and then.rank > 1:  # A vector chooses whole rows.
        condition = along_axis(condition, 0, then.rank)
    return ops.where(ops.cast(condition, BOOL), *promoted(then, otherwise))


@nd4j_op("cast")
def cast(arguments: Arguments, x: Output) -> Output:
    return ops.cast(x, dtype_of((*arguments.integers, *arguments.type_arguments, *arguments.types)[0]))


@nd4j_op("bitcast")
def bitcast(arguments: Arguments, x: Output) -> Output:
    return ops.bitcast(x, dtype_of(arguments.integers[0]))
