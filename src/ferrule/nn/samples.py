"""Data as samples: checking it, and cutting batches from it. Samples lie along the first axis."""

from __future__ import annotations

import dataclasses
from collections.abc import Callable, Iterator, Mapping, Sequence, Sized
from functools import partial
from numbers import Number
from typing import Any

import numpy as np

from ferrule.errors import FeedError
from ferrule.ir import Array
from ferrule.nn.frames import frame_values, is_frame
from ferrule.nn.graphs import GraphBatch, GraphData

# A range of samples, or their numbers.
Choice = slice | Array


def map_tree(function: Callable[[str, Any], Any], tree: Any, path: str = "") -> Any:
    """Tuples and dicts are structure, and all else is a leaf. `function` gets each leaf's path too."""
    if isinstance(tree, tuple):
        items = [map_tree(function, item, f"{path}.{index}") for index, item in enumerate(tree)]
        return type(tree)(*items) if hasattr(tree, "_fields") else tuple(items)
    if isinstance(tree, Mapping):
        return {key: map_tree(function, item, f"{path}.{key}") for key, item in tree.items()}
    return None if tree is None else function(path, tree)


def leaves(tree: Any, path: str = "") -> Iterator[tuple[str, Any]]:
    found: list[tuple[str, Any]] = []
    map_tree(lambda *pair: found.append(pair), tree, path)
    return iter(found)


def _is_grid(data: Sequence[Any]) -> bool:
    row = data[0] if len(data) else None
    return isinstance(row, list | tuple | np.ndarray) and _holds_objects(row)


def _holds_objects(row: Any) -> bool:
    if isinstance(row, np.ndarray):
        return row.dtype == object
    return any(isinstance(cell, GraphData) or (isinstance(cell, np.ndarray) and cell.ndim > 0) for cell in row)


def is_lazy(data: Any) -> bool:
    """Whether it is an array that is read only when it is indexed, as those of h5py and Zarr are."""
    if isinstance(data, np.ndarray) or hasattr(data, "__dlpack__") or not hasattr(data, "__getitem__"):
        return False
    return (
        isinstance(getattr(data, "dtype", None), np.dtype) and bool(getattr(data, "shape", ())) and not is_frame(data)
    )


def is_uniform(leaf: Any) -> bool:
    """Whether it is a list of arrays that have one shape."""
    return isinstance(leaf, list) and all(isinstance(x, np.ndarray) and x.shape == leaf[0].shape for x in leaf)


def stacked(leaf: Any, path: str) -> Array:
    if not isinstance(leaf, list):
        return leaf
    for number, row in enumerate(leaf):
        if np.shape(row) != leaf[0].shape:
            raise SampleError(
                number, f"of {path} has the shape {list(np.shape(row))}, but others have {list(leaf[0].shape)}; pad it"
            )
    return np.stack(leaf)


class SampleError(FeedError):
    """A fault in one sample of a batch. A caller that knows the sample's place in the data set may name that."""

    def __init__(self, number: int, fault: str) -> None:
        super().__init__(number, fault)
        self.number, self.fault = number, fault

    def __str__(self) -> str:
        return f"sample {self.number} {self.fault}"


def _require_numbers(path: str, data: Any, array: Array) -> None:
    """Name the first cell that is no number. NumPy has made text of all cells if one is text."""
    cells = np.array(data, object) if isinstance(data, list) else array
    for place in np.ndindex(cells.shape):
        if not isinstance(cell := cells.item(place), Number | np.bool_):
            raise FeedError(f"sample {place[0]} of {path} holds {cell!r}, which is not a number; convert it")


