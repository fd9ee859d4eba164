"""The ops that training leaves in a model: losses and dropout."""

from __future__ import annotations

import math

from ferrule import ops
from ferrule.formats.onnx.entries.common.operands import unwrapped
from ferrule.formats.onnx.registry import onnx_op
from ferrule.ir import Output, TensorType
from ferrule.ir.types import BOOL, FLOAT32, INT64
from ferrule.ops.builders.arguments import Ints, one_of, require_rank, scalar, shaped, widen
from ferrule.ops.checks import require
from ferrule.ops.dynamic import when_known
from ferrule.ops.elementwise import relaxed_cast
from ferrule.ops.known import known_array
from ferrule.ops.random import random_key, uniform


@onnx_op("NegativeLogLikelihoodLoss")
def negative_log_likelihood(
    x: Output,
    labels: Output,
    weights: Output | None = None,
    *,
    ignore_index: int | None = None,
    reduction: str = "mean",
) -> Output:
    require_rank(x, "the input", 2, math.inf)
    labels = ops.cast(shaped(labels, (x.shape[0], *x.shape[2:]), "the labels"), INT64)
    ignored = ops.full(labels.shape, False, BOOL) if ignore_index is None else ops.equal(labels, ignore_index)
    labels = ops.where(ignored, 0, unwrapped(labels, x.shape[1]))
    losses = -widen(ops.take_along_axis(x, labels[:, None], 1)[:, 0])
    shares = ops.constant(1, losses.dtype)
    if weights is not None:
        shares = widen(ops.take(shaped(weights, x.shape[1:2], "the weights"), labels))
    losses = ops.where(ignored, 0, losses * shares)
    if one_of("reduction", reduction, ("none", "sum", "mean")) != "none":
        losses = ops.reduce_sum(losses)
    if reduction == "mean":
        losses = losses / ops.reduce_sum(ops.where(ignored, 0, shares))
    return relaxed_cast(losses, x.dtype)


@onnx_op("SoftmaxCrossEntropyLoss")
def softmax_cross_entropy(
    x: Output,
    labels: Output,
    weights: Output | None = None,
    *,
    ignore_index: int | None = None,
    reduction: str = "mean",
) -> list[Output]:
    logs = ops.log_softmax(widen(x), 1)
    loss = negative_log_likelihood(logs, labels, weights, ignore_index=ignore_index, reduction=reduction)
    return [relaxed_cast(loss, x.dtype), relaxed_cast(logs, x.dtype)]


@onnx_op("Dropout", since=12)
def dropout(
    x: Output, ratio: Output | None = None, training: Output | None = None, *, seed: int | None = None
) -> list[Output]:
    if training is None:
        return [x, ops.full(x.shape, True, BOOL)]
    # The key is made now, even if the rest must wait for the mode: each new key restarts a seed's sequence.
    inputs = [x, random_key(seed), training, ops.constant(0.5, FLOAT32) if ratio is None else ratio]
    return when_known("Dropout", _dropped, inputs, [TensorType(x.dtype, x.shape), TensorType(BOOL, x.shape)], [2, 3])


def _dropped(x: Output, key: Output, training: Output, ratio: Output) -> list[Output]:
    if not known_array(scalar(training, "training_mode")):
        return dropout(x)
    wide = widen(x)
    share = float(known_array(widen(scalar(ratio, "the ratio"))))
    require(0 <= share < 1, f"the ratio must be at least 0 and below 1, but is {share}")
    if share == 0:
        return dropout(x)
    kept = ops.greater_equal(uniform(x.shape, wide.dtype, key), share)
    return [relaxed_cast(wide * ops.cast(kept, wide.dtype) / (1 - share), x.dtype), kept]


@onnx_op("Dropout", since=10)
def dropout_in_inference(x: Output, *, ratio: float = 0.5) -> list[Output]:
    return dropout(x)


@onnx_op("Dropout")
def dropout_with_float_mask(
    x: Output, *, ratio: float = 0.5, is_test: int = 0, consumed_inputs: Ints = ()
) -> list[Output]:
    return [x, ops.full(x.shape, 1, x.dtype)]
