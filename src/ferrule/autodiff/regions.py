"""Building the nodes of one graph again inside another."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import replace

from ferrule.errors import UnsupportedError
from ferrule.ir import Graph, Node, Op, Output, Parameter, Result, Size
from ferrule.ir.graph import bind_symbols
from ferrule.ir.node import originating
from ferrule.ir.sizes import Symbol
from ferrule.ir.types import renew_symbols
from ferrule.ops.opaque import Control
from ferrule.ops.sources import Constant

# From results, their gradients and some values that they depend on, to the gradients of those values.
PullBack = Callable[[Sequence[Output], Sequence[Output], Sequence[Output]], list[Output]]


def parameters_like(values: Iterable[Output], label: str) -> list[Output]:
    return [Parameter(f"{label} {n}", renew_symbols(value.type))() for n, value in enumerate(values)]


def region_of(inputs: Iterable[Output], results: Iterable[Output]) -> Graph:
    return Graph(inputs, {str(number): value for number, value in enumerate(results)})


def inline(region: Graph, arguments: Sequence[Output], stored: Mapping[Op, Output] | None = None) -> list[Output]:
    """The region's results for `arguments`. `stored` gives values to use in place of some of its constants."""
    stored = stored or {}
    values = dict(zip(region.inputs.values(), arguments, strict=True))
    sizes: dict[Symbol, Size] = {}
    for old, new in values.items():
        bind_symbols(old.type, new.type, sizes)
    for node in region.nodes():
        if isinstance(node.op, Constant) and node.op in stored:
            values[node.output()] = stored[node.op]
        elif not isinstance(node.op, Parameter | Result):
            with originating(node.origins):
                copy = Node(node.op.with_sizes(sizes), [values[source] for source in node.sources])
                if stored_in_regions(node.op, stored):
                    copy = with_stored_as_inputs(copy, stored)
            for old, new in zip(node.outputs, copy.outputs, strict=True):
                values[old], new.tensor.names = new, list(old.tensor.names)
                if node.op.opaque:
                    bind_symbols(old.type, new.type, sizes)
    return [values[value] for value in region.output_values]


def _inner_nodes(op: Op) -> Iterator[Node]:
    for region in op.regions if isinstance(op, Control) else ():
        for node in region.nodes():
            yield node
            yield from _inner_nodes(node.op)


def inner_constants(nodes: Iterable[Node]) -> list[Output]:
    return [inner.output() for node in nodes for inner in _inner_nodes(node.op) if isinstance(inner.op, Constant)]


def named_in_regions(graph: Graph) -> dict[str, Output]:
    """A value outside for each constant that has a name inside a region."""
    return {name: value.op().named(name) for value in inner_constants(graph.nodes()) for name in value.tensor.names}


def stand_for(xs: Iterable[Output], nodes: Iterable[Node]) -> dict[Op, Output]:
    """The constants in the regions of `nodes` that are one of `xs`: those with the same op, or the same name."""
    constants = [x for x in xs if isinstance(x.op, Constant)]
    same = {key: x for x in constants for key in (x.op, *x.tensor.names)}
    inner = inner_constants(nodes) if constants else []
    return {value.op: same[key] for value in inner for key in (value.op, *value.tensor.names) if key in same}


def stored_in_regions(op: Op, stored: Mapping[Op, Output]) -> list[Output]:
    """The values in `stored` whose constants the op's regions use."""
    used = [node.op for node in _inner_nodes(op) if isinstance(node.op, Constant)] if stored else []
    return list(dict.fromkeys(stored[constant] for constant in used if constant in stored))


def with_stored_as_inputs(node: Node, stored: Mapping[Op, Output]) -> Node:
    """A control node like `node`, with `stored_in_regions` as further inputs."""
    assert isinstance(node.op, Control)
    regions, values = [], stored_in_regions(node.op, stored)
    for region in node.op.regions:
        old, new = parameters_like(region.inputs.values(), "input"), parameters_like(values, "stored")
        inside = {op: new[values.index(value)] for op, value in stored.items() if value in values}
        regions.append(region_of([*old, *new], inline(region, old, inside)))
    return Node(replace(node.op, regions=tuple(regions)), [*node.sources, *values])


def require_repeatable(nodes: Iterable[Node]) -> None:
    """A gradient that computes these nodes a second time must get the same values."""
    for outer in nodes:
        for node in (outer, *_inner_nodes(outer.op)):
            if not node.op.pure and not isinstance(node.op, Parameter | Result | Control):
                raise UnsupportedError(
                    f"{node} draws random numbers inside a branch, a loop or an op of unknown rank, where a gradient "
                    "cannot draw the same ones again; draw them outside and pass them in"
                )
