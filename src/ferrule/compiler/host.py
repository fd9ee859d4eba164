"""What serves an artifact's host calls: NumPy, Python's control flow, or code that is compiled once it is reached."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any

from ferrule.backends.reference import interpret
from ferrule.formats.native import open_native
from ferrule.ir import Graph
from ferrule.ops.opaque import Control
from ferrule.runtime.artifact import HostGraph
from ferrule.runtime.executable import HostFunction, StopTest, Trace
from ferrule.runtime.values import on_host, row_major

if TYPE_CHECKING:
    from ferrule.compiler.function import Function


def host_function(call: HostGraph, make: Callable[[Graph, int], Function], made: list[Function]) -> HostFunction:
    """The functions that it needs come from `make`, and are added to `made`."""
    graph = open_native(call.graph).graph() if isinstance(call.graph, bytes) else call.graph
    if call.kind in ("numpy", "source"):
        return lambda arguments, should_stop, trace: interpret(graph, arguments)
    if call.kind == "late":
        made.append(late := make(graph, 0))
        late.reason = f"what {call.label} does depends on values that the run computes"
        late.prepare(may_compile=False)
        return late.run

    (op,) = [node.op for node in graph.nodes() if isinstance(node.op, Control)]
    made += (regions := [make(region, number) for number, region in enumerate(op.regions)])
    for region in regions:
        region.prepare()

    def drive(arguments: Sequence[Any], should_stop: StopTest, trace: Trace | None) -> list[Any]:
        def run_region(number: int, values: Sequence[Any]) -> list[Any]:
            return list(map(on_host, regions[number].run(list(map(row_major, values)), should_stop, trace)))

        return interpret(graph, arguments, run_region=run_region)

    return drive
