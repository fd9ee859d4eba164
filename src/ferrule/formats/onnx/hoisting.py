"""Bringing out the weights that are stored in the bodies of ONNX nodes, so that they can train."""

from __future__ import annotations

import itertools
import re
from collections import Counter
from collections.abc import Iterator, Mapping
from dataclasses import replace

import numpy as np

from ferrule.formats.onnx.importer import Application
from ferrule.formats.onnx.records import GraphRecord, NodeRecord
from ferrule.ir import Array, Graph, Node, Op
from ferrule.ir.node import originating
from ferrule.ops.opaque import Control, Deferred
from ferrule.ops.sources import Constant


def expose_weights(graph: Graph) -> None:
    """In place, make each weight in a branch or a loop a constant with a name of its own."""
    values = graph.values()
    _expose(graph, {value.op: name for name, value in values.items() if isinstance(value.op, Constant)}, set(values))


def _expose(graph: Graph, names: dict[Op, str], taken: set[str]) -> None:
    for node in graph.nodes():
        if isinstance(op := node.op, Deferred) and isinstance(op.expand, Application):
            _hoist(node, op, op.expand)
    for node in graph.nodes():
        if isinstance(op := node.op, Constant) and op.value.dtype.kind == "f" and op.value.ndim:
            _name(node, names, taken)
    for node in graph.nodes():
        if isinstance(op := node.op, Control):
            node.op = replace(op, regions=(regions := tuple(region.copy() for region in op.regions)))
            for region in regions:
                _expose(region, names, taken)


def _name(node: Node, names: dict[Op, str], taken: set[str]) -> None:
    """Nodes that share an op are one weight. Bodies have scopes of their own, so equal names may be other weights."""
    tensor, origin = node.tensors[0], next(iter(node.origins), "")
    if node.op not in names:
        if not (found := re.match(r'initializer "(.*)"$|Constant "(.*?)"|(Constant node \d+)', origin)):
            return
        stem = next(iter(tensor.names), None) or found[found.lastindex or 0]
        names[node.op] = next(name for n in itertools.count() if (name := f"{stem}_{n}" if n else stem) not in taken)
        taken.add(names[node.op])
        tensor.names = []
    tensor.names = tensor.names or [names[node.op]]


def _bodies(node: NodeRecord) -> Iterator[GraphRecord]:
    for body in node.attributes.values():
        if isinstance(body, GraphRecord):
            yield body
            for inner in body.nodes:
                yield from _bodies(inner)


def _stored(body: GraphRecord) -> dict[str, Array]:
    made = {node.outputs[0]: node.attributes.get("value") for node in body.nodes if node.op_type == "Constant"}
    arrays = {**body.initializers, **made}
    inputs = {name for name, _ in body.inputs}
    return {
        name: array
        for name, array in arrays.items()
        if isinstance(array, np.ndarray) and array.dtype.kind == "f" and array.ndim and name not in inputs
    }


def _without(node: NodeRecord, names: Mapping[str, Array]) -> NodeRecord:
    def emptied(body: GraphRecord) -> GraphRecord:
        nodes = [_without(inner, names) for inner in body.nodes if names.keys().isdisjoint(inner.outputs)]
        return replace(body, nodes=nodes, initializers={k: v for k, v in body.initializers.items() if k not in names})

    attributes = {key: emptied(x) if isinstance(x, GraphRecord) else x for key, x in node.attributes.items()}
    return replace(node, attributes=attributes)


def _hoist(node: Node, op: Deferred, application: Application) -> None:
    old, bodies = application.node, list(_bodies(application.node))
    # A name that means two things among the bodies cannot be captured by all of them.
    meanings = Counter(old.captures)
    for body in bodies:
        meanings.update([*body.initializers, *(name for inner in body.nodes for name in inner.outputs)])
    weights = {name: array for body in bodies for name, array in _stored(body).items() if meanings[name] == 1}
    if not weights:
        return
    new, given = _without(old, weights), iter(node.sources)
    values = [next(given) if present else None for present in application.present]
    captured = dict(zip(old.captures, values[len(old.inputs) :], strict=True))
    for name, array in weights.items():
        with originating([f'initializer "{name}"']):
            captured[name] = Constant(array)().named(name)
    values = [*values[: len(old.inputs)], *(captured[name] for name in new.captures)]
    sources = [value for value in values if value is not None]
    expand = Application(new, application.context, tuple(value is not None for value in values))
    deciding = tuple(sources.index(node.sources[index]) for index in op.deciding)
    with originating(node.origins):
        copy = Node(replace(op, expand=expand, deciding=deciding), sources)
    for before, after in zip(node.outputs, copy.outputs, strict=True):
        before.replace(after)
