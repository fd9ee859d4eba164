"""A forest as tensor ops. ONNX's own tree ops cannot hold every forest, and give only float32."""

from __future__ import annotations

import numpy as np

from ferrule import ops
from ferrule.formats.onnx.forest import MEMBER, Forest
from ferrule.ir import Array, Output
from ferrule.ir.types import FLOAT64, INT64
from ferrule.ops.recurrence import recur
from ferrule.ops.reduction import UFUNCS, neutral, reduce

_COMPARISONS = (ops.less_equal, ops.less, ops.greater_equal, ops.greater, ops.equal, ops.not_equal)


def predict(forest: Forest, x: Output) -> list[Output]:
    """As `Forest.predict`. Every sample goes down every tree by one level a trip, and stays once it is at a leaf."""
    places = ops.broadcast_to(ops.constant(forest.roots, INT64), (x.shape[0], forest.roots.size))
    if depth := _depth(forest):
        (history,) = recur(lambda at, _, rows: [_step(forest, at, rows)], [places], [ops.iota(depth)], [x])
        places = history[-1]
    combine = {"MIN": "minimum", "MAX": "maximum"}.get(forest.aggregate, "add")
    shape = (len(forest.first_vote), forest.target_count)
    weights, votes = np.full(shape, neutral(combine, FLOAT64), FLOAT64), np.zeros(shape, bool)
    kept = forest.leaves < shape[0]
    cells = forest.leaves[kept], forest.targets[kept]
    UFUNCS[combine].at(weights, cells, forest.weights[kept])
    votes[cells] = True
    voted = ops.reduce_max(_at(votes, -1 - places), 1)
    scores = ops.where(voted, reduce(combine, _at(weights, -1 - places), 1), 0)
    return [scores / forest.roots.size if forest.aggregate == "AVERAGE" else scores, voted]


def _depth(forest: Forest) -> int:
    depth, level = 0, forest.roots
    while (level := np.unique(level[level >= 0])).size:
        depth, level = depth + 1, forest.children[level]
    return depth


def _at(table: Array, places: Output) -> Output:
    return ops.take(ops.constant(table), places)


def _step(forest: Forest, places: Output, x: Output) -> Output:
    branches = ops.maximum(places, 0)
    values = ops.cast(ops.take_along_axis(x, _at(forest.features, branches), 1), FLOAT64)
    thresholds = _at(forest.thresholds.astype(FLOAT64), branches)
    truth = ops.is_nan(values) & _at(forest.missing_is_true.astype(bool), branches)
    for mode in forest.used_modes:
        if mode == MEMBER:
            holds = ops.reduce_max(ops.equal(values[..., None], _at(_sets(forest), branches)), -1)
        else:
            holds = _COMPARISONS[mode](values, thresholds)
        truth = truth | (holds & _at(forest.modes == mode, branches))
    following = _at(forest.children.astype(INT64).ravel(), branches * 2 + ops.cast(truth, INT64))
    return ops.where(ops.less(places, 0), places, following)


def _sets(forest: Forest) -> Array:
    """Each branch's members, filled up with NaN, which equals nothing."""
    members = np.sort(forest.members)
    branches = members.real.astype(INT64)
    columns = np.arange(branches.size) - np.searchsorted(branches, branches)
    table = np.full((len(forest.children), columns.max(initial=0) + 1), np.nan)
    table[branches, columns] = members.imag
    return table
