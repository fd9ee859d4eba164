"""Elementwise functions, casts, reductions and products as ONNX ops."""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import Any

import numpy as np

from ferrule import ops
from ferrule.formats.onnx.element_types import NUMBERS
from ferrule.formats.onnx.export.scope import Scope, Written, exports
from ferrule.ir import DType, Output
from ferrule.ir.types import BOOL, FLOAT16, FLOAT32, FLOAT64, INT32, INT64, is_float, is_integer
from ferrule.ops.elementwise import FUNCTIONS, Bitcast, Cast, Elementwise, RelaxedCast
from ferrule.ops.known import constant_scalar
from ferrule.ops.movement import Reshape
from ferrule.ops.products import MatMul
from ferrule.ops.recurrence import recur
from ferrule.ops.reduction import ArgSort, Cumulative, Reduce, neutral
from ferrule.ops.windows import Conv

_RENAMED = {"negative": "Neg", "absolute": "Abs", "subtract": "Sub", "multiply": "Mul", "divide": "Div", "power": "Pow"}
_RENAMED |= {"maximum": "Max", "minimum": "Min", "less_equal": "LessOrEqual", "modulo": "Mod"}
_ON_BOOLEANS = {"maximum": "Or", "minimum": "And", "bitwise_and": "And", "bitwise_or": "Or", "bitwise_xor": "Xor"}
_ON_BOOLEANS |= {"bitwise_not": "Not", "equal": "Equal"}
_REDUCTIONS = {"add": "Sum", "multiply": "Prod", "maximum": "Max", "minimum": "Min", "mean": "Mean"}
# For these the low bits of the result depend only on those of the inputs, so signed integers can stand in.
_SIGN_BLIND = ("add", "subtract", "multiply", "negative", "where", "equal")
UINT64 = np.dtype(np.uint64)


def usual_type(dtype: DType) -> DType:
    """A type that holds every value of `dtype`, and that ONNX defines most ops on and runtimes have kernels for."""
    if is_float(dtype):
        return dtype if dtype in (FLOAT16, FLOAT64) else FLOAT32
    return INT32 if dtype.itemsize < 4 else INT64 if dtype == np.uint32 else dtype


def _expm1(x: Output) -> Output:
    return ops.tanh(x * 0.5) * (ops.exp(x) + 1)


def _log1p(x: Output) -> Output:
    """The quotient makes up for what the sum rounds away."""
    total = x + 1
    return ops.where(ops.equal(total, 1) | ops.equal(x, math.inf), x, ops.log(total) * (x / (total - 1)))


def _float_modulo(a: Output, b: Output) -> Output:
    rest = ops.remainder(a, b)
    return ops.where(ops.not_equal(rest, 0) & (ops.less(rest, 0) ^ ops.less(b, 0)), rest + b, rest)


_BY_OTHER_FUNCTIONS: dict[str, Callable[..., Output]] = {"expm1": _expm1, "log1p": _log1p, "modulo": _float_modulo}


@exports(Elementwise)
def elementwise(scope: Scope, op: Elementwise, *inputs: Output) -> Written:
    function, dtype = op.function, inputs[-1].dtype
    if dtype == BOOL and function in _ON_BOOLEANS:
        return scope.emit(_ON_BOOLEANS[function], *inputs)
    if function.startswith("shift"):
        return _shift(scope, function, *inputs)
    if function == "power" and dtype == UINT64:
        # Pow takes no unsigned base. Large powers repeat every 2**62, so the exponent's sign bit can move down.
        exponent = inputs[1] & 2**63 - 1 | ops.shift_right(inputs[1], 1) & 2**62
        return ops.cast(ops.cast(inputs[0], INT64) ** ops.cast(exponent, INT64), UINT64)
    wide = INT64 if dtype == UINT64 and function in _SIGN_BLIND else usual_type(dtype)
    if wide != dtype:
        kept = inputs[: function == "where"]
        result = op(*kept, *(ops.cast(x, wide) for x in inputs[len(kept) :]))
        return result if FUNCTIONS[function].compares else ops.cast(result, dtype)
    if is_float(dtype) and function in _BY_OTHER_FUNCTIONS:
        return _BY_OTHER_FUNCTIONS[function](*inputs)
    if function == "add" and (fused := _conv_with_bias(scope, *inputs)):
        return fused
    if function == "remainder":
        a, b = inputs
        return scope.emit("Mod", a, b, fmod=1) if is_float(dtype) else a - ops.divide(a, b) * b
    if function == "maximum" and dtype == FLOAT32 and inputs[1].rank == 0 and constant_scalar(inputs[1]) == 0:
        return scope.emit("Relu", inputs[0])
    return scope.emit(_RENAMED.get(function, op.name), *inputs)


