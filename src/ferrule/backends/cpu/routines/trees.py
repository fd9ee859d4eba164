"""Tree ensembles.

    for each block of rows and part of the forest (parallel):
        turn the features that the trees read into keys
        for each group of the part's trees, and each row: walk the trees side by side, and add up their leaves

`decision_table.py` reduces every kind of branch to one comparison of keys. So a step is four loads and no jump, and the
walks of a group hide one another's latency. A leaf leads to itself.
"""

from __future__ import annotations

from functools import partial, reduce
from operator import add, or_
from typing import Any

import numpy as np

from ferrule import ops
from ferrule.backends.cpu.routines.decision_table import decision_table
from ferrule.backends.cpu.routines.sorting import key_type, order_key
from ferrule.codegen.script import Script, parallel
from ferrule.formats.onnx.forest import Forest
from ferrule.ir import Array, Output, TensorType
from ferrule.ir.conditions import at_least
from ferrule.ir.sizes import ceil_divide
from ferrule.ir.types import BOOL, FLOAT64
from ferrule.lower.routines import routine
from ferrule.ops.checks import require

GROUP = 8
LANES = tuple(range(GROUP))
# A block's keys should stay in the nearest cache beside a group's nodes.
MOST_ROWS, KEYS_IN_A_BLOCK = 64, 4096
# A large forest is cut into parts with sums of their own, so that threads can share even one row.
MOST_PARTS, LEAST_TREES_IN_A_PART = 4, 200


@Script
def _vote(scores: Any, voted: Any, row: Any, target: Any, weight: Any, aggregate: str) -> None:
    old = scores[row, target]
    if aggregate == "MIN":
        scores[row, target] = weight if not voted[row, target] or weight < old or weight != weight else old
    elif aggregate == "MAX":
        scores[row, target] = weight if not voted[row, target] or weight > old or weight != weight else old
    else:
        scores[row, target] = old + weight
    voted[row, target] = True


@Script
def walk_trees(
    x: Any,
    columns: Any,
    nodes: Any,
    roots: Any,
    first_vote: Any,
    targets: Any,
    weights: Any,
    scores: Any,
    voted: Any,
    *,
    leaves: int,
    aggregate: str,
    votes: str,
    block_rows: int,
    parts: int,
) -> None:
    """Places count words of `nodes` from its first branch, so those of leaves are negative."""
    zero, width = 4 * leaves, len(columns)
    keys, at = np.empty((block_rows, width + GROUP * GROUP), key_type(x.dtype)), np.empty(GROUP, np.int64)
    trees = len(roots) // parts
    cost = min(block_rows, len(x)) * (4 * width + 40 * trees)
    for part, block in parallel(parts, ceil_divide(len(x), block_rows), cost=cost):
        first = block * block_rows
        top, height = part * len(x) + first, min(block_rows, len(x) - first)
        for row in range(height):
            for column in range(width):
                value = x[first + row, columns[column] >> 1]
                keys[row, column] = 0 if value != value and columns[column] & 1 else order_key(value)
            for target in range(scores.shape[1]):
                scores[top + row, target], voted[top + row, target] = 0, votes != "listed"
        for group in range(part * trees, (part + 1) * trees, GROUP):
            for row in range(height):
                for lane in LANES:
                    at[lane] = roots[group + lane]
                while True:
                    ended = -1
                    for lane in LANES:
                        node = at[lane] + zero
                        is_above = keys[row, nodes[node]] > keys.dtype.type(nodes[node + 1])
                        at[lane] = nodes[node + 2 + is_above]
                        ended &= at[lane]
                    if ended < 0:
                        break
                if votes == "sum":
                    total = scores[top + row, 0]
                    for lane in LANES:
                        total += weights[(at[lane] + zero) >> 2]
                    scores[top + row, 0] = total
                elif votes == "one":
                    for lane in LANES:
                        leaf = (at[lane] + zero) >> 2
                        scores[top + row, targets[leaf]] += weights[leaf]
                else:
                    for lane in LANES:
                        leaf = (at[lane] + zero) >> 2
                        for vote in range(first_vote[leaf], first_vote[leaf + 1]):
                            _vote(scores, voted, top + row, targets[vote], weights[vote], aggregate)


def _types(parts: int, count: int, x: TensorType, *_: TensorType) -> tuple[TensorType, ...]:
    return TensorType(FLOAT64, (parts * x.shape[0], count)), TensorType(BOOL, (parts * x.shape[0], count))


def _all_targets_get_votes(forest: Forest, targets: Array) -> bool:
    """Whether each target has a tree whose leaves all vote for it, as in boosting. `targets` is by leaf."""
    low, high = np.zeros((2, len(forest.children) + targets.size), np.int64)
    low[len(forest.children) :] = high[len(forest.children) :] = targets[::-1]
    for level in reversed(forest.levels()):
        low[level], high[level] = low[forest.children[level]].min(1), high[forest.children[level]].max(1)
    return np.unique(low[forest.roots][low[forest.roots] == high[forest.roots]]).size == forest.target_count


def expand_forest(forest: Forest, x: Output) -> list[Output]:
    wanted = forest.feature_count
    require(at_least(x.shape[1], wanted), f"it reads {wanted} features, but gets ", x.shape[1])
    columns, nodes, roots, leaves = decision_table(forest, x.dtype)
    is_added, count = forest.aggregate in ("SUM", "AVERAGE"), forest.target_count
    parts = min(max(roots.size // max(LEAST_TREES_IN_A_PART, columns.size, count), 1), MOST_PARTS) if is_added else 1
    parts = 1 << parts.bit_length() - 1
    # The last leaf has no vote. It is the root of the trees that fill up the last group.
    roots = np.pad(roots, (0, -roots.size % (parts * GROUP)), constant_values=-4)
    first_vote = np.append(forest.first_vote[:leaves], forest.first_vote[leaves - 1])
    weights = np.append(forest.weights[first_vote[0] : first_vote[-1]], 0.0)
    targets = np.append(forest.targets[first_vote[0] : first_vote[-1]], 0).astype(np.int32)
    has_one_vote = is_added and all(np.diff(first_vote)[:-1] == 1) and _all_targets_get_votes(forest, targets)
    tables = (columns, nodes, roots, (first_vote - first_vote[0]).astype(np.int32), targets, weights)
    scores, voted = routine(
        walk_trees,
        partial(_types, parts, count),
        [x if wanted else ops.full((x.shape[0], 1), 0, x.dtype), *(ops.Constant(table)() for table in tables)],
        leaves=leaves,
        aggregate=forest.aggregate,
        votes="listed" if not has_one_vote else "sum" if count == 1 else "one",
        parts=parts,
        block_rows=min(max(KEYS_IN_A_BLOCK // columns.size, 8), MOST_ROWS),
    )
    if parts > 1:
        scores, voted = (ops.reshape(each, (parts, x.shape[0], count)) for each in (scores, voted))
        scores, voted = reduce(add, (scores[n] for n in range(parts))), reduce(or_, (voted[n] for n in range(parts)))
    return [scores / forest.roots.size if forest.aggregate == "AVERAGE" else scores, voted]
