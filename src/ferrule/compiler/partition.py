"""Finishing a specialised graph: what a device cannot run is wrapped in host calls, each with a closed graph."""

from __future__ import annotations

from collections.abc import Callable, Collection, Iterable, Sequence
from typing import Any

import numpy as np

from ferrule import ops
from ferrule.ir import Graph, Node, OpaqueType, Output, Parameter, Result, TensorType, Type
from ferrule.ir.constraints import Constraints
from ferrule.ir.graph import bind_symbols
from ferrule.ir.node import ancestors, originating
from ferrule.ir.sizes import Size, Symbol, as_symbol, fresh_symbol, from_atom, knowing, larger, substitute, symbols_in
from ferrule.ir.types import normalized
from ferrule.lower.control import Boundary, HostCall, Region
from ferrule.ops.known import is_settled
from ferrule.ops.opaque import Control

# A longer chain of ops on constants is not followed to its end.
_LONGEST_CHAIN = 128


def is_constant(value: Output) -> bool:
    """Whether it is computed from constants alone, or is a tensor of sizes."""
    if is_settled(value):
        return True
    stack = [value.node]
    for _ in range(_LONGEST_CHAIN):
        if not stack:
            return True
        node = stack.pop()
        if node.op.opaque or not node.op.pure or node.op.symbols:
            return False
        stack += [source.node for source in node.sources]
    return False


def copy_of(value: Output, change: Callable[[Size], Size] = lambda size: size) -> Output:
    """New nodes for a value that `is_constant`."""
    with originating(value.node.origins):
        sources = [copy_of(source, change) for source in value.node.sources]
        return Node(value.op.map_sizes(change), sources).output(value.index)


def finished(
    inputs: Sequence[Output],
    results: Sequence[Output],
    constraints: Constraints,
    waiting: Collection[Node],
    supports: Callable[[Node], bool],
) -> Region:
    """The region that gives `results`. Nodes that are `waiting` for a run's values become one call, compiled late."""
    stages = constraints.symbols.stages
    outputs = [Node(Result(str(number)), [value]) for number, value in enumerate(results)]
    # A check may mention a size that no result needs. It is still made, since types were unified by it.
    checked = symbols_in(check.violation for check in constraints.checks)

    def definers(symbols: Iterable[Symbol]) -> list[Node]:
        return [node for each in symbols if stages.get(each, 0) > constraints.first_stage for node in each.definers]

    def nodes() -> list[Node]:
        stack, seen = [*outputs, *definers(checked)], set[Node]()
        while stack:
            if (node := stack.pop()) not in seen:
                seen.add(node)
                node.after = definers(node.op.symbols)
                stack += [*node.after, *(source.node for source in node.sources)]
        return ancestors([*outputs, *definers(checked)])

    with knowing(constraints):
        order = nodes()
        if late := [node for node in order if node in waiting]:
            wanted = list(dict.fromkeys(value for value in results if value.node in waiting))
            _replace(late, wanted, [OpaqueType()] * len(wanted), "late", str(late[0]))
            order = nodes()
        if for_host := [node for node in order if _is_for_host(node, supports)]:
            for node in for_host:
                kind = "control" if isinstance(node.op, Control) else "numpy" if node.sources else "source"
                _replace([node], node.outputs, [tensor.type for tensor in node.tensors], kind, str(node))
            order = nodes()
        revealing = [node for node in order if isinstance(node.op, Boundary) and node.op.reveals]
        revealing.sort(key=lambda node: max(stages[symbol] for symbol in node.defined_symbols()))
        graph = Graph(inputs, {})
        graph.results = outputs + [Node(Result(f"sizes {n}"), [node.output()]) for n, node in enumerate(revealing)]
    return Region(graph, len(results), constraints)


def _is_for_host(node: Node, supports: Callable[[Node], bool]) -> bool:
    if isinstance(node.op, Parameter | Result | Boundary) or supports(node):
        return False
    # A host call has copies of the constants that it reads.
    readers = [reader.node.op for value in node.outputs for reader in value.consumers]
    return bool(node.sources) or node.op.opaque or any(isinstance(op, Result) for op in readers)


