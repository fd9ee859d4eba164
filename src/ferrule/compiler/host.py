"""What serves an artifact's host calls: NumPy, Python's control flow, or code that is compiled once it is reached."""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from typing import TYPE_CHECKING, Any

from ferrule.backends.reference import interpret
from ferrule.errors import FerruleError
from ferrule.formats.native import open_native
from ferrule.ir import Graph, TensorType
from ferrule.ir.types import SHORT_FLOATS
from ferrule.ops.indexing import Gather
from ferrule.ops.opaque import Control, Host
from ferrule.ops.random import keys_of
from ferrule.ops.sources import Constant
from ferrule.runtime.artifact import HostGraph
from ferrule.runtime.executable import HostFunction, StopTest, Trace
from ferrule.runtime.values import on_host, row_major

if TYPE_CHECKING:
    from ferrule.compiler.function import Function


def _merged(stored: list[Any], given: Iterator[Any]) -> list[Any]:
    return [next(given) if array is None else array for array in stored]


def _direct(graph: Graph) -> HostFunction | None:
    """A call of the graph's one op that spares the interpreter, which takes longer than a small model does."""
    (node,), inputs = {value.node for value in graph.output_values}, list(graph.inputs.values())
    if not isinstance(op := node.op, Host | Gather) or node.outputs != graph.output_values:
        return None
    stored = [source.op.value if isinstance(source.op, Constant) else None for source in node.sources]
    fed = [source for source, array in zip(node.sources, stored, strict=True) if array is None]
    if fed != inputs or any(source.type.dtype in SHORT_FLOATS for source in node.sources):
        return None
    function, is_all_fed = op.function if isinstance(op, Host) else lambda *x: (op.evaluate(*x),), fed == node.sources
    # Native code trusts the sizes that a result was promised to have.
    promises = [(n, x.type) for n, x in enumerate(node.outputs) if isinstance(x.type, TensorType) and op.opaque]
    fixed = [(n, axis, size) for n, type in promises for axis, size in enumerate(type.shape) if isinstance(size, int)]

    def call(arguments: Sequence[Any], should_stop: StopTest, trace: Trace | None) -> Sequence[Any]:
        try:
            results = function(*(arguments if is_all_fed else _merged(stored, iter(arguments))))
        except (FerruleError, MemoryError):
            return interpret(graph, arguments)  # It says where.
        for number, axis, size in fixed:
            if results[number].shape[axis : axis + 1] != (size,):
                return interpret(graph, arguments)
        return results

    return call if op.pure else None


def host_functions(
    calls: Sequence[HostGraph],
    make: Callable[[int, Graph, int], Function],
    made: list[Function],
    random_keys: dict[tuple[Any, ...], HostFunction],
) -> list[HostFunction]:
    """The functions that they need come from `make`, given a call's number, and are added to `made`."""
    functions, seen = [], Counter[Any]()
    for number, call in enumerate(calls):
        graph = open_native(call.graph).graph() if isinstance(call.graph, bytes) else call.graph
        function = _host_function(call, graph, partial(make, number), made)
        if call.kind == "source" and (keys := keys_of(graph.output_values[0])):
            seen[identity := (call.label, keys.seed)] += 1
            function = random_keys.setdefault((*identity, seen[identity]), function)
        functions.append(function)
    return functions


def _host_function(
    call: HostGraph, graph: Graph, make: Callable[[Graph, int], Function], made: list[Function]
) -> HostFunction:
    if call.kind in ("numpy", "source"):
        return _direct(graph) or (lambda arguments, should_stop, trace: interpret(graph, arguments))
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
