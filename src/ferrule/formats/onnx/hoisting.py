"""Bringing out the weights that are stored in the bodies of ONNX nodes which wait to be built."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterator, Mapping
from dataclasses import replace

import numpy as np

from ferrule.formats.onnx.importer import Application
from ferrule.formats.onnx.records import GraphRecord, NodeRecord
from ferrule.ir import Array, Graph, Node
from ferrule.ir.node import originating
from ferrule.ops.opaque import Control, Deferred
from ferrule.ops.sources import Constant


def hoist_weights(graph: Graph) -> bool:
    """In place, make them named constants that those nodes capture. Returns whether there were any."""
    changed = False
    for node in graph.nodes():
        op = node.op
        if isinstance(op, Control):
            regions = tuple(region.copy() for region in op.regions)
            if sum(map(hoist_weights, regions)):
                node.op, changed = replace(op, regions=regions), True
        elif isinstance(op, Deferred) and isinstance(op.expand, Application):
            changed |= _hoist(node, op, op.expand)
    return changed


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


def _hoist(node: Node, op: Deferred, application: Application) -> bool:
    old, bodies = application.node, list(_bodies(application.node))
    # A name that means two things among the bodies cannot be captured by all of them.
    meanings = Counter(old.captures)
    for body in bodies:
        meanings.update([*body.initializers, *(name for inner in body.nodes for name in inner.outputs)])
    weights = {name: array for body in bodies for name, array in _stored(body).items() if meanings[name] == 1}
    if not weights:
        return False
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
    return True
