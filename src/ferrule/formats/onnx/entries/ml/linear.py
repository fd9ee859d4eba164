"""The linear models and support vector machines of ai.onnx.ml, and the scoring that they share with trees.

The specification says little of models with one column of scores, so those follow ONNX Runtime.
"""

from __future__ import annotations

import itertools
import math
from collections.abc import Sequence

import numpy as np

from ferrule import ops
from ferrule.errors import UnsupportedError
from ferrule.formats.onnx.entries.ml.features import as_rows, ml_op, one_list
from ferrule.ir import Array, Output, TensorType
from ferrule.ir.sizes import same
from ferrule.ir.types import FLOAT32, FLOAT64, STRING
from ferrule.ops.checks import require
from ferrule.ops.host_ops import on_host

TRANSFORMS = ("NONE", "SOFTMAX", "LOGISTIC", "SOFTMAX_ZERO", "PROBIT")


def _probit(p: Output) -> Output:
    """By Winitzki's formula for the inverse of erf, as in the other runtimes."""
    x = p * 2 - 1
    logarithm = ops.log((1 - x) * (1 + x))
    half = logarithm * 0.5 + 2 / (math.pi * 0.147)
    return ops.sign(x) * ops.sqrt(ops.maximum(ops.sqrt(half * half - logarithm / 0.147) - half, 0) * 2)


def transformed(scores: Output, transform: str) -> Output:
    require(transform in TRANSFORMS, f"{transform!r} is not one of {', '.join(TRANSFORMS)}")
    if transform == "PROBIT":
        return _probit(scores)
    if transform == "NONE" or same(scores.shape[1], 1):
        return scores
    if transform == "SOFTMAX_ZERO":
        weights = ops.where(ops.less_equal(abs(scores), 1e-7), 0, ops.exp(scores - ops.reduce_max(scores, 1, True)))
        return weights / ops.reduce_sum(weights, 1, keep=True)
    return ops.sigmoid(scores) if transform == "LOGISTIC" else ops.softmax(scores, 1)


def both_classes(score: Output, transform: str, is_probability: bool) -> Output:
    """Two columns from the second class's score alone."""
    require(transform in TRANSFORMS, f"{transform!r} is not one of {', '.join(TRANSFORMS)}")
    if transform == "PROBIT":
        raise UnsupportedError("PROBIT is not defined for two classes that share one score")
    if transform == "LOGISTIC":
        return ops.sigmoid(ops.concat([-score, score], 1))
    return ops.concat([1 - score if is_probability else -score, score], 1)


def label_at(labels: Array, places: Output) -> Output:
    return ops.take(ops.constant(labels), ops.cast(places, np.int64))


def _matrix(values: Sequence[float], rows: int, name: str) -> Array:
    require(rows > 0 and len(values) % rows == 0, f"its {len(values)} {name} do not make {rows} rows")
    return np.array(values, FLOAT32).reshape(rows, -1)


def _features(x: Output) -> Output:
    return ops.cast(as_rows(x), FLOAT32)


def _linear(x: Output, coefficients: Sequence[float], intercepts: Sequence[float], count: int) -> Output:
    require(len(intercepts) in (0, count), f"it has {len(intercepts)} intercepts for {count} scores")
    scores = _features(x) @ ops.constant(_matrix(coefficients, count, "coefficients").T)
    return scores + ops.constant(intercepts, FLOAT32) if intercepts else scores


@ml_op("LinearRegressor")
def linear_regressor(
    x: Output,
    *,
    coefficients: tuple[float, ...],
    intercepts: tuple[float, ...] = (),
    post_transform: str = "NONE",
    targets: int = 1,
) -> Output:
    return transformed(_linear(x, coefficients, intercepts, targets), post_transform)


@ml_op("LinearClassifier")
def linear_classifier(
    x: Output,
    *,
    coefficients: tuple[float, ...],
    classlabels_ints: tuple[int, ...] = (),
    classlabels_strings: tuple[str, ...] = (),
    intercepts: tuple[float, ...] = (),
    multi_class: int = 0,
    post_transform: str = "NONE",
) -> Sequence[Output]:
    labels = one_list(classlabels_ints=classlabels_ints, classlabels_strings=classlabels_strings)
    count = len(intercepts) or labels.size
    scores = _linear(x, coefficients, intercepts, count)
    if count > 1:
        return label_at(labels, ops.arg_max(scores, 1)), transformed(scores, post_transform)
    is_positive = ops.greater(scores[:, 0], 0)
    if labels.size == 2:
        return label_at(labels, is_positive), both_classes(scores, post_transform, is_probability=True)
    labels = np.array(["0", "1"] if labels.dtype == STRING else [0, 1], labels.dtype)
    return label_at(labels, is_positive), transformed(scores, post_transform)


def _kernel(x: Output, vectors: Array, kind: str, parameters: Sequence[float]) -> Output:
    """[samples, vectors]."""
    require(kind in ("LINEAR", "POLY", "RBF", "SIGMOID"), f"{kind!r} is not LINEAR, POLY, RBF or SIGMOID")
    gamma, offset, degree = parameters or (0.0, 0.0, 0.0)
    x = _features(x)
    if kind == "RBF":
        # In float64, since near points leave little of these three terms.
        x, wide = ops.cast(x, FLOAT64), vectors.astype(FLOAT64)
        distance = ops.reduce_sum(x * x, 1, keep=True) + np.square(wide).sum(1) - x @ (2 * wide.T)
        return ops.exp(ops.cast(ops.maximum(distance, 0), FLOAT32) * -gamma)
    products = x @ ops.constant(vectors.T)
    if kind == "LINEAR":
        return products
    return (products * gamma + offset) ** degree if kind == "POLY" else ops.tanh(products * gamma + offset)


