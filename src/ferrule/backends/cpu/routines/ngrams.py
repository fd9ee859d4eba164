"""Counting the n-grams of integers, by a walk down a trie from each token."""

from __future__ import annotations

from collections.abc import Sequence
from functools import partial
from typing import Any

import numpy as np

from ferrule import ops
from ferrule.backends.cpu.routines.selection import exact_keys, last_not_above, places_among
from ferrule.codegen.script import Script, parallel
from ferrule.ir import Output, TensorType
from ferrule.ir.sizes import product
from ferrule.ir.types import FLOAT32, INT64
from ferrule.lower.routines import routine
from ferrule.ops.checks import require

LANES = 16


@Script
def count_grams(tokens: Any, first_child: Any, labels: Any, columns: Any, counts: Any, *, skips: int) -> None:
    """A token's number is also its node. A node's children are neighbours, with ascending `labels`."""
    length, width = tokens.shape[1], counts.shape[1]
    for (row,) in parallel(len(tokens), cost=width // 8 + 20 * length):
        for column in range(0, width // LANES * LANES, LANES):
            counts[row, column : column + LANES] = 0
        for column in range(width // LANES * LANES, width):
            counts[row, column] = 0
        for start in range(length):
            first = tokens[row, start]
            if columns[first] >= 0:
                counts[row, columns[first]] += 1
            for step in range(1, min(skips + 2, length - start)):
                node = first
                for place in range(start + step, length, step):
                    children, token = first_child[node + 1] - first_child[node], tokens[row, place]
                    node = last_not_above(labels, first_child[node], children, token)
                    if children == 0 or labels[node] != token:
                        break
                    if columns[node] >= 0:
                        counts[row, columns[node]] += 1


def _types(width: int, tokens: TensorType, *_: TensorType) -> tuple[TensorType]:
    return (TensorType(FLOAT32, (tokens.shape[0], width)),)


def expand_counts(
    x: Output, *, columns: dict[tuple[Any, ...], int], width: int, lengths: Sequence[int], skips: int
) -> list[Output]:
    require(all(0 <= column < width for column in columns.values()), "an n-gram has no column")
    keys = exact_keys({token for gram in columns for token in gram}, x.dtype)
    numbers = {token: number for number, token in enumerate(keys, 1)}
    # Each node's column and its children by token. Node 0 is every unknown token's.
    trie: list[tuple[list[int], dict[int, Any]]] = [([-1], {}) for _ in range(len(keys) + 1)]
    for gram, column in columns.items():
        if len(gram) in lengths and gram and all(token in numbers for token in gram):
            node = trie[numbers[gram[0]]]
            for token in gram[1:]:
                node = node[1].setdefault(numbers[token], ([-1], {}))
            node[0][0] = column
    first_child, labels = [], list(range(len(trie)))
    for _, children in trie:  # It grows meanwhile, breadth first.
        first_child.append(len(trie))
        labels += sorted(children)
        trie += [children[token] for token in sorted(children)]
    tables = [*first_child, len(trie)], [*labels, 0], [column for (column,), _ in trie]
    tokens = ops.reshape(places_among(x, np.array([*keys.values()], x.dtype)), (product(x.shape[:-1]), x.shape[-1]))
    inputs = [tokens, *(ops.constant(table, INT64) for table in tables)]
    (counts,) = routine(count_grams, partial(_types, width), inputs, skips=min(skips, 1 << 40))
    return [ops.reshape(counts, (*x.shape[:-1], width))]