def _normalized(path: str, data: Any, lazy: bool = False) -> Any:
    """An array, a batch, a list of graphs, a list of arrays, or for a grid a tuple of such lists."""
    if lazy and is_lazy(data):
        return data
    if is_frame(data):
        data = frame_values(data, path)
    if isinstance(data, GraphBatch):
        return data
    if isinstance(data, GraphData):
        raise FeedError(f"{path} is a single graph; put the samples in a list, since a tuple holds several inputs")
    if isinstance(data, np.ndarray) and data.dtype == object and data.ndim:
        data = list(data)
    if isinstance(data, list) and data:
        if isinstance(data[0], Mapping):
            for number, row in enumerate(data):
                if not isinstance(row, Mapping) or row.keys() != data[0].keys():
                    raise FeedError(f"sample {number} of {path} does not have the keys {list(data[0])} of the first")
            return {key: _normalized(f"{path}.{key}", [row[key] for row in data]) for key in data[0]}
        if hasattr(data[0], "__array__") and not isinstance(data[0], np.ndarray | np.generic):
            data = [np.asarray(row) for row in data]
        if _is_grid(data):
            for number, row in enumerate(data):
                if not isinstance(row, list | tuple | np.ndarray) or len(row) != len(data[0]):
                    raise FeedError(f"sample {number} of {path} is not a row of {len(data[0])} cells, as the first is")
            return tuple(
                _normalized(f"{path}.{slot}", list(cells)) for slot, cells in enumerate(zip(*data, strict=True))
            )
        if isinstance(data[0], GraphData) or (isinstance(data[0], np.ndarray) and data[0].ndim):
            return data
    try:
        array = np.asanyarray(data)
    except (ValueError, TypeError, RuntimeError) as error:
        lengths = [len(row) if isinstance(row, Sized) else 1 for row in data] if isinstance(data, list) else []
        if odd := [number for number, length in enumerate(lengths) if length != lengths[0]]:
            raise FeedError(
                f"sample {odd[0]} of {path} has {lengths[odd[0]]} entries, but the first has {lengths[0]}; "
                "pad it, or for sequences give a list of NumPy arrays"
            ) from None
        raise FeedError(f"{path} cannot be read as an array, or a list of NumPy arrays or of graphs: {error}") from None
    if array.ndim and array.dtype.kind in "OSU":
        _require_numbers(path, data, array)
    if not array.ndim or array.dtype == object:
        raise FeedError(f"{path} is {type(data).__name__}, which has no samples; give an array or a list")
    return array


def normalized(data: Any, path: str = "data", lazy: bool = False) -> tuple[Any, int]:
    """The data with plain leaves, and its number of samples. If `lazy`, arrays on disk stay there."""
    tree = map_tree(partial(_normalized, lazy=lazy), data, path)
    counts = {name: leaf.shape[0] if is_lazy(leaf) else len(leaf) for name, leaf in leaves(tree, path)}
    if len(set(counts.values())) != 1:
        found = ", ".join(f"{name} has {count}" for name, count in counts.items()) or f"{path} is empty"
        raise FeedError(f"every part needs the same number of samples along its first axis, but {found}")
    return tree, next(iter(counts.values()))


def join(graphs: Sequence[Any], path: str) -> GraphBatch:
    """A list of graphs as one batch. There must be at least one."""
    first = graphs[0]
    for number, graph in enumerate(graphs):
        if not isinstance(graph, GraphData):
            raise FeedError(f"sample {number} of {path} is {type(graph).__name__}, where the others are graphs")
        for what, ours, theirs in (
            ("vertex", graph.vertices, first.vertices),
            ("edge", graph.edge_features, first.edge_features),
        ):
            if ours.shape[1] != theirs.shape[1]:
                raise FeedError(
                    f"graph {number} of {path} has {ours.shape[1]} {what} features, but the first has "
                    f"{theirs.shape[1]}; give all the same width, also those with no rows"
                )
    sizes = np.array([len(graph.vertices) for graph in graphs], np.int64)
    offsets = np.repeat(sizes.cumsum() - sizes, [len(graph.sources) for graph in graphs])
    vertices, sources, targets, edge_features = (
        np.concatenate([getattr(graph, name) for graph in graphs])
        for name in ("vertices", "sources", "targets", "edge_features")
    )
    owners = np.repeat(np.arange(len(graphs)), sizes)
    return GraphBatch(vertices, sources + offsets, targets + offsets, edge_features, owners, sizes)