@ml_op("SVMRegressor")
def svm_regressor(
    x: Output,
    *,
    coefficients: tuple[float, ...],
    rho: tuple[float, ...],
    kernel_params: tuple[float, ...] = (),
    kernel_type: str = "LINEAR",
    n_supports: int = 0,
    one_class: int = 0,
    post_transform: str = "NONE",
    support_vectors: tuple[float, ...] = (),
) -> Output:
    if n_supports:
        x = _kernel(x, _matrix(support_vectors, n_supports, "support vectors"), kernel_type, kernel_params)
    scores = _linear(x, coefficients, rho[:1], 1)
    if one_class:
        return ops.where(ops.greater(scores, 0), ops.constant(1.0), -1.0)
    return transformed(scores, post_transform)


def _coupled(pairwise: Array, *, classes: int) -> Array:
    """Class probabilities from those of each pair: method 2 of Wu, Lin and Weng (2004), stopping as LIBSVM does."""
    first, second = np.triu_indices(classes, 1)
    beats = np.zeros((len(pairwise), classes, classes))
    beats[:, first, second] = np.clip(pairwise, 1e-7, 1 - 1e-7)
    beats[:, second, first] = 1 - beats[:, first, second]
    q = -beats * beats.transpose(0, 2, 1)
    q[:, range(classes), range(classes)] = np.square(beats).sum(1)
    result = np.full((len(pairwise), classes), 1 / classes)

    def slopes(q: Array, p: Array) -> Array:
        pull = (q @ p[..., None])[..., 0]
        return (p * pull).sum(1, keepdims=True) - pull

    for _ in range(100):
        moving = np.flatnonzero(np.abs(slopes(q, result)).max(1) >= 0.005 / classes)
        if not moving.size:
            break
        p, part = result[moving], q[moving]
        for column in range(classes):
            p[:, column] += slopes(part, p)[:, column] / part[:, column, column]
            p /= p.sum(1, keepdims=True)
        result[moving] = p
    return result.astype(FLOAT32)


def _pair_weights(coefficients: Sequence[float], counts: Sequence[int]) -> Array:
    """[vectors, pairs of classes], from LIBSVM's table that has a row for each other class."""
    table = _matrix(coefficients, len(counts) - 1, "coefficients")
    require(min(counts) >= 0 and table.shape[1] == sum(counts), "its coefficients do not fit vectors_per_class")
    own = [slice(end - count, end) for end, count in zip(itertools.accumulate(counts), counts, strict=True)]
    weights = np.zeros((sum(counts), math.comb(len(counts), 2)), FLOAT32)
    for pair, (i, j) in enumerate(itertools.combinations(range(len(counts)), 2)):
        weights[own[i], pair], weights[own[j], pair] = table[j - 1, own[i]], table[i, own[j]]
    return weights


@ml_op("SVMClassifier")
def svm_classifier(
    x: Output,
    *,
    coefficients: tuple[float, ...],
    rho: tuple[float, ...],
    classlabels_ints: tuple[int, ...] = (),
    classlabels_strings: tuple[str, ...] = (),
    kernel_params: tuple[float, ...] = (),
    kernel_type: str = "LINEAR",
    post_transform: str = "NONE",
    prob_a: tuple[float, ...] = (),
    prob_b: tuple[float, ...] = (),
    support_vectors: tuple[float, ...] = (),
    vectors_per_class: tuple[int, ...] = (),
) -> Sequence[Output]:
    labels = one_list(classlabels_ints=classlabels_ints, classlabels_strings=classlabels_strings)
    classes = labels.size
    if not sum(vectors_per_class):
        scores = _linear(x, coefficients, rho[:1] * classes, classes)
        places = ops.arg_max(scores, 1)
        if classes == 2 and not prob_a:
            best = ops.reduce_max(scores, 1)
            places = ops.where(
                ops.greater_equal(best, 0.5) if min(coefficients) >= 0 else ops.greater(best, 0), 1, places
            )
        return label_at(labels, places), transformed(scores, post_transform)
    pairs = math.comb(classes, 2)
    require(len(vectors_per_class) == classes and len(rho) == pairs, f"its attributes do not fit {classes} classes")
    vectors = _matrix(support_vectors, sum(vectors_per_class), "support vectors")
    kernels = _kernel(x, vectors, kernel_type, kernel_params)
    scores = kernels @ _pair_weights(coefficients, vectors_per_class) + ops.constant(rho, FLOAT32)
    first, second = (np.eye(classes, dtype=FLOAT32)[members] for members in np.triu_indices(classes, 1))
    votes = ops.cast(ops.greater(scores, 0), FLOAT32) @ (first - second) + second.sum(0)
    label = label_at(labels, ops.arg_max(votes, 1))
    if prob_a:
        require(len(prob_a) == len(prob_b) == pairs, f"prob_a and prob_b must have {pairs} entries each")
        pairwise = ops.sigmoid(-(scores * ops.constant(prob_a, FLOAT32) + ops.constant(prob_b, FLOAT32)))
        type = TensorType(FLOAT32, (scores.shape[0], classes))
        scores = on_host("SVMClassifier", _coupled, [pairwise], type, classes=classes)[0]
    elif classes == 2:
        return label, both_classes(scores, post_transform, is_probability=post_transform != "NONE")
    return label, transformed(scores, post_transform)