def normalize(region: Region) -> None:
    """Write all sizes as the unifications of the whole compilation say."""
    constraints = region.constraints
    with knowing(constraints):
        for node in region.graph.nodes():
            node.op = node.op.map_sizes(constraints.normalized)
            node.after = []  # The outputs of a region put its definers first.
            for tensor in node.tensors:
                tensor.type = normalized(tensor.type)


def _replace(nodes: Sequence[Node], wanted: Sequence[Output], types: Sequence[Type], kind: Any, label: str) -> None:
    """Put one host call in the place of `nodes`, of which the outside reads only `wanted`."""
    inside = set(nodes)
    with originating(nodes[0].origins):
        graph, arguments = _closed(nodes, wanted)
        reveals = tuple(nodes[0].defined_symbols()) if kind != "late" and nodes[0].op.opaque else ()
        mentions = symbols_in(size for type in types if isinstance(type, TensorType) for size in type.shape)
        call = Node(HostCall(tuple(types), reveals, mentions - set(reveals), graph, kind, label), arguments)
    for old, new in zip(wanted, call.outputs, strict=True):
        for reader in old.consumers:
            if reader.node not in inside:
                reader.node.connect(reader.index, new)


def _closed(nodes: Sequence[Node], wanted: Sequence[Output]) -> tuple[Graph, list[Output]]:
    """A graph of copies, and the values to feed it. A size that those do not show comes as an empty tensor's shape."""
    inside = set(nodes)
    outer = list(dict.fromkeys(source for node in nodes for source in node.sources if source.node not in inside))
    arguments = [value for value in outer if not is_constant(value)]
    shapes = [size for value in arguments if isinstance(value.type, TensorType) for size in value.shape]
    mentioned = set(symbols_in(shapes)).union(*(node.op.symbols for node in nodes))
    for value in outer:
        if is_settled(value):
            mentioned.update(*(node.op.symbols for node in (value.node, *(x.node for x in value.node.sources))))
    mentioned.difference_update(*(node.defined_symbols() for node in nodes if node.op.opaque))

    sizes: dict[Symbol, Size] = {}
    markers: list[tuple[Output, Type]] = []
    shown = set(map(as_symbol, shapes))
    for symbol in sorted(mentioned, key=lambda symbol: symbol.name):
        size = from_atom(symbol)
        sizes[symbol] = new = fresh_symbol(symbol.name)
        if symbol not in shown:
            # No shape is negative, so a signed size is a difference of two.
            parts = {larger(size, 0): new} | ({larger(-size, 0): fresh_symbol(symbol.name)} if symbol.signed else {})
            sizes[symbol] = new - sum(list(parts.values())[1:])
            marker = ops.full((0, *parts), 0, np.uint8)
            markers.append((marker, TensorType(marker.dtype, (0, *parts.values()))))

    def change(size: Size) -> Size:
        return substitute(size, sizes)

    with knowing():
        types = [_with_sizes(value.type, change) for value in arguments] + [type for _, type in markers]
        inputs = [Parameter(str(number), type)() for number, type in enumerate(types)]
        values = dict(zip(arguments, inputs, strict=False))
        values |= {value: copy_of(value, change) for value in outer if value not in values}
        for node in nodes:
            with originating(node.origins):
                copy = Node(node.op.map_sizes(change), [values[source] for source in node.sources])
            values.update(zip(node.outputs, copy.outputs, strict=True))
            for before, after in zip(node.outputs, copy.outputs, strict=True) if node.op.opaque else ():
                bind_symbols(before.type, after.type, sizes)
        graph = Graph(inputs, {str(number): values[value] for number, value in enumerate(wanted)})
    return graph, arguments + [marker for marker, _ in markers]


def _with_sizes(type: Type, change: Callable[[Size], Size]) -> Type:
    return TensorType(type.dtype, tuple(map(change, type.shape))) if isinstance(type, TensorType) else type