class GraphStore:
    """All graphs of a data set in a few arrays, from which any batch is gathered without a loop in Python."""

    def __init__(self, whole: GraphBatch) -> None:
        self.whole = whole
        self.vertex_starts = whole.sizes.cumsum() - whole.sizes
        self.edge_counts = np.bincount(whole.owners[whole.targets], minlength=len(whole))
        self.edge_starts = self.edge_counts.cumsum() - self.edge_counts

    def __getitem__(self, choice: Choice) -> GraphBatch:
        whole, sizes, counts = self.whole, self.whole.sizes[choice].copy(), self.edge_counts[choice]
        moves = self.vertex_starts[choice] - (sizes.cumsum() - sizes)
        owners = np.arange(len(sizes)).repeat(sizes)
        rows = moves.repeat(sizes) + np.arange(len(owners))
        edges = (self.edge_starts[choice] - (counts.cumsum() - counts)).repeat(counts)
        edges += np.arange(len(edges))
        moves = moves.repeat(counts)
        features = whole.edge_features
        return GraphBatch(
            whole.vertices.take(rows, 0),
            whole.sources.take(edges) - moves,
            whole.targets.take(edges) - moves,
            features.take(edges, 0) if features.shape[1] else np.empty((len(edges), 0), features.dtype),
            owners,
            sizes,
        )


def is_graph_list(leaf: Any) -> bool:
    return isinstance(leaf, list) and isinstance(leaf[0], GraphData)


def _read(lazy: Any, choice: Choice) -> Array:
    if isinstance(choice, slice) or not len(choice):
        return np.asarray(lazy[choice if isinstance(choice, slice) else slice(0, 0)])
    rising, places = np.unique(choice, return_inverse=True)  # HDF5 takes no other order.
    return np.asarray(lazy[rising])[places]


def cutter(path: str, leaf: Any) -> Callable[[Choice], Any]:
    """A quick function from a choice of samples to the batch, for a leaf that is cut many times."""
    if is_graph_list(leaf):
        leaf = join(leaf, path)
    if isinstance(leaf, GraphBatch):
        return GraphStore(leaf).__getitem__
    if isinstance(leaf, list):
        return lambda choice: leaf[choice] if isinstance(choice, slice) else [leaf[index] for index in choice.tolist()]
    if is_lazy(leaf):
        return partial(_read, leaf)
    array = np.asarray(leaf)
    if not array.flags.c_contiguous:  # `take` would first copy all of it.
        return array.__getitem__
    return lambda choice: array[choice] if isinstance(choice, slice) else array.take(choice, 0)


def take(data: Any, start: int, stop: int, *, copy: bool = False) -> Any:
    """Samples `start` up to but not including `stop` of an array, a list, or any tuple or dict of them.

    An array gives a view unless `copy` is set, a list of arrays a list, a list of graphs one `GraphBatch`, and a grid
    (a row of graphs or arrays for each sample) a tuple with an entry for each column.
    """
    tree, count = normalized(data, lazy=True)
    if not all(isinstance(bound, int | np.integer) for bound in (start, stop)) or not 0 <= start <= stop <= count:
        raise FeedError(f"samples {start!r} up to {stop!r} are not within the {count} that there are, counted from 0")

    def cut(path: str, leaf: Any) -> Any:
        if is_graph_list(leaf):
            batch = join(leaf[start:stop] or leaf[:1], f"{path}[{start}:{stop}]")
            return batch if stop > start else GraphBatch(*(array[:0] for array in dataclasses.astuple(batch)))
        if isinstance(leaf, GraphBatch):
            return GraphStore(leaf)[start:stop]
        if isinstance(leaf, list):
            return [np.array(item) for item in leaf[start:stop]] if copy else leaf[start:stop]
        if is_lazy(leaf):
            return np.array(leaf[start:stop])
        return np.array(leaf[start:stop], order="C") if copy else leaf[start:stop]

    return map_tree(cut, tree, "data")
