"""Metrics: measures of a model that are reported, and need no gradient."""

from __future__ import annotations

from collections.abc import Callable

from ferrule import ops
from ferrule.errors import UnsupportedError
from ferrule.ir import Output
from ferrule.ops.checks import require
from ferrule.ops.elementwise import at_least_float32
from ferrule.train.losses import Loss, class_numbers, matched

# How far from 1 the rounded probabilities of classes may add up.
SUM_TOLERANCE = 0.02
# A variance below this share of the mean square is float64's rounding, so the targets are constant.
LEAST_VARIANCE = 1e-14


class Metric:
    """One that is no mean over samples, but a function of such means. Those are averaged over all batches first."""

    def __init__(self, name: str, means: Loss, finish: Callable[[Output], Output]) -> None:
        self.__name__, self.means, self.finish = name, means, finish

    def __call__(self, predicted: Output, expected: Output) -> Output:
        """For this batch alone."""
        return ops.cast(self.finish(self.means(predicted, expected)), "float32")


def _share(hits: Output) -> Output:
    return ops.reduce_mean(ops.cast(hits, "float32"))


def _all_along_rows(truths: Output) -> Output:
    return ops.greater(ops.reduce_min(ops.cast(truths, "float32"), -1), 0)


def _same_answers(predicted: Output, expected: Output) -> Output:
    return ops.equal(ops.greater(predicted, 0.5), ops.greater(expected, 0.5))


def _hits(predicted: Output, expected: Output) -> Output:
    """The accuracy. If targets have an entry for each output: as classes, as labels, and the share that are labels."""
    if predicted.rank == 1 or predicted.shape[-1] == 1:
        return _share(_same_answers(predicted, matched(predicted, expected)))
    largest = ops.arg_max(predicted, -1, keep=True)
    if (classes := class_numbers(predicted, expected)) is not None:
        return _share(ops.equal(largest, classes))
    expected = matched(predicted, expected)
    are_probabilities = _all_along_rows(ops.less_equal(abs(expected - 0.5), 0.5))
    are_labels = are_probabilities & ops.greater(abs(ops.reduce_sum(expected, -1) - 1), SUM_TOLERANCE)
    as_classes = ops.equal(largest, ops.arg_max(expected, -1, keep=True))
    as_labels = _all_along_rows(_same_answers(predicted, expected))
    return ops.stack([_share(as_classes), _share(as_labels), _share(are_labels)])


def _accuracy(hits: Output) -> Output:
    return ops.where(ops.greater(hits[2], 0), hits[1], hits[0]) if hits.rank else hits


def _moments(predicted: Output, expected: Output) -> Output:
    """For each output the mean squared error, target and squared target. In float64, since the last two cancel."""
    expected = matched(predicted, expected)
    outputs = predicted.shape[-1] if predicted.rank > 1 else 1
    require(isinstance(outputs, int), f"R² needs a fixed number of outputs along the last axis, not {predicted.type}")
    x, y = (ops.reshape(ops.cast(value, "float64"), [-1, outputs]) for value in (predicted, expected))
    return ops.stack([ops.reduce_mean(value, 0) for value in ((x - y) * (x - y), y, y * y)])


def _r2(moments: Output) -> Output:
    error, variance = moments[0], moments[2] - moments[1] * moments[1]
    is_constant = ops.less_equal(variance, moments[2] * LEAST_VARIANCE)
    unexplained = ops.where(is_constant, ops.sign(error), error / ops.where(is_constant, 1, variance))
    return 1 - ops.reduce_mean(unexplained)


# How often the largest output is the right class; or for yes-or-no labels, how often all are on the right side of 0.5.
accuracy = Metric("accuracy", _hits, _accuracy)
# Each output's R² over all samples, averaged. Constant targets give 1 if they are met exactly, and else 0.
r2_score = Metric("r2_score", _moments, _r2)


def score(kind: str) -> Loss:
    """A metric from each sample's own features: one minus their "mae", "mse" or "rmse", or their "r2" from 0 up.

    One feature has no variance of its own, so its "r2" is `r2_score`.
    """
    if kind not in ("mae", "mse", "rmse", "r2"):
        raise UnsupportedError(f"there is no score {kind!r}; choose mae, mse, rmse or r2")

    def means(predicted: Output, expected: Output) -> Output:
        if kind == "r2" and all(size == 1 for size in predicted.shape[1:]):
            return _moments(predicted, expected)
        expected, axes = matched(predicted, expected), range(1, predicted.rank)
        distance = at_least_float32(abs(predicted - expected))
        error = ops.reduce_mean(distance if kind == "mae" else distance * distance, axes)
        if kind == "r2":
            centered = expected - ops.reduce_mean(expected, axes, keep=True)
            unexplained = ops.minimum(error / ops.reduce_mean(centered * centered, axes), 1)
            error = ops.where(ops.equal(error, 0), 0, unexplained)
        return 1 - ops.reduce_mean(ops.sqrt(error) if kind == "rmse" else error)

    return Metric(f"{kind}_score", means, lambda found: _r2(found) if found.rank else found)
