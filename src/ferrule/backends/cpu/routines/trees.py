"""Tree ensembles.

    for each block of rows (parallel):
        turn the features that the trees read into keys
        for each group of trees, and each row: walk the trees side by side, and add up their leaves

`decision_table.py` reduces every kind of branch to one comparison of keys. So a step is four loads and no jump, and the
walks of a group hide one another's latency. A leaf leads to itself.
"""

from __future__ import annotations

from functools import partial
from typing import Any

import numpy as np

from ferrule import ops
from ferrule.backends.cpu.routines.decision_table import decision_table
from ferrule.backends.cpu.routines.sorting import key_type, order_key
from ferrule.codegen.script import Script, parallel
from ferrule.formats.onnx.forest import Forest
from ferrule.ir import Output, TensorType
from ferrule.ir.conditions import at_least
from ferrule.ir.sizes import ceil_divide
from ferrule.ir.types import BOOL, FLOAT64
from ferrule.lower.routines import routine
from ferrule.ops.checks import require

GROUP = 8
LANES = tuple(range(GROUP))
# A block's keys should stay in the nearest cache beside a group's nodes.
MOST_ROWS, KEYS_IN_A_BLOCK = 64, 4096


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
) -> None:
    """Places count words of `nodes` from its first branch, so those of leaves are negative."""
    zero, width = 4 * leaves, len(columns)
    keys, at = np.empty((block_rows, width + GROUP * GROUP), key_type(x.dtype)), np.empty(GROUP, np.int64)
    for (block,) in parallel(ceil_divide(len(x), block_rows), cost=block_rows * (4 * width + 16 * len(roots))):
        top = block * block_rows
        height = min(block_rows, len(x) - top)
        for row in range(height):
            for column in range(width):
                value = x[top + row, columns[column] >> 1]
                keys[row, column] = 0 if value != value and columns[column] & 1 else order_key(value)
            for target in range(scores.shape[1]):
                scores[top + row, target], voted[top + row, target] = 0, votes == "sum"
        for group in range(0, len(roots), GROUP):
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
                else:
                    for lane in LANES:
                        leaf = (at[lane] + zero) >> 2
                        for vote in range(first_vote[leaf], first_vote[leaf + 1]):
                            _vote(scores, voted, top + row, targets[vote], weights[vote], aggregate)


def _types(count: int, x: TensorType, *_: TensorType) -> tuple[TensorType, ...]:
    return TensorType(FLOAT64, (x.shape[0], count)), TensorType(BOOL, (x.shape[0], count))


def expand_forest(forest: Forest, x: Output) -> list[Output]:
    wanted = forest.feature_count
    require(at_least(x.shape[1], wanted), f"it reads {wanted} features, but gets ", x.shape[1])
    columns, nodes, roots, leaves = decision_table(forest, x.dtype)
    # The last leaf has no vote. It is the root of the trees that fill up the last group.
    roots = np.pad(roots, (0, -roots.size % GROUP), constant_values=-4)
    first_vote = np.append(forest.first_vote[:leaves], forest.first_vote[leaves - 1])
    is_sum = forest.target_count == 1 and forest.aggregate in ("SUM", "AVERAGE") and all(np.diff(first_vote)[:-1] == 1)
    weights = np.append(forest.weights[first_vote[0] : first_vote[-1]], 0.0)
    targets = np.append(forest.targets[first_vote[0] : first_vote[-1]], 0).astype(np.int32)
    tables = (columns, nodes, roots, (first_vote - first_vote[0]).astype(np.int32), targets, weights)
    scores, voted = routine(
        walk_trees,
        partial(_types, forest.target_count),
        [x if wanted else ops.full((x.shape[0], 1), 0, x.dtype), *(ops.Constant(table)() for table in tables)],
        leaves=leaves,
        aggregate=forest.aggregate,
        votes="sum" if is_sum else "listed",
        block_rows=min(max(KEYS_IN_A_BLOCK // columns.size, 8), MOST_ROWS),
    )
    return [scores / forest.roots.size if forest.aggregate == "AVERAGE" else scores, voted]
