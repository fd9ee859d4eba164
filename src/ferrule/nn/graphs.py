"""Graphs as data: one sample, and many joined into one sparse batch."""

from __future__ import annotations

import copy
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from ferrule.errors import FeedError
from ferrule.ir import Array, Output, Size
from ferrule.nn.variables import current_trace


def _features(values: ArrayLike, what: str) -> Array:
    array = np.asarray(values)
    if array.ndim not in (1, 2) or array.dtype.kind not in "biuf":
        raise FeedError(f"{what} must be numbers with a row for each, not {array.dtype.name}{list(array.shape)}")
    return np.array(array[:, None] if array.ndim == 1 else array, np.float32 if array.dtype.kind == "f" else None)


class GraphData:
    """One sample: a row of features for each vertex, and pairs (source, target) of vertex numbers from 0.

    An edge that is not `directed` is listed once, and kept in both directions. Edges are kept in order of target.
    """

    __slots__ = ("edge_features", "sources", "targets", "vertices")

    def __init__(
        self,
        vertices: ArrayLike,
        edges: ArrayLike = (),
        edge_features: ArrayLike | None = None,
        *,
        directed: bool = False,
        self_loops: bool = False,
    ) -> None:
        self.vertices = _features(vertices, "vertex features")
        count, pairs = len(self.vertices), np.asarray(edges)
        if not pairs.size:
            pairs = np.zeros((0, 2), np.int64)
        if pairs.ndim != 2 or pairs.shape[1] != 2 or pairs.dtype.kind not in "iu":
            raise FeedError(
                f"edges must be integers of the shape [edges, 2], not {pairs.dtype.name}{list(pairs.shape)}; "
                "transpose an index of the shape [2, edges]"
            )
        if len(outside := np.flatnonzero(((pairs < 0) | (pairs >= count)).any(1))):
            raise FeedError(
                f"edge {outside[0]} joins the vertices {pairs[outside[0]].tolist()}, but the graph has {count}; "
                "number them from 0"
            )
        rows = _features(np.zeros((len(pairs), 0)) if edge_features is None else edge_features, "edge features")
        if len(rows) != len(pairs):
            raise FeedError(f"the graph has {len(pairs)} edges but {len(rows)} rows of edge features; give one each")
        pairs = pairs.astype(np.int64)
        is_loop = pairs[:, 0] == pairs[:, 1]
        lacking = np.setdiff1d(np.arange(count), pairs[is_loop, 0]) if self_loops else np.zeros(0, np.int64)
        mirrored = ~is_loop & (not directed)
        pairs = np.concatenate([pairs, pairs[mirrored, ::-1], np.stack([lacking, lacking], 1)])
        rows = np.concatenate([rows, rows[mirrored], np.zeros((len(lacking), rows.shape[1]), rows.dtype)])
        order = np.lexsort(pairs.T)
        self.sources, self.targets, self.edge_features = pairs[order, 0], pairs[order, 1], rows[order]

    def __repr__(self) -> str:
        return f"<GraphData: {len(self.vertices)} vertices, {len(self.sources)} one-way edges>"


@dataclass(frozen=True, eq=False)
class GraphBatch:
    """Several graphs as one, whose vertices are numbered through. `owners` gives each vertex's graph."""

    vertices: Array
    sources: Array
    targets: Array
    edge_features: Array
    owners: Array
    sizes: Array

    def __len__(self) -> int:
        return len(self.sizes)


def _exposed(name: str) -> Any:
    def read(graphs: Graphs) -> Output:
        current_trace().exact = True
        return getattr(graphs, name)

    return property(read)


class Graphs:
    """A `GraphBatch` inside a model, where its members are graph values.

    To meet few distinct sizes, a batch may be padded with one more graph, which readouts drop. Only layers that allow
    for that read the private members. Reading a public one turns padding off, so nobody else can see it.
    """

    def __init__(
        self, vertices: Output, sources: Output, targets: Output, edge_features: Output, owners: Output, sizes: Output
    ) -> None:
        self._vertices, self._sources, self._targets = vertices, sources, targets
        self._edge_features, self._owners, self.sizes = edge_features, owners, sizes
        # What layers have worked out from the edges, for the next layer to use again.
        self._shared: dict[str, Output] = {}

    vertices, sources, targets = _exposed("_vertices"), _exposed("_sources"), _exposed("_targets")
    edge_features, owners = _exposed("_edge_features"), _exposed("_owners")

    @property
    def count(self) -> Size:
        return self.sizes.shape[0]

    def with_vertices(self, vertices: Output) -> Graphs:
        """The same graphs with other vertex features."""
        changed = copy.copy(self)
        changed._vertices = vertices
        return changed


@dataclass(frozen=True, eq=False)
class Sequences:
    """A list of arrays inside a model: `values` is [batch, longest, ...], with zeros past each of `lengths`."""

    values: Output
    lengths: Output


def rows_of(x: Any) -> Output:
    """The features of graphs, of sequences or of a plain value, padding included."""
    if not isinstance(x, Graphs | Sequences | Output):
        raise FeedError(
            f"a layer takes graph values, not {type(x).__name__}; use train.predict to run a model on data, "
            "and ferrule.ops.constant for a fixed array"
        )
    return x._vertices if isinstance(x, Graphs) else x.values if isinstance(x, Sequences) else x


def with_rows(x: Any, rows: Output) -> Any:
    return (
        x.with_vertices(rows)
        if isinstance(x, Graphs)
        else Sequences(rows, x.lengths)
        if isinstance(x, Sequences)
        else rows
    )


def map_rows(function: Callable[[Output], Output], x: Any) -> Any:
    """Apply a function that treats each row apart, and is finite at zero."""
    return with_rows(x, function(rows_of(x)))
