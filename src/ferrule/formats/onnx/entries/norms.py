"""Normalisations. Scale and bias are a plain multiply and add, which passes fold or fuse."""

from __future__ import annotations

import math
from collections.abc import Iterable

from ferrule import ops
from ferrule.errors import UnsupportedError
from ferrule.formats.onnx.element_types import dtype_of
from ferrule.formats.onnx.entries.pooling import lp_norm, spatial_axes
from ferrule.formats.onnx.registry import onnx_op
from ferrule.ir import Output
from ferrule.ir.sizes import may_be_same, product
from ferrule.ops.builders.arguments import Ints, one_of, per_channel, require_rank, widen, within
from ferrule.ops.checks import normalize_axis, require
from ferrule.ops.elementwise import relaxed_cast


def _moments(x: Output, axes: Iterable[int]) -> tuple[Output, Output]:
    """The mean and the variance. Centring first keeps the variance exact when the mean is large."""
    mean = ops.reduce_mean(x, axes, keep=True)
    centered = x - mean
    return mean, ops.reduce_mean(centered * centered, axes, keep=True)


@onnx_op("BatchNormalization", since=14)
def batch_norm(
    x: Output,
    scale: Output,
    bias: Output,
    mean: Output,
    variance: Output,
    *,
    epsilon: float = 1e-5,
    momentum: float = 0.9,
    training_mode: int = 0,
) -> list[Output]:
    wide = widen(x[:, None] if x.rank == 1 else x)
    named = {"the scale": scale, "the bias": bias, "the mean": mean, "the variance": variance}
    gain, offset, center, spread = (per_channel(value, wide, what) for what, value in named.items())
    running = []
    if training_mode:
        moments = _moments(wide, (0, *spatial_axes(wide)))
        for given, old, new in zip((mean, variance), (center, spread), moments, strict=True):
            running.append(relaxed_cast(ops.reshape(old * momentum + new * (1 - momentum), given.shape), given.dtype))
        center, spread = moments
    result = (wide - center) * (gain / ops.sqrt(spread + epsilon)) + offset
    return [ops.reshape(relaxed_cast(result, x.dtype), x.shape), *running]


@onnx_op("BatchNormalization")
def batch_norm_by_output_count(
    x: Output,
    scale: Output,
    bias: Output,
    mean: Output,
    variance: Output,
    *,
    epsilon: float = 1e-5,
    momentum: float = 0.9,
    spatial: int = 1,
    is_test: int = 0,
    consumed_inputs: Ints = (),
    output_count: int,
) -> list[Output]:
    if output_count > 3:
        raise UnsupportedError("ONNX does not define the saved statistics; drop those outputs or use opset 14")
    # With spatial=0 every element of a sample has statistics of its own.
    rows = x if spatial else ops.reshape(x, (*x.shape[:1], product(x.shape[1:])))
    vectors = [ops.reshape(value, [product(value.shape)]) for value in (scale, bias, mean, variance)]
    result, *running = batch_norm(rows, *vectors, epsilon=epsilon, momentum=momentum, training_mode=output_count > 1)
    return [ops.reshape(result, x.shape), *(ops.reshape(value, mean.shape) for value in running)]


def _scale_channels(unit: Output, scale: Output, bias: Output) -> Output:
    return unit * per_channel(scale, unit, "the scale") + per_channel(bias, unit, "the bias")


@onnx_op("InstanceNormalization")
def instance_norm(
    x: Output, scale: Output, bias: Output, *, epsilon: float = 1e-5, consumed_inputs: Ints = ()
) -> Output:
    require_rank(x, "the input", 3, math.inf)
    return _scale_channels(ops.normalize(x, spatial_axes(x), epsilon), scale, bias)


