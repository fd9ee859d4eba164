"""Holding a loaded model's fixed weights in bfloat16 where that is exact, as it is for most language models."""

from __future__ import annotations

from collections.abc import Collection

import numpy as np

from ferrule.ir import Array, Graph
from ferrule.ir.types import BFLOAT16, FLOAT32, is_exact_in_bfloat16
from ferrule.ops.sources import Constant

LEAST_BYTES = 256 << 10


def _is_exact(array: Array) -> bool:
    return array.dtype == FLOAT32 and array.nbytes >= LEAST_BYTES and is_exact_in_bfloat16(array)


def take_narrowed(graph: Graph, spared: Collection[str]) -> dict[str, Array]:
    """Such constants by name, if they are most of the graph. Zeros that take no memory stand in for them there."""
    constants = {node: node.op.value for node in graph.nodes() if isinstance(node.op, Constant)}
    named = {node: names[0] for node in constants if (names := node.tensors[0].names) and set(names).isdisjoint(spared)}
    exact = {node: name for node, name in named.items() if _is_exact(constants[node])}
    if 2 * sum(constants[node].nbytes for node in exact) <= sum(array.nbytes for array in constants.values()):
        return {}
    for node, array in constants.items():
        if node in exact:
            node.op = Constant(np.broadcast_to(np.float32(0), array.shape))
        elif array.base is not None and array.flags.c_contiguous:
            node.op = Constant(array.copy())  # A view would keep all of the file in memory.
    return {name: constants[node].astype(BFLOAT16) for node, name in exact.items()}
