"""The tree ensembles of ai.onnx.ml."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np

from ferrule import ops
from ferrule.errors import UnsupportedError
from ferrule.formats.onnx.entries.ml.features import as_rows, ml_op, one_list
from ferrule.formats.onnx.entries.ml.linear import TRANSFORMS, both_classes, label_at, transformed
from ferrule.formats.onnx.forest import AGGREGATES, MEMBER, Forest
from ferrule.ir import Array, Output, TensorType
from ferrule.ir.types import BOOL, FLOAT32, FLOAT64, INT64
from ferrule.ops.checks import require
from ferrule.ops.elementwise import at_least_float32, relaxed_cast
from ferrule.ops.host_ops import on_host

_MODES = ("BRANCH_LEQ", "BRANCH_LT", "BRANCH_GTE", "BRANCH_GT", "BRANCH_EQ", "BRANCH_NEQ", "LEAF")


def _predict(label: str, forest: Forest, x: Output) -> list[Output]:
    rows = at_least_float32(as_rows(x))
    shape = (rows.shape[0], forest.target_count)
    return on_host(label, forest.predict, [rows], TensorType(FLOAT64, shape), TensorType(BOOL, shape))


def _take_numbers(lists: dict[str, Any], name: str) -> Array:
    """An attribute that is given either as floats or, to hold doubles, as a tensor."""
    floats = lists.pop(name, ())
    return np.array(lists.pop(f"{name}_as_tensor", floats), FLOAT64).ravel()


def _forest_by_ids(lists: dict[str, Any], prefix: str, target_count: int, aggregate: str) -> Forest:
    """From the older layout, in which leaves are nodes too and a node is named by its tree's id and its own."""
    thresholds, weights = _take_numbers(lists, "nodes_values"), _take_numbers(lists, f"{prefix}_weights")
    _take_numbers(lists, "nodes_hitrates")
    trees, ids, features, false, true = (
        np.array(lists.pop(f"nodes_{name}ids", ()), INT64)
        for name in ("tree", "node", "feature", "falsenode", "truenode")
    )
    vote_trees, vote_ids, targets = (np.array(lists.pop(f"{prefix}_{n}ids", ()), INT64) for n in ("tree", "node", ""))
    missing = np.array(lists.pop("nodes_missing_value_tracks_true", ()) or [0] * ids.size, BOOL)
    names = lists.pop("nodes_modes", ())
    if lists:
        raise UnsupportedError(f"it takes no attribute {min(lists)!r}")
    require(set(names) <= set(_MODES), f"a node's mode is not one of {', '.join(_MODES)}")
    modes = np.array([_MODES.index(name) for name in names], np.uint8)
    columns = (trees, features, false, true, missing, modes, thresholds)
    require(
        ids.size > 0 and all(c.size == ids.size for c in columns), "its lists of nodes are empty or differ in length"
    )
    is_leaf = modes == _MODES.index("LEAF")
    places = np.where(is_leaf, -np.cumsum(is_leaf), np.cumsum(~is_leaf) - 1)
    keys = trees + 1j * ids  # Complex numbers sort as pairs do.
    order = np.argsort(keys)
    require(bool(np.diff(keys[order]).all()), "two of its nodes have the same id")

    def find(wanted: Array) -> Array:
        found = order[np.searchsorted(keys[order], wanted) % ids.size]
        require(np.array_equal(keys[found], wanted), "it refers to a node that it does not have")
        return places[found]

    roots = places[np.sort(np.unique(trees, return_index=True)[1])]
    branches = np.flatnonzero(~is_leaf)
    children = np.stack([find(trees[branches] + 1j * child[branches]) for child in (false, true)], 1)
    described = (column[branches] for column in (features, modes, thresholds, missing))
    features, modes, thresholds, missing = described
    leaves = ~find(vote_trees + 1j * vote_ids)
    return Forest(
        roots, features, modes, thresholds, missing, children, leaves, targets, weights, target_count, aggregate
    )


@ml_op("TreeEnsembleRegressor")
def tree_ensemble_regressor(
    x: Output, *, n_targets: int = 1, aggregate_function: str = "SUM", post_transform: str = "NONE", **lists: Any
) -> Output:
    base = _take_numbers(lists, "base_values")
    require(base.size in (0, n_targets), f"it has {base.size} base values for {n_targets} targets")
    scores = _predict("TreeEnsembleRegressor", _forest_by_ids(lists, "target", n_targets, aggregate_function), x)[0]
    return transformed(ops.cast(scores + base if base.size else scores, FLOAT32), post_transform)


