"""Products, convolutions, pooling and norms."""

from __future__ import annotations

from collections.abc import Sequence
from functools import partial
from typing import Any

from ferrule import ops
from ferrule.formats.samediff.entries.arithmetic import promoted
from ferrule.formats.samediff.entries.registry import ENTRIES, nd4j_op
from ferrule.formats.samediff.records import Arguments
from ferrule.ir import Output
from ferrule.ir.sizes import fixed, may_be_same, product
from ferrule.ops.builders import convolution, pooling
from ferrule.ops.builders.arguments import distinct_axes, require_rank
from ferrule.ops.checks import normalize_axes, normalize_axis, require
from ferrule.ops.elementwise import as_value
from ferrule.ops.movement import along_axis


def _swapped(x: Output, wanted: int) -> Output:
    return ops.move_axis(x, -1, -2) if wanted and x.rank > 1 else x


def _vector(x: Output) -> Output:
    """Biases are often stored as rows."""
    return ops.reshape(x, [product(x.shape)])


@nd4j_op("matmul")
def matmul(arguments: Arguments, a: Output, b: Output) -> Output:
    a, b = promoted(a, b)
    result = _swapped(_swapped(a, arguments.integer(0)) @ _swapped(b, arguments.integer(1)), arguments.integer(2))
    return result if arguments.real(0, 1) == 1 else result * as_value(arguments.floats[0], result.dtype)


@nd4j_op("tensordot")
def tensor_product(arguments: Arguments, a: Output, b: Output) -> Output:
    count = arguments.integers[0]
    left = distinct_axes(arguments.integers[1 : count + 1], a.rank)
    right = distinct_axes(arguments.integers[count + 2 :], b.rank)
    rows, columns = [n for n in range(a.rank) if n not in left], [n for n in range(b.rank) if n not in right]
    a, b = promoted(ops.transpose(a, [*rows, *left]), ops.transpose(b, [*right, *columns]))
    outer, inner = a.shape[: len(rows)], b.shape[len(right) :]
    depth = product(a.shape[len(rows) :])
    result = ops.reshape(a, [product(outer), depth]) @ ops.reshape(b, [depth, product(inner)])
    return ops.reshape(result, [*outer, *inner])


@nd4j_op("biasadd")
def add_bias(arguments: Arguments, x: Output, bias: Output) -> Output:
    return x + along_axis(ops.cast(_vector(bias), x.dtype), 1 if arguments.flag(0) else x.rank - 1, x.rank)


@nd4j_op("xw_plus_b")
def dense(arguments: Arguments, x: Output, weights: Output, bias: Output) -> Output:
    # Releases give the integers different meanings, so only their common default is taken.
    require(not any(arguments.integers), "transposed operands are not supported here; use mmul and add")
    return x @ weights + _vector(bias)


@nd4j_op("relu_layer")
def dense_with_relu(arguments: Arguments, x: Output, weights: Output, bias: Output) -> Output:
    return ops.maximum(dense(arguments, x, weights, bias), arguments.real(0, 0))


@nd4j_op("softmax")
def softmax(arguments: Arguments, x: Output) -> Output:
    return ops.softmax(x, arguments.integer(0, -1))


@nd4j_op("log_softmax")
def log_softmax(arguments: Arguments, x: Output) -> Output:
    return ops.log_softmax(x, arguments.integer(0, -1))


@nd4j_op("batchnorm")
def batch_norm(arguments: Arguments, x: Output, *parameters: Output) -> Output:
    scaled, shifted, *axes = arguments.integers
    along = normalize_axes(axes or -1, x.rank)
    shape = [size if axis in along else 1 for axis, size in enumerate(x.shape)]
    mean, variance, *rest = (ops.reshape(p, shape) if p.rank == 1 else p for p in parameters)
    factor = 1 / ops.sqrt(variance + arguments.floats[0])
    result = (x - mean) * (factor * rest[0] if scaled else factor)
    return result + rest[bool(scaled)] if shifted else result


@nd4j_op("standardize")
def standardize(arguments: Arguments, x: Output) -> Output:
    """There is no epsilon, and a row with no spread gives zeros."""
    result = ops.normalize(x, arguments.integers, 0.0)
    return ops.where(ops.is_nan(result), 0, result)


@nd4j_op("layer_norm")
def layer_norm(arguments: Arguments, x: Output, gain: Output, bias: Output | None = None) -> Output:
    axis = normalize_axis(1 if arguments.flag(0, True) else -1, x.rank)
    result = standardize(arguments, x) * along_axis(gain, axis, x.rank)
    return result if bias is None else result + along_axis(bias, axis, x.rank)


def _window(arguments: Arguments, x: Output, axes: int) -> tuple[tuple[int, ...], dict[str, Any], Sequence[int]]:
    """The window, how it moves in ONNX's terms, and the integers that follow."""
    require_rank(x, "the input", axes + 2)
    window, strides, pads, dilations = (arguments.integers[n * axes : (n + 1) * axes] for n in range(4))
    mode, *rest = arguments.integers[4 * axes :]
    require(mode in (0, 1), f"padding mode {mode} is not supported")
    padding = {"auto_pad": "SAME_UPPER"} if mode else {"pads": pads * 2}
    return window, {"strides": strides, "dilations": dilations, **padding}, [*rest, 0, 0]


def _convolve(
    axes: int, depthwise: bool, arguments: Arguments, x: Output, weights: Output, bias: Output | None = None
) -> Output:
    window, movement, (is_last, form, *_) = _window(arguments, x, axes)
    require_rank(weights, "the weights", axes + 2)
    require(form in (0, 1, 2), f"there is no format of weights {form}")
    spatial = range(axes)
    orders = [[axes + 1, axes, *spatial], range(axes + 2), [0, axes + 1, *(axis + 1 for axis in spatial)]]
    weights, groups = ops.transpose(weights, orders[form]), 1
    # Early releases kept the weights in another order when the channels came first, and did not say so.
    require(
        all(stated <= 0 or may_be_same(stated, size) for stated, size in zip(window, weights.shape[2:], strict=True)),
        f"the window is {list(window)}, but weights of format {form} have {list(weights.shape[2:])}; "
        "save the graph with a later ND4J",
    )
    if depthwise:
        multiplier, groups = weights.shape[0], fixed(weights.shape[1])
        weights = ops.reshape(ops.move_axis(weights, 1, 0), [groups * multiplier, 1, *weights.shape[2:]])
    x = ops.move_axis(x, -1, 1) if is_last else x
    result = convolution.conv(x, weights, None if bias is None else _vector(bias), group=groups, **movement)
    return ops.move_axis(result, 1, -1) if is_last else result


def _pool(axes: int, is_mean: bool, arguments: Arguments, x: Output) -> Output:
    window, movement, (counts_padding, is_last, *_) = _window(arguments, x, axes)
    x = ops.move_axis(x, -1, 1) if is_last else x
    if is_mean:
        found: Any = pooling.average_pool(x, kernel_shape=window, count_include_pad=counts_padding, **movement)
    else:
        found = pooling.max_pool(x, kernel_shape=window, output_count=1, **movement)
    result = found if isinstance(found, Output) else found[0]
    return ops.move_axis(result, 1, -1) if is_last else result


ENTRIES.update(
    conv2d=partial(_convolve, 2, False),
    conv3dnew=partial(_convolve, 3, False),
    depthwise_conv2d=partial(_convolve, 2, True),
    maxpool2d=partial(_pool, 2, False),
    avgpool2d=partial(_pool, 2, True),
    maxpool3dnew=partial(_pool, 3, False),
    avgpool3dnew=partial(_pool, 3, True),
)
