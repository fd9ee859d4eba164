"""How each part of a batch enters a compiled graph: the inputs that stand for it, and the arrays that they are fed."""

from __future__ import annotations

import copy
import inspect
from collections.abc import Callable, Collection, Mapping, Sequence
from typing import Any

import numpy as np

from ferrule import ops
from ferrule.errors import FeedError
from ferrule.ir import Array, DType, Output, Size, parameter
from ferrule.ir.sizes import Symbol, as_symbol, from_atom, symbol
from ferrule.ir.types import FLOAT32
from ferrule.nn.graphs import GraphBatch, Graphs, Sequences
from ferrule.nn.samples import is_graph_list, is_uniform, join, leaves, map_tree, stacked

Feeds = dict[str, Array]
BATCH = "batch"


def _fed_type(array: Array) -> DType:
    return FLOAT32 if array.dtype.kind == "f" else array.dtype.newbyteorder("=")


class Port:
    """`declared` has an element type and a shape for each input, with a name for a size that is open."""

    def __init__(self, name: str, declared: dict[str, tuple[DType, tuple[Size | str, ...]]]) -> None:
        self.name, self.declared = name, declared

    def inputs(self) -> list[Output]:
        return [parameter(name, dtype, shape) for name, (dtype, shape) in self.declared.items()]

    def value(self, inputs: list[Output]) -> Any:
        """What the model sees."""
        raise NotImplementedError

    def feed(self, leaf: Any, feeds: Feeds, padded: bool) -> None:
        raise NotImplementedError

    def refuse(self, leaf: Any, kind: str) -> FeedError:
        return FeedError(f"{self.name} was {kind} in the first batch, but is now {type(leaf).__name__}")


class ArrayPort(Port):
    """`sizes` stands in for the example's sizes after the batch's. A list of arrays of one shape is stacked."""

    def __init__(self, name: str, example: Any, sizes: Sequence[Size] | None = None) -> None:
        example = stacked(example, name)
        self.shape, self.has_varied = example.shape[1:], False
        super().__init__(name, {name: (_fed_type(example), (BATCH, *(self.shape if sizes is None else sizes)))})

    def value(self, inputs: list[Output]) -> Output:
        return inputs[0]

    def feed(self, leaf: Any, feeds: Feeds, padded: bool) -> None:
        if not isinstance(leaf, np.ndarray):
            if not isinstance(leaf, list) or is_graph_list(leaf):
                raise self.refuse(leaf, "an array")
            leaf = stacked(leaf, self.name)
        if leaf.shape[1:] != self.shape:
            self.has_varied = True
        feeds[self.name] = leaf if leaf.dtype is FLOAT32 or leaf.dtype.kind != "f" else leaf.astype(FLOAT32)


