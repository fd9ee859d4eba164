"""Branches, loops and recurrences as ONNX ops. A region reads the unchanging values from the graph around it."""

from __future__ import annotations

from collections.abc import Iterable
from functools import partial

from ferrule.formats.cells import cell_graph
from ferrule.formats.onnx.export.scope import Scope, exports
from ferrule.ir import Graph, Output, Type
from ferrule.ops.opaque import If, Loop
from ferrule.ops.recurrence import Recurrence


def _results(graph: Graph, inputs: list[str], scope: Scope, repeats: int = 1) -> Iterable[tuple[str, Type]]:
    return [*zip(scope.write(graph, inputs), (value.type for value in graph.output_values), strict=True)] * repeats


def _own_inputs(scope: Scope, graph: Graph, count: int) -> list[tuple[str, Type]]:
    return [(scope.model.new_name("carried"), value.type) for value in list(graph.inputs.values())[:count]]


@exports(If)
def branch(scope: Scope, op: If, condition: Output, *values: Output) -> list[str]:
    names = [scope.name(value) for value in values]
    then, otherwise = (scope.region([], partial(_results, region, names)) for region in op.regions)
    return scope.emit_many("If", len(op.types), condition, then_branch=then, else_branch=otherwise)


@exports(Loop)
def loop(scope: Scope, op: Loop, *values: Output) -> list[str]:
    count = 2 + op.carried
    inputs = _own_inputs(scope, op.regions[0], count)
    names = [name for name, _ in inputs] + [scope.name(value) for value in values[count:]]
    body = scope.region(inputs, partial(_results, op.regions[0], names))
    return scope.emit_many("Loop", len(op.types), *values[:count], body=body)


@exports(Recurrence)
def recurrence(scope: Scope, op: Recurrence, *values: Output) -> list[str]:
    if values[op.states].shape[0] == 0:  # Runtimes refuse to scan nothing.
        return [scope.emit("Unsqueeze", value, scope.constant([0])) for value in values[: op.states]]
    count, cell = op.states + op.sequences, cell_graph(scope.node)
    inputs = _own_inputs(scope, cell, count)
    names = [name for name, _ in inputs] + [scope.name(value) for value in values[count:]]
    body = scope.region(inputs, partial(_results, cell, names, repeats=2))  # Each state is carried and collected.
    results = scope.emit_many("Scan", 2 * op.states, *values[:count], body=body, num_scan_inputs=op.sequences)
    firsts = [scope.emit("Unsqueeze", value, scope.constant([0])) for value in values[: op.states]]
    return [
        scope.emit("Concat", first, later, axis=0) for first, later in zip(firsts, results[op.states :], strict=True)
    ]
