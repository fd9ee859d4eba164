"""Activation functions and the softmax family."""

from __future__ import annotations

from collections.abc import Callable

from ferrule import ops
from ferrule.formats.onnx.entries.movement import flatten
from ferrule.formats.onnx.registry import onnx_op
from ferrule.ir import Output
from ferrule.ops.builders.activations import elu, hard_sigmoid, leak, leaky_relu, mish, selu, softplus, softsign
from ferrule.ops.builders.arguments import Ints, as_real, one_of, widen, within
from ferrule.ops.checks import normalize_axis
from ferrule.ops.elementwise import relaxed_cast
from ferrule.ops.movement import along_axis, positions
from ferrule.ops.reduction import winner


@onnx_op("LeakyRelu")
def leaky_relu_(x: Output, *, alpha: float = 0.01, consumed_inputs: Ints = ()) -> Output:
    return leaky_relu(x, alpha=alpha)


@onnx_op("PRelu", since=7)
def parametric_relu(x: Output, slope: Output) -> Output:
    return leak(x, within(slope, x))


@onnx_op("PRelu")
def parametric_relu_by_channel(x: Output, slope: Output, *, consumed_inputs: Ints = ()) -> Output:
    return parametric_relu(x, along_axis(slope, 1, x.rank) if slope.rank == 1 and x.rank > 1 else slope)


@onnx_op("ThresholdedRelu")
def thresholded_relu(x: Output, *, alpha: float = 1.0) -> Output:
    return ops.where(ops.greater(widen(x), alpha), x, 0)


@onnx_op("Elu")
def elu_(x: Output, *, alpha: float = 1.0, consumed_inputs: Ints = ()) -> Output:
    return elu(x, alpha=alpha)


@onnx_op("Selu")
def selu_with_short_defaults(
    x: Output, *, alpha: float = 1.6732, gamma: float = 1.0507, consumed_inputs: Ints = ()
) -> Output:
    return selu(x, alpha=alpha, gamma=gamma)


@onnx_op("Celu")
def celu(x: Output, *, alpha: float = 1.0) -> Output:
    wide = widen(x)
    return relaxed_cast(ops.where(ops.less(wide, 0), ops.expm1(wide / alpha) * alpha, wide), x.dtype)


@onnx_op("HardSigmoid")
def hard_sigmoid_(x: Output, *, alpha: float = 0.2, beta: float = 0.5, consumed_inputs: Ints = ()) -> Output:
    return hard_sigmoid(x, alpha=alpha, beta=beta)


@onnx_op("HardSwish")
def hard_swish(x: Output) -> Output:
    wide = widen(x)
    return relaxed_cast(wide * hard_sigmoid(wide, alpha=1 / 6), x.dtype)


@onnx_op("Swish")
def swish(x: Output, *, alpha: float = 1.0) -> Output:
    wide = widen(x)
    return relaxed_cast(wide * ops.sigmoid(wide if alpha == 1 else wide * alpha), x.dtype)


@onnx_op("Shrink")
def shrink(x: Output, *, bias: float = 0.0, lambd: float = 0.5) -> Output:
    wide = as_real(x)
    above = ops.where(ops.greater(wide, lambd), wide - bias, 0)
    return relaxed_cast(ops.where(ops.less(wide, -lambd), wide + bias, above), x.dtype)


@onnx_op("Gelu")
def gelu(x: Output, *, approximate: str = "none") -> Output:
    return ops.gelu(x, one_of("approximate", approximate, ("none", "tanh")) == "tanh")


def _hardmax(x: Output, axis: int) -> Output:
    axis = normalize_axis(axis, x.rank)
    return ops.cast(ops.equal(positions(x.shape, axis), winner("maximum", x, axis, keep=True, last=False)), x.dtype)


def _register_softmax(name: str, function: Callable[[Output, int], Output]) -> None:
    @onnx_op(name, since=13)
    def along_one_axis(x: Output, *, axis: int = -1) -> Output:
        return function(x, axis)

    @onnx_op(name)
    def over_trailing_axes(x: Output, *, axis: int = 1) -> Output:
        if normalize_axis(axis, x.rank) == x.rank - 1:
            return function(x, axis)
        return ops.reshape(function(flatten(x, axis=axis), 1), x.shape)


_register_softmax("Softmax", ops.softmax)
_register_softmax("LogSoftmax", ops.log_softmax)
_register_softmax("Hardmax", _hardmax)


onnx_op("Selu", since=6)(selu)
onnx_op("Softplus")(softplus)
onnx_op("Softsign")(softsign)
onnx_op("Mish")(mish)
