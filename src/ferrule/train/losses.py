"""Losses: functions of the predicted and the expected values that give a mean over the batch."""

from __future__ import annotations

from collections.abc import Callable

from ferrule import ops
from ferrule.ir import Output
from ferrule.nn.layers import checked_take
from ferrule.ops.checks import require
from ferrule.ops.training import CrossEntropy

Loss = Callable[..., Output]
# Added to probabilities before their logarithm is taken.
TINY = 1e-10
CLASS_NUMBERS = "the class numbers of the targets"


def _fits(predicted: Output, expected: Output) -> bool:
    return predicted.partial_shape.compatible(expected.partial_shape)


def matched(predicted: Output, expected: Output) -> Output:
    """A last axis of 1 may be missing on either side. Nothing is broadcast, since [n, 1] - [n] is always a mistake."""
    if expected.rank == predicted.rank - 1 and predicted.shape[-1] == 1:
        expected = expected[..., None]
    elif expected.rank == predicted.rank + 1 and expected.shape[-1] == 1:
        expected = ops.squeeze(expected, -1)
    require(_fits(predicted, expected), f"the model gives {predicted.type}, but the targets are {expected.type}")
    return ops.cast(ops.reshape(expected, predicted.shape), predicted.dtype)


def class_numbers(predicted: Output, expected: Output) -> Output | None:
    """Class numbers with a last axis of 1, or None if `expected` has an entry for every class."""
    require(predicted.rank > 1, f"classes lie along the last axis of [batch, ..., classes], not {predicted.type}")
    if expected.rank == predicted.rank and expected.shape[-1] == predicted.shape[-1]:
        return None
    labels = expected[..., None] if expected.rank < predicted.rank else expected
    require(_fits(predicted[..., :1], labels), f"the model gives {predicted.type}, but the labels are {expected.type}")
    labels = checked_take(ops.iota(predicted.shape[-1]), labels, CLASS_NUMBERS)
    return ops.reshape(labels, (*predicted.shape[:-1], 1))


def mse(predicted: Output, expected: Output) -> Output:
    difference = predicted - matched(predicted, expected)
    return ops.reduce_mean(difference * difference)


def mae(predicted: Output, expected: Output) -> Output:
    return ops.reduce_mean(abs(predicted - matched(predicted, expected)))


def huber(predicted: Output, expected: Output, limit: float = 1.0) -> Output:
    """Half the squared error up to `limit`, and a straight line from there."""
    distance = abs(predicted - matched(predicted, expected))
    near = ops.less_equal(distance, limit)
    return ops.reduce_mean(ops.where(near, distance * distance * 0.5, (distance - limit / 2) * limit))


def negative_log_likelihood(log_probabilities: Output, expected: Output) -> Output:
    """`expected` holds class numbers, or a probability for each class."""
    require(log_probabilities.shape[-1:] != (1,), "one class is always right; use binary_cross_entropy")
    labels = class_numbers(log_probabilities, expected)
    if labels is None:
        shares = matched(log_probabilities, expected)
        terms = ops.where(ops.equal(shares, 0), 0, log_probabilities) * shares
    else:
        terms = ops.where(ops.equal(labels, ops.iota(log_probabilities.shape[-1])), log_probabilities, 0)
    return -ops.reduce_mean(ops.reduce_sum(terms, -1))


def cross_entropy(logits: Output, expected: Output) -> Output:
    """For a model that ends without a softmax."""
    if logits.shape[-1:] != (1,) and (labels := class_numbers(logits, expected)) is not None:
        return ops.reduce_mean(CrossEntropy()(logits, labels))
    return negative_log_likelihood(ops.log_softmax(logits), expected)


def categorical_cross_entropy(probabilities: Output, expected: Output) -> Output:
    """For a model that ends in a softmax."""
    return negative_log_likelihood(ops.log(probabilities + TINY), expected)


def binary_cross_entropy(probabilities: Output, expected: Output) -> Output:
    """For a model that ends in a sigmoid."""
    y, absent = matched(probabilities, expected), ops.log(ops.maximum(1 - probabilities, TINY))
    return -ops.reduce_mean(y * ops.log(probabilities + TINY) + (1 - y) * absent)