@ml_op("TreeEnsembleClassifier")
def tree_ensemble_classifier(
    x: Output,
    *,
    classlabels_int64s: tuple[int, ...] = (),
    classlabels_strings: tuple[str, ...] = (),
    post_transform: str = "NONE",
    **lists: Any,
) -> Sequence[Output]:
    labels = one_list(classlabels_int64s=classlabels_int64s, classlabels_strings=classlabels_strings)
    base = _take_numbers(lists, "base_values")
    require(base.size <= labels.size, f"it has {base.size} base values for {labels.size} classes")
    forest = _forest_by_ids(lists, "class", labels.size, "SUM")
    scores, voted = _predict("TreeEnsembleClassifier", forest, x)
    columns = np.unique(forest.targets).tolist()
    if labels.size != 2 or len(columns) != 1:
        scores = ops.cast(scores + np.pad(base, (0, labels.size - base.size)), FLOAT32)
        candidates = ops.where(voted | (np.arange(labels.size) < base.size), scores, -np.inf)
        return label_at(labels, ops.arg_max(candidates, 1)), transformed(scores, post_transform)
    # Two classes that share one score, which is a probability if no weight is negative.
    column, is_probability = columns[0], bool(forest.weights.min() >= 0)
    scores = ops.cast(scores + np.eye(2)[column] * (base[column] if column < base.size else 0), FLOAT32)
    label = label_at(labels, ops.greater(scores[:, column], 0.5 if is_probability else 0))
    if column == 0 and base.size < 2:
        return label, both_classes(scores[:, :1], post_transform, is_probability)
    return label, transformed(scores, post_transform)


@ml_op("TreeEnsemble", since=5)
def tree_ensemble(
    x: Output,
    *,
    leaf_targetids: tuple[int, ...],
    leaf_weights: Array,
    n_targets: int,
    nodes_falseleafs: tuple[int, ...],
    nodes_falsenodeids: tuple[int, ...],
    nodes_featureids: tuple[int, ...],
    nodes_modes: Array,
    nodes_splits: Array,
    nodes_trueleafs: tuple[int, ...],
    nodes_truenodeids: tuple[int, ...],
    tree_roots: tuple[int, ...],
    aggregate_function: int = 1,
    membership_values: Array | None = None,
    nodes_hitrates: Array | None = None,
    nodes_missing_value_tracks_true: tuple[int, ...] = (),
    post_transform: int = 0,
) -> Output:
    require(0 <= aggregate_function < len(AGGREGATES), f"there is no aggregate function {aggregate_function}")
    require(0 <= post_transform < len(TRANSFORMS), f"there is no transform {post_transform}")
    ids = np.array([nodes_falsenodeids, nodes_truenodeids], INT64).T
    is_leaf = np.array([nodes_falseleafs, nodes_trueleafs], BOOL).T
    is_known = min(tree_roots) >= 0 and ids.min() >= 0 and ids[is_leaf].max(initial=0) < leaf_weights.size
    require(is_known, "it refers to a node that it does not have")
    values = np.zeros(0) if membership_values is None else membership_values.astype(FLOAT64)
    ends = np.isnan(values)  # NaN closes each set.
    owners = np.flatnonzero(nodes_modes == MEMBER)[np.cumsum(ends)[~ends]]
    forest = Forest(
        np.array(tree_roots, INT64),
        np.array(nodes_featureids, INT64),
        nodes_modes.astype(np.uint8),
        nodes_splits.astype(FLOAT64),
        np.array(nodes_missing_value_tracks_true or [0] * len(ids), BOOL),
        np.ascontiguousarray(np.where(is_leaf, ~ids, ids)),
        np.arange(leaf_weights.size),
        np.array(leaf_targetids, INT64),
        leaf_weights.astype(FLOAT64),
        n_targets,
        AGGREGATES[aggregate_function],
        owners + 1j * values[~ends],
    )
    return relaxed_cast(transformed(_predict("TreeEnsemble", forest, x)[0], TRANSFORMS[post_transform]), x.dtype)