def _bucket(size: int) -> int:
    """The next of eight sizes to each power of two."""
    step = max(16, 1 << max(size.bit_length() - 4, 0))
    return -(-size // step) * step


def _extended(array: Array, length: int, fill: int) -> Array:
    if length == len(array):
        return array
    longer = np.empty((length, *array.shape[1:]), array.dtype)
    longer[: len(array)] = array
    longer[len(array) :] = fill
    return longer


class GraphPort(Port):
    def __init__(self, name: str, example: GraphBatch) -> None:
        vertices, edges, index = f"{name}.vertex_count", f"{name}.edge_count", np.dtype(np.int64)
        declared: dict[str, tuple[DType, tuple[Size | str, ...]]] = {
            f"{name}.vertices": (_fed_type(example.vertices), (vertices, example.vertices.shape[1])),
            f"{name}.sources": (index, (edges,)),
            f"{name}.targets": (index, (edges,)),
            f"{name}.edge_features": (FLOAT32, (edges, example.edge_features.shape[1])),
            f"{name}.owners": (index, (vertices,)),
            f"{name}.sizes": (index, (BATCH,)),
        }
        if not example.edge_features.shape[1]:
            del declared[f"{name}.edge_features"]
        super().__init__(name, declared)
        self.members = [label.removeprefix(f"{name}.") for label in declared]
        self.edge_width = example.edge_features.shape[1]

    def value(self, inputs: list[Output]) -> Graphs:
        members = dict(zip(self.members, inputs, strict=True))
        members.setdefault("edge_features", ops.full((members["sources"].shape[0], 0), 0, FLOAT32))
        return Graphs(**members)

    def feed(self, leaf: Any, feeds: Feeds, padded: bool) -> None:
        if not isinstance(leaf, GraphBatch):
            if not is_graph_list(leaf):
                raise self.refuse(leaf, "graphs")
            leaf = join(leaf, self.name)
        if leaf.edge_features.shape[1] != self.edge_width:
            raise FeedError(f"{self.name} had {self.edge_width} edge features, but now {leaf.edge_features.shape[1]}")
        vertices, edges = len(leaf.owners), len(leaf.sources)
        if padded:  # One more graph, whose edges are loops on its last vertex.
            vertices, edges = _bucket(vertices + 1), _bucket(edges)
        arrays = [
            _extended(leaf.vertices, vertices, 0),
            _extended(leaf.sources, edges, vertices - 1),
            _extended(leaf.targets, edges, vertices - 1),
            *([_extended(leaf.edge_features.astype(FLOAT32, copy=False), edges, 0)] if self.edge_width else []),
            _extended(leaf.owners, vertices, len(leaf.sizes)),
            leaf.sizes,
        ]
        feeds.update(zip(self.declared, arrays, strict=True))


class SequencePort(Port):
    def __init__(self, name: str, example: list[Array]) -> None:
        self.dtype, self.rest = _fed_type(example[0]), example[0].shape[1:]
        super().__init__(name, self.declare(name))

    def declare(self, name: str) -> dict[str, tuple[DType, tuple[Size | str, ...]]]:
        return {
            f"{name}.values": (self.dtype, (BATCH, f"{name}.longest", *self.rest)),
            f"{name}.lengths": (np.dtype(np.int64), (BATCH,)),
        }

    def value(self, inputs: list[Output]) -> Any:
        return Sequences(*inputs)

    def joined(self, leaf: Any) -> tuple[Array, Array, Array, Array]:
        """All rows, each one's sample and place in it, and each sample's length."""
        if not isinstance(leaf, list):
            raise self.refuse(leaf, "a list of arrays")
        for item in leaf:
            fits = isinstance(item, np.ndarray) and item.ndim and item.shape[1:] == self.rest
            if not fits or not np.can_cast(item.dtype, self.dtype, "same_kind"):
                raise FeedError(
                    f"{self.name} holds arrays of {self.dtype.name}{['any', *self.rest]}, but one sample is "
                    f"{getattr(item, 'dtype', type(item).__name__)}{list(np.shape(item))}; only the first axis may vary"
                )
        lengths = np.array([len(item) for item in leaf], np.int64)
        owners = np.arange(len(leaf)).repeat(lengths)
        places = np.arange(len(owners)) - (lengths.cumsum() - lengths)[owners]
        return np.concatenate(leaf, dtype=self.dtype), owners, places, lengths

    def feed(self, leaf: Any, feeds: Feeds, padded: bool) -> None:
        rows, owners, places, lengths = self.joined(leaf)
        values = np.zeros((len(leaf), max(lengths.max(), 1), *self.rest), self.dtype)
        values[owners, places] = rows
        feeds.update(zip(self.declared, (values, lengths), strict=True))


def _size_symbol(name: str, axis: int) -> Symbol:
    found = as_symbol(symbol(f"{name}.size_{axis}"))
    assert found is not None
    return found


def _argument_names(model: Callable[..., Any], count: int) -> list[str]:
    try:
        declared = list(inspect.signature(model).parameters.values())
    except (TypeError, ValueError):
        declared = []
    names = [one.name for one in declared if one.kind <= inspect.Parameter.POSITIONAL_OR_KEYWORD][:count]
    return names + [f"input_{index}" if count > 1 else "input" for index in range(len(names), count)]


def _form(path: str, leaf: Any) -> Any:
    """As little of a batch as shows its types and sizes, since a model keeps its signature."""
    if is_graph_list(leaf):
        leaf = join(leaf[:1], path)
    if isinstance(leaf, GraphBatch):
        return GraphBatch(*(array[:0].copy() for array in vars(leaf).values()))
    return [np.zeros_like(leaf[0])] if isinstance(leaf, list) else np.zeros((0, *leaf.shape[1:]), leaf.dtype)


class Signature:
    """The ports for a model's arguments. A tuple of data is its positional arguments, and a dict its keywords."""

    def __init__(self, model: Callable[..., Any], example: Any) -> None:
        self.keywords = isinstance(example, Mapping)
        if not self.keywords:
            example = example if isinstance(example, tuple) else (example,)
            example = dict(zip(_argument_names(model, len(example)), example, strict=True))
        # Lists of arrays that have one shape may be sequences, or the rows of an array.
        self.stackable = {path for name, part in example.items() for path, x in leaves(part, name) if is_uniform(x)}
        self._example = {name: map_tree(_form, part, name) for name, part in example.items()}
        self._varied = False
        self._declare((), False)

    def _declare(self, opened: Collection[Symbol], stacks: bool) -> None:
        def port_for(name: str, example: Any) -> Port:
            if isinstance(example, GraphBatch):
                return GraphPort(name, example)
            if isinstance(example, list) and not (stacks and name in self.stackable):
                return SequencePort(name, example)
            sizes = [(_size_symbol(name, n), size) for n, size in enumerate(stacked(example, name).shape[1:], 1)]
            # An axis of 1 is there to be broadcast.
            self.sizes |= {key: size for key, size in sizes if size > 1}
            return ArrayPort(name, example, [from_atom(key) if key in opened else size for key, size in sizes])

        # The example's value of each size that might be left open.
        self.sizes: dict[Symbol, int] = {}
        self.opened, self.stacks = opened, stacks
        self.tree = {name: map_tree(port_for, part, name) for name, part in self._example.items()}
        self.ports: list[Port] = [port for _, port in leaves(self.tree)]

    def variant(self, opened: Collection[Symbol], stacks: bool) -> Signature:
        """With these of `sizes` open, and with the `stackable` lists as arrays if `stacks`."""
        other = copy.copy(self)
        other.has_varied = self.has_varied
        other._declare(frozenset(opened), stacks)
        return other

    @property
    def shapes(self) -> list[tuple[int, ...]]:
        return [port.shape for port in self.ports if isinstance(port, ArrayPort)]

    @property
    def structure(self) -> list[Any]:
        return [[port.name for port in self.ports], list(map(len, self.shapes))]

    @property
    def has_varied(self) -> bool:
        """Whether arrays of other sizes than the example's have been met."""
        return self._varied or any(port.has_varied for port in self.ports if isinstance(port, ArrayPort))

    @has_varied.setter
    def has_varied(self, value: bool) -> None:
        self._varied = value

    def call(self, model: Callable[..., Any]) -> tuple[list[Output], Any]:
        """New inputs, and what the model makes of them."""
        inputs = {port: port.inputs() for port in self.ports}
        arguments = map_tree(lambda _, port: port.value(inputs[port]), self.tree)
        result = model(**arguments) if self.keywords else model(*arguments.values())
        return [value for values in inputs.values() for value in values], result

    def flatten(self, data: Any) -> list[Any]:
        """The leaves of normalized data, in the order of the ports."""
        return in_order(self.tree if self.keywords else tuple(self.tree.values()), data, "the inputs")


def in_order(pattern: Any, data: Any, what: str) -> list[Any]:
    if isinstance(pattern, tuple) and len(pattern) == 1 and not isinstance(data, tuple):
        data = (data,)
    found, paths = dict(leaves(data)), [path for path, _ in leaves(pattern)]
    if found.keys() != set(paths):
        raise FeedError(f"{what} had the parts {paths} at first, but now have {list(found)}; keep one structure")
    return [found[path] for path in paths]
