"""Losses and metrics: functions of the predicted and the expected values that give a mean over the batch."""

from __future__ import annotations

from collections.abc import Callable

from ferrule import ops
from ferrule.errors import UnsupportedError
from ferrule.ir import Output
from ferrule.ir.node import originating
from ferrule.nn.layers import checked_indices
from ferrule.ops.checks import require
from ferrule.ops.elementwise import at_least_float32

Loss = Callable[..., Output]
# Added to probabilities before their logarithm is taken.
TINY = 1e-10


def _fits(predicted: Output, expected: Output) -> bool:
    return predicted.partial_shape.compatible(expected.partial_shape)


def _matched(predicted: Output, expected: Output) -> Output:
    """A last axis of 1 may be missing on either side. Nothing is broadcast, since [n, 1] - [n] is always a mistake."""
    if expected.rank == predicted.rank - 1 and predicted.shape[-1] == 1:
        expected = expected[..., None]
    elif expected.rank == predicted.rank + 1 and expected.shape[-1] == 1:
        expected = ops.squeeze(expected, -1)
    require(_fits(predicted, expected), f"the model gives {predicted.type}, but the targets are {expected.type}")
    return ops.cast(ops.reshape(expected, predicted.shape), predicted.dtype)


def _labels(predicted: Output, expected: Output) -> Output | None:
    """Class numbers with a last axis of 1, or None if `expected` has an entry for every class."""
    require(predicted.rank > 1, f"classes lie along the last axis of [batch, ..., classes], not {predicted.type}")
    if expected.rank == predicted.rank and expected.shape[-1] == predicted.shape[-1]:
        return None
    labels = expected[..., None] if expected.rank < predicted.rank else expected
    require(_fits(predicted[..., :1], labels), f"the model gives {predicted.type}, but the labels are {expected.type}")
    classes = predicted.shape[-1]
    with originating(["the class numbers of the targets, which count from 0"]):  # The gather checks their range.
        labels = ops.take(ops.iota(classes), checked_indices(labels, classes))
    return ops.reshape(labels, (*predicted.shape[:-1], 1))


def mse(predicted: Output, expected: Output) -> Output:
    difference = predicted - _matched(predicted, expected)
    return ops.reduce_mean(difference * difference)


def mae(predicted: Output, expected: Output) -> Output:
    return ops.reduce_mean(abs(predicted - _matched(predicted, expected)))


def huber(predicted: Output, expected: Output, limit: float = 1.0) -> Output:
    """Half the squared error up to `limit`, and a straight line from there."""
    distance = abs(predicted - _matched(predicted, expected))
    near = ops.less_equal(distance, limit)
    return ops.reduce_mean(ops.where(near, distance * distance * 0.5, (distance - limit / 2) * limit))


def negative_log_likelihood(log_probabilities: Output, expected: Output) -> Output:
    """`expected` holds class numbers, or a probability for each class."""
    require(log_probabilities.shape[-1:] != (1,), "one class is always right; use binary_cross_entropy")
    labels = _labels(log_probabilities, expected)
    if labels is None:
        shares = _matched(log_probabilities, expected)
        terms = ops.where(ops.equal(shares, 0), 0, log_probabilities) * shares
    else:
        terms = ops.where(ops.equal(labels, ops.iota(log_probabilities.shape[-1])), log_probabilities, 0)
    return -ops.reduce_mean(ops.reduce_sum(terms, -1))


def cross_entropy(logits: Output, expected: Output) -> Output:
    """For a model that ends without a softmax."""
    return negative_log_likelihood(ops.log_softmax(logits), expected)


def categorical_cross_entropy(probabilities: Output, expected: Output) -> Output:
    """For a model that ends in a softmax."""
    return negative_log_likelihood(ops.log(probabilities + TINY), expected)


def binary_cross_entropy(probabilities: Output, expected: Output) -> Output:
    """For a model that ends in a sigmoid."""
    y, absent = _matched(probabilities, expected), ops.log(ops.maximum(1 - probabilities, TINY))
    return -ops.reduce_mean(y * ops.log(probabilities + TINY) + (1 - y) * absent)


def accuracy(predicted: Output, expected: Output) -> Output:
    """The share of samples whose largest output is the right class. A single output says yes above one half."""
    if predicted.rank == 1 or predicted.shape[-1] == 1:
        hits = ops.equal(ops.greater(predicted, 0.5), ops.greater(_matched(predicted, expected), 0.5))
    else:
        labels = _labels(predicted, expected)
        right = ops.arg_max(_matched(predicted, expected), -1, keep=True) if labels is None else labels
        hits = ops.equal(ops.arg_max(predicted, -1, keep=True), right)
    return ops.reduce_mean(ops.cast(hits, "float32"))


def score(kind: str) -> Loss:
    """A metric from each sample's own features: one minus their "mae", "mse" or "rmse", or their "r2" from 0 up."""
    if kind not in ("mae", "mse", "rmse", "r2"):
        raise UnsupportedError(f"there is no score {kind!r}; choose mae, mse, rmse or r2")

    def metric(predicted: Output, expected: Output) -> Output:
        expected, axes = _matched(predicted, expected), range(1, predicted.rank)
        distance = at_least_float32(abs(predicted - expected))
        error = ops.reduce_mean(distance if kind == "mae" else distance * distance, axes)
        if kind == "r2":
            centered = expected - ops.reduce_mean(expected, axes, keep=True)
            unexplained = ops.minimum(error / ops.reduce_mean(centered * centered, axes), 1)
            error = ops.where(ops.equal(error, 0), 0, unexplained)
        return 1 - ops.reduce_mean(ops.sqrt(error) if kind == "rmse" else error)

    metric.__name__ = f"{kind}_score"
    return metric