def _conv_with_bias(scope: Scope, x: Output, bias: Output) -> str | None:
    """Runtimes fuse a quantised convolution only if its bias is its third input."""
    if not isinstance(x.op, Conv) or len(x.consumers) > 1 or (plain := scope.convolutions.get(x)) is None:
        return None
    channels = x.shape[1]
    if (1,) * (x.rank - bias.rank) + bias.shape != (1, channels, *[1] * (x.rank - 2)):
        return None
    while isinstance(bias.op, Reshape):
        bias = bias.node.sources[0]
    result = scope.emit("Conv", *plain.input, ops.reshape(bias, [channels]))
    scope.nodes[-1].attribute.extend(plain.attribute)
    return result


def _shift(scope: Scope, function: str, x: Output, count: Output) -> Written:
    """BitShift takes unsigned integers, and says nothing of a count outside the width."""
    if x.dtype != UINT64:
        op, wide_count = Elementwise(function), ops.cast(count, UINT64)
        if function == "shift_left" or "uint" in x.dtype.name:
            return ops.cast(op(ops.cast(x, UINT64), wide_count), x.dtype)
        ones = ops.cast(-ops.cast(ops.less(x, 0), INT64), UINT64)
        return ops.cast(op(ops.cast(x, UINT64) ^ ones, wide_count) ^ ones, x.dtype)
    direction = function.removeprefix("shift_").upper()
    if (fixed := constant_scalar(count)) is not None and fixed < 64:
        return scope.emit("BitShift", x, count, direction=direction)
    return scope.emit("BitShift", x * ops.cast(ops.less(count, 64), UINT64), count & 63, direction=direction)


@exports(Cast, RelaxedCast)
def cast(scope: Scope, op: Cast, x: Output) -> Written:
    if op.dtype.kind == "V" and is_integer(op.dtype) and is_float(x.dtype):
        return ops.cast(ops.cast(x, INT32), op.dtype)  # ONNX would round.
    settings: dict[str, Any] = {"saturate": 0} if op.dtype.name.startswith("float8") else {}
    if op.dtype.name == "float8_e8m0fnu":
        settings["round_mode"] = "nearest"
    return scope.emit("Cast", x, to=NUMBERS[op.dtype], **settings)


def is_plain_cast(op: Bitcast, x: Output) -> bool:
    return x.dtype.kind in "iub" and op.dtype.kind in "iub"


@exports(Bitcast)
def bitcast(scope: Scope, op: Bitcast, x: Output) -> Written:
    return scope.emit("Cast" if is_plain_cast(op, x) else "BitCast", x, to=NUMBERS[op.dtype])


@exports(Reduce)
def reduction(scope: Scope, op: Reduce, x: Output) -> Written:
    if x.dtype == BOOL:  # With no elements, the widest integer must still turn into the right truth value.
        return ops.greater(op(ops.cast(x, INT32)), 0)
    if (wide := usual_type(x.dtype)) != x.dtype:
        result = op(ops.cast(x, wide))
        if is_integer(wide) and op.combine in ("maximum", "minimum"):
            result = Elementwise(op.combine)(result, ops.constant(neutral(op.combine, x.dtype), wide))
        return ops.cast(result, x.dtype)
    return scope.emit(f"Reduce{_REDUCTIONS[op.combine]}", x, scope.constant(op.axes), noop_with_empty_axes=1)


@exports(Cumulative)
def cumulative(scope: Scope, op: Cumulative, x: Output) -> Written:
    if op.combine == "add":
        if (wide := usual_type(x.dtype)) != x.dtype:
            return ops.cast(op(ops.cast(x, wide)), x.dtype)
        return scope.emit("CumSum", x, scope.constant(op.axis))
    x = ops.move_axis(x, op.axis, 0)
    start = ops.full(x.shape[1:], neutral(op.combine, x.dtype), x.dtype)
    (history,) = recur(lambda total, entry: [Elementwise(op.combine)(total, entry)], [start], [x])
    return ops.move_axis(ops.narrow(history, 0, 1, x.shape[0]), 0, op.axis)


@exports(ArgSort)
def arg_sort(scope: Scope, op: ArgSort, x: Output) -> Written:
    if op.count == 0:  # TopK wants at least one.
        return ops.full(scope.node.output().shape, 0, INT64)
    wide, count = ops.cast(x, usual_type(x.dtype)), scope.vector([op.count])
    return scope.emit_many("TopK", 2, wide, count, axis=op.axis, largest=int(op.descending))[1]


@exports(MatMul)
def matmul(scope: Scope, op: MatMul, a: Output, b: Output) -> Written:
    if (wide := usual_type(a.dtype)) != a.dtype:
        return ops.cast(op(ops.cast(a, wide), ops.cast(b, wide)), a.dtype)
    return scope.emit("MatMul", a, b)
