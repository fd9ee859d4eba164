"""Checks on a whole model that are made before any node is built, so that a refusal is quick and complete."""

from __future__ import annotations

from collections.abc import Mapping

from ferrule.errors import LimitError, ModelError, UnsupportedError
from ferrule.formats.onnx.records import MAX_NESTING, FunctionRecord, GraphRecord, ModelRecord, NodeRecord
from ferrule.formats.onnx.registry import find_entry
from ferrule.formats.onnx.schemas import has_function_body

NEWEST_OPSETS = {"": 29, "ai.onnx.ml": 5, "ai.onnx.preview": 1, "ai.onnx.preview.training": 1}
# The most nodes that calls of functions may add: a few lines of nested calls can otherwise stand for billions.
MAX_INLINED_NODES = 500_000
_SEARCHES = ("BeamSearch", "GreedySearch", "Sampling", "WhisperBeamSearch")


def precheck(model: ModelRecord) -> None:
    """Refuse unknown opsets, unsupported ops, recursive functions and absurd nesting."""
    checker = _Checker(model)
    count, _ = checker.measure(model.graph, model.opsets, ())
    if checker.unsupported:
        lines = [
            f"  {name}: {labels[0]}" + (f" and {len(labels) - 1} more" if labels[1:] else "")
            for name, labels in sorted(checker.unsupported.items())
        ]
        advice = "\n".join(sorted(checker.advice))
        raise UnsupportedError("\n".join(["the model uses unsupported ops:", *lines, advice]))
    if model.functions and count - sum(1 for _ in model.graph.walk()) > MAX_INLINED_NODES:
        raise LimitError(f"the model's functions expand to {count:,} nodes, and the limit is {MAX_INLINED_NODES:,}")


class _Checker:
    def __init__(self, model: ModelRecord) -> None:
        self.model = model
        self.unsupported: dict[str, list[str]] = {}
        self.advice: set[str] = set()
        self.measured: dict[FunctionRecord, tuple[int, int]] = {}

    def measure(self, graph: GraphRecord, opsets: Mapping[str, int], path: tuple[GraphRecord, ...]) -> tuple[int, int]:
        """The number of nodes and the depth of `graph` with every call inlined."""
        if graph in path:
            raise ModelError(f'function "{graph.name}" is recursive, which ONNX forbids; use a Loop')
        path = (*path, graph)
        _check_depth(len(path) - 1)
        count, depth = len(graph.nodes), 0
        supported = set()
        for node in graph.nodes:
            inner = [self.measure(subgraph, opsets, path) for subgraph in node.subgraphs()]
            if function := self.model.functions.get((node.domain, node.op_type, node.overload)):
                inner.append(self._call(function, inner, path))
            elif (node.domain, node.op_type) not in supported and self._check_op(node, opsets):
                supported.add((node.domain, node.op_type))
            for nodes, levels in inner:
                count, depth = count + nodes, max(depth, levels + 1)
        _check_depth(depth)
        return count, depth

    def _call(
        self, function: FunctionRecord, passed: list[tuple[int, int]], path: tuple[GraphRecord, ...]
    ) -> tuple[int, int]:
        if function not in self.measured:
            opsets = {**self.model.opsets, **function.opsets}
            defaults = [value for value in function.defaults.values() if isinstance(value, GraphRecord)]
            used = [self.measure(graph, opsets, (*path, function.body)) for graph in defaults]
            self.measured[function] = _with_graphs(self.measure(function.body, opsets, path), used)
        return _with_graphs(self.measured[function], passed)

    def _check_op(self, node: NodeRecord, opsets: Mapping[str, int]) -> bool:
        """Whether the op is supported."""
        domain = node.domain or "ai.onnx"
        if node.domain in NEWEST_OPSETS and node.domain not in opsets:
            raise ModelError(f"{node.label} is of the domain {domain}, for which the model names no opset; add one")
        opset = opsets.get(node.domain, 1)
        if opset > NEWEST_OPSETS.get(node.domain, opset):
            raise UnsupportedError(
                f"the model uses opset {opset} of {domain}, and the newest that ferrule knows is "
                f"{NEWEST_OPSETS[node.domain]}; upgrade ferrule, or export for an older opset"
            )
        if find_entry(node.domain, node.op_type, opset) or has_function_body(node.domain, node.op_type, opset):
            return True
        self.unsupported.setdefault(f"{node.op_type} ({domain}, opset {opset})", []).append(node.label)
        self.advice.add(_way_out(node))
        return False


def _way_out(node: NodeRecord) -> str:
    if node.domain in ("com.microsoft.nchwc", "com.ms.internal.nhwc") or node.op_type == "EPContext":
        return (
            "ONNX Runtime saved this file for one kind of processor. Load the original model, or save it again with "
            "graph_optimization_level = ORT_ENABLE_EXTENDED on the CPU."
        )
    if node.domain == "com.microsoft" and node.op_type in _SEARCHES:
        return (
            "This file wraps a decoder in a search. Export the encoder and the decoder alone, as Optimum does, and "
            "loop over tokens in Python; ferrule.compile(..., state=...) keeps their caches."
        )
    return "Export the model without them; docs/ops.md lists the ops that are supported."


def _with_graphs(body: tuple[int, int], graphs: list[tuple[int, int]]) -> tuple[int, int]:
    """At worst, every node of a function runs the graphs that it is given as attributes."""
    return body[0] * (1 + sum(count for count, _ in graphs)), body[1] + max((n + 1 for _, n in graphs), default=0)


def _check_depth(depth: int) -> None:
    if depth > MAX_NESTING:
        raise LimitError(f"subgraphs and functions are nested more than {MAX_NESTING} deep, which is the limit")
