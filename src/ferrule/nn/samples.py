"""Data as samples: checking it, and cutting batches from it. Samples lie along the first axis."""

from __future__ import annotations

import dataclasses
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import numpy as np

from ferrule.errors import FeedError
from ferrule.ir import Array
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


def _normalized(path: str, data: Any) -> Any:
    """An array, a batch, a list of graphs, a list of arrays, or for a grid a tuple of such lists."""
    if isinstance(data, GraphBatch):
        return data
    if isinstance(data, GraphData):
        raise FeedError(f"{path} is a single graph; put the samples in a list, since a tuple holds several inputs")
    if isinstance(data, np.ndarray) and data.dtype == object and data.ndim:
        data = list(data)
    if isinstance(data, list) and data:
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
        raise FeedError(f"{path} cannot be read as an array, or a list of NumPy arrays or of graphs: {error}") from None
    if not array.ndim or array.dtype == object:
        raise FeedError(f"{path} is {type(data).__name__}, which has no samples; give an array or a list")
    return array


def normalized(data: Any, path: str = "data") -> tuple[Any, int]:
    """The data with plain leaves, and its number of samples."""
    tree = map_tree(_normalized, data, path)
    counts = {name: len(leaf) for name, leaf in leaves(tree, path)}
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


def cutter(path: str, leaf: Any) -> Callable[[Choice], Any]:
    """A quick function from a choice of samples to the batch, for a leaf that is cut many times."""
    if is_graph_list(leaf):
        leaf = join(leaf, path)
    if isinstance(leaf, GraphBatch):
        return GraphStore(leaf).__getitem__
    if isinstance(leaf, list):
        return lambda choice: leaf[choice] if isinstance(choice, slice) else [leaf[index] for index in choice.tolist()]
    array = np.asarray(leaf)
    if not array.flags.c_contiguous:  # `take` would first copy all of it.
        return array.__getitem__
    return lambda choice: array[choice] if isinstance(choice, slice) else array.take(choice, 0)


def take(data: Any, start: int, stop: int, *, copy: bool = False) -> Any:
    """Samples `start` up to but not including `stop` of an array, a list, or any tuple or dict of them.

    An array gives a view unless `copy` is set, a list of arrays a list, a list of graphs one `GraphBatch`, and a grid
    (a row of graphs or arrays for each sample) a tuple with an entry for each column.
    """
    tree, count = normalized(data)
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
        return np.array(leaf[start:stop], order="C") if copy else leaf[start:stop]

    return map_tree(cut, tree, "data")
