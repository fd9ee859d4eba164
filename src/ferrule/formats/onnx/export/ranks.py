"""Ranks for a graph whose inputs have stored values and no declared shape, as those of old SameDiff files do."""

from __future__ import annotations

import dataclasses
from collections.abc import Sequence

from ferrule.formats.onnx.entries.control import ATTEMPTS
from ferrule.formats.variables import stored_array
from ferrule.ir import Graph, Node, Op, OpaqueType, Output, Parameter, Result, Size, Type, Undecided
from ferrule.ir.graph import bind_symbols
from ferrule.ir.node import ancestors, originating
from ferrule.ir.sizes import Symbol
from ferrule.ir.types import renew_symbols, type_of
from ferrule.ops.control_types import join_types, stacked_type, type_pattern
from ferrule.ops.known import UnknownValue, known
from ferrule.ops.opaque import Deferred, If, Loop
from ferrule.ops.sources import Constant


def with_ranks(graph: Graph) -> Graph:
    """Such inputs get the shape of their stored value, and those that decide a shape become constants."""
    arrays = {name: stored_array(value) for name, value in graph.inputs.items() if isinstance(value.type, OpaqueType)}
    stored = {name: array for name, array in arrays.items() if array is not None}
    frozen: set[str] = set()
    while stored:
        inputs = {name: value.op() for name, value in graph.inputs.items()}
        for name, array in stored.items():
            inputs[name] = Constant(array)() if name in frozen else Parameter(name, type_of(array), array)()
        builder = _Builder({value: {name} for name, value in inputs.items()})
        outputs = builder.build(graph, list(inputs.values()))
        if builder.deciding & stored.keys() <= frozen:
            kept = [value for name, value in inputs.items() if name not in frozen]
            return Graph(kept, zip(graph.output_names, outputs, strict=True), graph.name, graph.metadata)
        frozen |= builder.deciding & stored.keys()
    return graph


class _Builder:
    def __init__(self, origins: dict[Output, set[str]]) -> None:
        # For each parameter, in a region too, the inputs of the model that its value comes from.
        self.origins = origins
        self.deciding: set[str] = set()

    def build(self, graph: Graph, arguments: Sequence[Output]) -> list[Output]:
        values: dict[Output, Output] = {}
        sizes: dict[Symbol, Size] = {}
        given = dict(zip(graph.inputs.values(), arguments, strict=True))
        for node in graph.nodes():
            if isinstance(node.op, Result):
                continue
            with originating(node.origins):
                is_input = isinstance(node.op, Parameter)
                sources = [values[source] for source in node.sources]
                results = [given[node.output()]] if is_input else self._rebuilt(node.op.with_sizes(sizes), sources)
            for old, new in zip(node.outputs, results, strict=True):
                values[old] = new
                new.tensor.names += old.tensor.names
                new.rt_info.update(old.rt_info)
                if is_input or node.op.opaque:
                    bind_symbols(old.type, new.type, sizes)
        return [values[value] for value in graph.output_values]

    def _rebuilt(self, op: Op, sources: list[Output]) -> Sequence[Output]:
        if isinstance(op, Deferred):
            try:
                results = op.expand(*sources)
                # What it built may wait for values in its turn.
                for node in ancestors([value.node for value in results], {value.node for value in sources}):
                    for index in node.op.deciding if isinstance(node.op, Deferred) else ():
                        self.deciding |= self._inputs_behind(node.sources[index])
                return results
            except UnknownValue as question:
                self.deciding |= self._inputs_behind(question.value)
            except Undecided:
                pass
        elif isinstance(op, If):
            regions = tuple(self._region(region, [], sources[1:]) for region in op.regions)
            pairs = zip(*(region.output_values for region in regions), strict=True)
            op = If(tuple(join_types(a.type, b.type) for a, b in pairs), regions)
        elif isinstance(op, Loop):
            op = self._loop(op, sources)
        return Node(op, sources).outputs

    def _loop(self, op: Loop, sources: list[Output]) -> Loop:
        count = 2 + op.carried
        counters = [value.type for value in op.regions[0].inputs.values()][:2]
        types = [renew_symbols(value.type) for value in sources[2:count]]
        for _ in range(ATTEMPTS):
            region = self._region(op.regions[0], [*counters, *types], sources[count:])
            results = [value.type for value in region.output_values[1:]]
            wider = list(map(join_types, types, results))
            if list(map(type_pattern, wider)) == list(map(type_pattern, types)):
                return dataclasses.replace(
                    op, types=(*types, *map(stacked_type, results[op.carried :])), regions=(region,)
                )
            types = wider
        return op

    def _region(self, region: Graph, own: Sequence[Type], outer: Sequence[Output]) -> Graph:
        types = [*own, *(renew_symbols(value.type) for value in outer)]
        inputs = [Parameter(name, type)() for name, type in zip(region.inputs, types, strict=True)]
        arguments = inputs[: len(own)]
        for parameter, value in zip(inputs[len(own) :], outer, strict=True):
            self.origins[parameter] = self._inputs_behind(value)
            elements = known(value)
            arguments.append(parameter if elements is None or elements.dtype == object else Constant(elements)())
        return Graph(inputs, zip(region.output_names, self.build(region, arguments), strict=True), region.name)

    def _inputs_behind(self, value: Output) -> set[str]:
        sources = (node.output() for node in ancestors([value.node]) if isinstance(node.op, Parameter))
        return {name for source in sources for name in self.origins.get(source, ())}
