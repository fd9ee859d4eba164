"""An ONNX model whose constants are held apart as arrays, so that a copy of it costs little."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

from onnx import AttributeProto, GraphProto, ModelProto, NodeProto, helper, numpy_helper

from ferrule.compiler.options import Options
from ferrule.compiler.program import Program
from ferrule.compiler.source import Source
from ferrule.formats.onnx import load_onnx
from ferrule.formats.onnx.export import MOST_INLINE_BYTES, write_model
from ferrule.formats.storage import FilePath
from ferrule.ir import Array


@dataclass
class Model:
    proto: ModelProto
    # The constants of every subgraph too. The defaults of inputs stay in `proto`.
    arrays: dict[str, Array]

    def copy(self) -> Model:
        proto = ModelProto()
        proto.CopyFrom(self.proto)
        return Model(proto, dict(self.arrays))

    @property
    def size(self) -> int:
        """About the bytes of its file."""
        packed = (array.nbytes // 2 if "int4" in array.dtype.name else array.nbytes for array in self.arrays.values())
        return self.proto.ByteSize() + sum(packed)

    def to_proto(self) -> ModelProto:
        proto = self.copy().proto
        for name, array in self.arrays.items():
            proto.graph.initializer.append(numpy_helper.from_array(array, name))
        return proto

    def save(self, path: FilePath, external: bool = False) -> None:
        write_model(self.copy().proto, self.arrays, Path(path), external)

    def compile(self, threads: int | None = None, outputs: Sequence[str] | None = None) -> Program:
        """A program that stays out of the model cache, since most are run a few times and dropped."""
        model = self.copy()
        if outputs is not None:
            del model.proto.graph.output[:]
            model.proto.graph.output.extend(map(helper.make_empty_tensor_value_info, outputs))
        if model.size <= MOST_INLINE_BYTES // 2:
            graph = load_onnx(model.to_proto())
        else:
            with TemporaryDirectory() as folder:
                model.save(path := Path(folder, "model.onnx"), external=True)
                graph = load_onnx(path)
        return Program(Source.of(graph), Options(threads=threads)).prepare()

    def prune(self) -> None:
        """Drop the nodes, constants and declared types that no output needs."""
        used = _prune(self.proto.graph)
        self.arrays = {name: array for name, array in self.arrays.items() if name in used}


class Names:
    """Gives names that a model does not have yet, for values and for nodes."""

    def __init__(self, model: Model) -> None:
        self._taken = set(model.arrays)
        self._counts: Counter[str] = Counter()
        for graph in graphs_in(model.proto.graph):
            self._taken.update(value.name for value in (*graph.input, *graph.initializer))
            self._taken.update(name for node in graph.node for name in (node.name, *node.output))

    def new(self, stem: str) -> str:
        name = stem
        while name in self._taken:
            self._counts[stem] += 1
            name = f"{stem}_{self._counts[stem]}"
        self._taken.add(name)
        return name


def subgraphs(node: NodeProto) -> list[GraphProto]:
    return [attribute.g for attribute in node.attribute if attribute.type == AttributeProto.GRAPH]


def graphs_in(graph: GraphProto) -> Iterator[GraphProto]:
    """This graph, and then those inside it."""
    yield graph
    for node in graph.node:
        for inner in subgraphs(node):
            yield from graphs_in(inner)


def is_op(node: NodeProto | None, *op_types: str) -> bool:
    return node is not None and node.op_type in op_types and node.domain in ("", "ai.onnx")


def attribute(node: NodeProto, name: str, default: Any) -> Any:
    return next((helper.get_attribute_value(found) for found in node.attribute if found.name == name), default)


def readers_in(graph: GraphProto) -> dict[str, list[NodeProto | None]]:
    """The nodes that read each value, in subgraphs too. None stands for a list of outputs."""
    readers: dict[str, list[NodeProto | None]] = {}
    for inner in graphs_in(graph):
        for node in inner.node:
            for name in node.input:
                readers.setdefault(name, []).append(node)
        for value in inner.output:
            readers.setdefault(value.name, []).append(None)
    return readers


def refill(field: Any, items: Iterable[Any]) -> None:
    """Replace what a repeated field holds."""
    items = list(items)
    del field[:]
    field.extend(items)


def _prune(graph: GraphProto) -> set[str]:
    used, kept = {value.name for value in graph.output}, []
    for node in reversed(graph.node):
        if used.intersection(filter(None, node.output)):
            used.update(node.input, *map(_prune, subgraphs(node)))
            kept.append(node)
    refill(graph.node, reversed(kept))
    refill(graph.value_info, (value for value in graph.value_info if value.name in used))
    return used
