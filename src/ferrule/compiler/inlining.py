"""Building a graph's nodes again on other values, with the branches and deferred ops that those values decide."""

from __future__ import annotations

from collections.abc import Sequence
from contextlib import suppress

from ferrule.ir import Graph, Node, Op, Output, Parameter, Result, TensorType, Undecided
from ferrule.ir.graph import bind_symbols
from ferrule.ir.node import originating
from ferrule.ir.sizes import Call, Size, Symbol
from ferrule.ops.known import known
from ferrule.ops.opaque import Deferred, If


def inline(graph: Graph, arguments: Sequence[Output]) -> list[Output]:
    """The graph's outputs, if these are its inputs."""
    values = dict(zip(graph.inputs.values(), arguments, strict=True))
    sizes: dict[Symbol, Size] = {}
    memo: dict[Call, Size] = {}
    for old, new in values.items():
        bind_symbols(old.type, new.type, sizes)
    for node in graph.nodes():
        if isinstance(node.op, Parameter | Result):
            continue
        op, sources = node.op.with_sizes(sizes, memo), [values[source] for source in node.sources]
        with originating(node.origins):
            results = _resolved(op, sources, node.outputs) or Node(op, sources).outputs
        for old, new in zip(node.outputs, results, strict=True):
            values[old] = new
            if op.opaque:
                bind_symbols(old.type, new.type, sizes)
    return [values[value] for value in graph.output_values]


def _resolved(op: Op, sources: Sequence[Output], promised: Sequence[Output]) -> Sequence[Output] | None:
    results = None
    with suppress(Undecided):
        if isinstance(op, Deferred):
            results = op.expand(*sources)
        elif isinstance(op, If) and (choice := known(sources[0])) is not None and choice.dtype == bool:
            results = inline(op.regions[0 if choice.item() else 1], sources[1:])
    # The nodes that follow were built on the ranks that were promised.
    pairs = zip(promised, results or (), strict=False)
    keeps_ranks = all(isinstance(new.type, TensorType) for old, new in pairs if isinstance(old.type, TensorType))
    return results if keeps_ranks else None