def _grouped(x: Output, count: int) -> Output:
    require_rank(x, "the input", 2, math.inf)
    require(count > 0 and may_be_same(x.shape[1] % count, 0), f"the channels of {x.type} do not form {count} groups")
    return ops.reshape(x, (x.shape[0], count, x.shape[1] // count, *x.shape[2:]))


@onnx_op("GroupNormalization", since=21)
def group_norm(
    x: Output, scale: Output, bias: Output, *, num_groups: int, epsilon: float = 1e-5, stash_type: int = 1
) -> Output:
    groups = _grouped(x, num_groups)
    return _scale_channels(ops.reshape(ops.normalize(groups, spatial_axes(groups), epsilon), x.shape), scale, bias)


@onnx_op("GroupNormalization")
def group_norm_scaled_by_group(
    x: Output, scale: Output, bias: Output, *, num_groups: int, epsilon: float = 1e-5
) -> Output:
    return ops.reshape(instance_norm(_grouped(x, num_groups), scale, bias, epsilon=epsilon), x.shape)


def _trailing_axes(x: Output, axis: int) -> range:
    return range(normalize_axis(axis, x.rank), x.rank)


@onnx_op("LayerNormalization")
def layer_norm(
    x: Output,
    scale: Output,
    bias: Output | None = None,
    *,
    axis: int = -1,
    epsilon: float = 1e-5,
    stash_type: int = 1,
    output_count: int = 1,
) -> list[Output]:
    axes = _trailing_axes(x, axis)
    result = ops.normalize(x, axes, epsilon) * within(ops.cast(scale, x.dtype), x)
    if bias is not None:
        result = result + within(ops.cast(bias, x.dtype), x)
    if output_count == 1:
        return [result]
    mean, variance = _moments(widen(x), axes)
    return [result, *(ops.cast(value, dtype_of(stash_type)) for value in (mean, 1 / ops.sqrt(variance + epsilon)))]


@onnx_op("RMSNormalization")
def rms_norm(x: Output, scale: Output, *, axis: int = -1, epsilon: float = 1e-5, stash_type: int = 1) -> Output:
    return relaxed_cast(ops.normalize(x, _trailing_axes(x, axis), epsilon, centered=False), scale.dtype) * within(
        scale, x
    )


@onnx_op("MeanVarianceNormalization", since=9)
def mean_variance_norm(x: Output, *, axes: Ints = (0, 2, 3), epsilon: float = 1e-9) -> Output:
    wide = widen(x)
    mean, variance = _moments(wide, axes or range(x.rank))
    return relaxed_cast((wide - mean) / (ops.sqrt(variance) + epsilon), x.dtype)


@onnx_op("MeanVarianceNormalization")
def early_mean_variance_norm(
    x: Output, *, across_channels: int = 0, axes: Ints = (), normalize_variance: int = 1
) -> Output:
    axes = axes or tuple(axis for axis in range(x.rank) if across_channels or axis != 1)
    if normalize_variance:
        return mean_variance_norm(x, axes=axes)
    return relaxed_cast(widen(x) - ops.reduce_mean(widen(x), axes, keep=True), x.dtype)


@onnx_op("LpNormalization")
def lp_normalization(x: Output, *, axis: int = -1, p: int = 2) -> Output:
    wide = widen(x)
    length = lp_norm(wide, one_of("p", p, (1, 2)), lambda terms: ops.reduce_sum(terms, axis, keep=True))
    return relaxed_cast(ops.where(ops.equal(length, 0), 0, wide / length), x.dtype)


@onnx_op("LRN")
def local_response_norm(x: Output, *, size: int, alpha: float = 1e-4, beta: float = 0.75, bias: float = 1.0) -> Output:
    require_rank(x, "the input", 2, math.inf)
    require(size > 0, f"the size must be positive, but is {size}")
    wide = widen(x)
    squares = ops.reshape(wide * wide, (x.shape[0], 1, x.shape[1], product(x.shape[2:])))
    totals = ops.pool("add", squares, (size, 1), before=((size - 1) // 2, 0), after=(size // 2, 0))
    return relaxed_cast(wide / (ops.reshape(totals, x.shape) * (alpha / size) + bias) ** beta, x.dtype)
