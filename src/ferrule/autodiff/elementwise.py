"""Derivatives of the elementwise functions. Where there is none, the choice is PyTorch's."""

from __future__ import annotations

import math
from collections.abc import Callable

import ml_dtypes

from ferrule import ops
from ferrule.autodiff.values import sum_to
from ferrule.ir import Output
from ferrule.ops.known import constant_scalar, is_small, known

# Functions whose derivative is zero wherever they have one.
STEPS = frozenset({"floor", "ceil", "round", "sign"})


def _expm1(g: Output, y: Output, x: Output) -> Output:
    """The slope stays finite: an ELU takes the other branch for a large `x`, and zero times infinity would be NaN."""
    return g * ops.exp(ops.minimum(x, math.floor(math.log(ml_dtypes.finfo(x.dtype).max))))


# From the gradient of the result, the result and the input.
_UNARY: dict[str, Callable[[Output, Output, Output], Output]] = {
    "negative": lambda g, y, x: -g,
    "absolute": lambda g, y, x: g * ops.sign(x),
    "sqrt": lambda g, y, x: g / (y + y),
    "exp": lambda g, y, x: g * y,
    "expm1": _expm1,
    "log": lambda g, y, x: g / x,
    "log1p": lambda g, y, x: g / (x + 1),
    "sigmoid": lambda g, y, x: g * (y * (1 - y)),
    "erf": lambda g, y, x: g * (ops.exp(-(x * x)) * (2 / math.sqrt(math.pi))),
    "sin": lambda g, y, x: g * ops.cos(x),
    "cos": lambda g, y, x: g * -ops.sin(x),
    "tan": lambda g, y, x: g * (1 + y * y),
    "sinh": lambda g, y, x: g * ops.cosh(x),
    "cosh": lambda g, y, x: g * ops.sinh(x),
    "tanh": lambda g, y, x: g * (1 - y * y),
    "asin": lambda g, y, x: g / ops.sqrt((1 - x) * (1 + x)),
    "acos": lambda g, y, x: -g / ops.sqrt((1 - x) * (1 + x)),
    "atan": lambda g, y, x: g / (1 + x * x),
    "asinh": lambda g, y, x: g / ops.sqrt(x * x + 1),
    "acosh": lambda g, y, x: g / ops.sqrt((x - 1) * (x + 1)),
    "atanh": lambda g, y, x: g / ((1 - x) * (1 + x)),
}


def _power_of_base(g: Output, y: Output, a: Output, b: Output) -> Output:
    lower, exponents = b - 1, known(b) if is_small(b) else None
    if exponents is None or not exponents.all():  # The slope of a ** 0 is 0, even where a ** -1 is infinite.
        lower = ops.where(ops.equal(a, 0) & ops.equal(b, 0), 0, lower)
    return g * (b * a**lower)


def _power_of_exponent(g: Output, y: Output, a: Output, b: Output) -> Output:
    return g * (y * ops.log(ops.where(ops.equal(a, 0) & ops.greater_equal(b, 0), 1, a)))


def _share(loses: Output, g: Output, a: Output, b: Output) -> Output:
    return ops.where(loses, 0, ops.where(ops.equal(a, b), g * 0.5, g))


def _maximum(g: Output, y: Output, a: Output, b: Output) -> Output:
    bound = constant_scalar(b)
    if bound == 0:  # A relu. Asking its result lets the input go unstored.
        return ops.where(ops.less_equal(y, 0), 0, g)
    return _share(ops.less(a, b), g, a, b) if bound is None else ops.where(ops.less(a, b), 0, g)


def _minimum(g: Output, y: Output, a: Output, b: Output) -> Output:
    return _share(ops.less(b, a), g, a, b) if constant_scalar(b) is None else ops.where(ops.less(b, a), 0, g)


def _of_divisor(g: Output, y: Output, a: Output, b: Output) -> Output:
    return g * ops.round((y - a) / b)


_Partial = Callable[[Output, Output, Output, Output], Output]
_BINARY: dict[str, tuple[_Partial, _Partial]] = {
    "add": (lambda g, y, a, b: g, lambda g, y, a, b: g),
    "subtract": (lambda g, y, a, b: g, lambda g, y, a, b: -g),
    "multiply": (lambda g, y, a, b: g * b, lambda g, y, a, b: g * a),
    "divide": (lambda g, y, a, b: g / b, lambda g, y, a, b: -(g / b) * y),
    "remainder": (lambda g, y, a, b: g, _of_divisor),
    "modulo": (lambda g, y, a, b: g, _of_divisor),
    "power": (_power_of_base, _power_of_exponent),
    "maximum": (_maximum, lambda g, y, a, b: g - _maximum(g, y, a, b)),
    "minimum": (_minimum, lambda g, y, a, b: g - _minimum(g, y, a, b)),
}


def elementwise(op: ops.Elementwise, index: int, g: Output, y: Output, *inputs: Output) -> Output:
    if op.function == "where":
        result = ops.where(inputs[0], g, 0) if index == 1 else ops.where(inputs[0], 0, g)
    elif len(inputs) == 1:
        result = _UNARY[op.function](g, y, *inputs)
    else:
        result = _BINARY[op.function][index](g, y, *inputs)
    return sum_to(result, inputs[index].shape)
