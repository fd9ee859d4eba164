"""A forest as one table of nodes that all ask the same: is this column's key above my bound?

Keys are those of `sorting.order_key`. A feature has up to two columns: in one a missing value is above all numbers, and
in the other below. A test for equality or membership cuts the keys into intervals, and becomes a binary search.
"""

from __future__ import annotations

import itertools
from collections.abc import Callable, Hashable

import numpy as np

from ferrule.backends.cpu.routines.sorting import key_type, order_keys
from ferrule.formats.onnx.forest import COMPARISONS, MEMBER, Forest
from ferrule.ir import Array, DType
from ferrule.ir.types import FLOAT64

_LESS_EQUAL, _LESS, _GREATER_EQUAL, _GREATER, _EQUAL, _NOT_EQUAL = range(len(COMPARISONS))


def _bounds(thresholds: Array, dtype: DType) -> tuple[list[Array], Array]:
    """The largest keys that are below each threshold and that are not above it, and whether the type holds it."""
    with np.errstate(all="ignore"):
        if dtype.kind == "f":
            near = thresholds.astype(dtype)
        else:
            limits = np.iinfo(dtype)
            near = np.nan_to_num(thresholds).clip(limits.min, np.nextafter(limits.max + 1.0, 0)).astype(dtype)
    # Python's integers, since a bound may lie one below the least key.
    keys, back = order_keys(near).astype(object), near.astype(FLOAT64)
    return [keys - (back >= thresholds), keys - (back > thresholds)], back == thresholds


def decision_table(forest: Forest, dtype: DType) -> tuple[Array, Array, Array, int]:
    """The columns, the nodes, the roots and the count of leaves, of which the last is a spare.

    A column is twice its feature, plus 1 if missing values are below. A node is four words: column, bound, and the
    places for "no" and "yes". Leaves come first, and a place counts words from the first branch.
    """
    modes, missing, leaves = forest.modes, forest.missing_is_true, len(forest.first_vote)
    (below, not_above), is_exact = _bounds(forest.thresholds, dtype)
    bounds = np.where((modes == _LESS) | (modes == _GREATER_EQUAL), below, not_above)
    is_upward = (modes == _GREATER) | (modes == _GREATER_EQUAL)
    # Every number is on the false side of a NaN.
    top = int(order_keys(np.array(np.inf if dtype.kind == "f" else np.iinfo(dtype).max, dtype)))
    bounds = np.where(np.isnan(forest.thresholds), np.where(is_upward, top, -int(dtype.kind != "f")), bounds)
    children = np.where(is_upward[:, None], forest.children, forest.children[:, ::-1])
    children = np.where((bounds < 0)[:, None], children[:, 1:], children)
    rows = np.column_stack([2 * forest.features + (missing != is_upward), np.maximum(bounds, 0), children])
    if (modes >= _EQUAL).any():
        rows = _with_searches(forest, dtype, rows, is_exact, top)

    columns, numbers = np.unique(np.append(rows[:, 0].astype(np.int64), 0), return_inverse=True)
    table = np.zeros((leaves + len(rows), 4), key_type(dtype))
    table[leaves:, 0], table[leaves:, 1] = numbers[:-1], rows[:, 1].astype(table.dtype)
    nodes = table.view(f"i{table.itemsize}")

    def words(places: Array) -> Array:
        return 4 * np.where(places < 0, ~places - leaves, places)

    nodes[:leaves, 2:] = words(~np.arange(leaves))[:, None]
    nodes[leaves:, 2:] = words(rows[:, 2:].astype(np.int64))
    return columns, nodes.ravel(), words(forest.roots), leaves


def _with_searches(forest: Forest, dtype: DType, rows: Array, is_exact: Array, top: int) -> Array:
    """`rows`, with each test for equality or membership replaced by the root of a search, and the rest after them."""
    members: dict[int, list[int]] = {node: [] for node in np.flatnonzero(forest.modes >= _EQUAL).tolist()}
    for node in np.flatnonzero(is_exact & (forest.modes >= _EQUAL) & (forest.modes != MEMBER)).tolist():
        members[node].append(rows[node, 1])
    (_, listed), are_exact = _bounds(forest.members.imag, dtype)
    for node, key in zip(forest.members.real[are_exact].astype(int).tolist(), listed[are_exact], strict=True):
        members.get(node, []).append(key)
    table, children, same = rows.tolist(), forest.children.tolist(), _equal_subtrees(forest)
    modes, features, missing = forest.modes.tolist(), forest.features.tolist(), forest.missing_is_true.tolist()

    def search(column: int, cuts: list[tuple[int, int]], last: int) -> int:
        """Each cut is a bound and the place for keys up to it. Keys above all of them go to `last`."""
        if not cuts:
            return last
        middle = len(cuts) // 2
        bound, place = cuts[middle]
        table.append([column, bound, search(column, cuts[:middle], place), search(column, cuts[middle + 1 :], last)])
        return len(table) - 1

    absorbed = set()
    for node in _parents_first(forest):
        if node not in members:
            continue
        outside, inside = children[node][:: -1 if modes[node] == _NOT_EQUAL else 1]
        if_missing, keys = children[node][missing[node] or modes[node] == _NOT_EQUAL], list(members[node])
        # Exporters write a set as a chain of tests, each with its own copy of the subtree for members.
        while node not in absorbed and outside in members and features[outside] == features[node]:
            if modes[outside] == _NOT_EQUAL or same(children[outside][1]) != same(inside):
                break
            absorbed.add(link := outside)
            keys, outside = keys + members[link], children[link][0]
            if_missing = children[link][missing[link]] if if_missing == link else if_missing
        cuts = [cut for key in sorted(set(keys)) for cut in ((key - 1, outside), (key, inside)) if cut[0] >= 0]
        cuts += [(top, outside)] * (if_missing != outside and dtype.kind == "f")
        root = search(2 * features[node], cuts, if_missing if dtype.kind == "f" else outside)
        table[node] = table.pop() if cuts else [0, 0, root, root]
    return np.array(table, object)


def _parents_first(forest: Forest) -> list[int]:
    return np.concatenate([np.zeros(0, int), *forest.levels()]).tolist()


def _equal_subtrees(forest: Forest) -> Callable[[int], int]:
    """A function from a place to a number that only subtrees with the same predictions share."""
    numbers: dict[Hashable, int] = {}
    found: dict[int, int] = {}
    votes, starts = list(zip(forest.targets.tolist(), forest.weights.tolist(), strict=True)), forest.first_vote.tolist()
    for leaf, (start, end) in enumerate(itertools.pairwise(starts)):
        found[~leaf] = numbers.setdefault(tuple(votes[start:end]), len(numbers))
    columns = (forest.features, forest.modes, forest.thresholds, forest.missing_is_true)
    tests, children = list(zip(*(column.tolist() for column in columns), strict=True)), forest.children.tolist()
    for node in reversed(_parents_first(forest)):
        own = (node,) if tests[node][1] == MEMBER else tests[node]
        found[node] = numbers.setdefault((*own, *(found[child] for child in children[node]), None), len(numbers))
    return found.__getitem__
