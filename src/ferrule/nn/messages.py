"""Message passing and readouts. A vertex hears from the sources of the edges that point to it."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from ferrule import autodiff, ops
from ferrule.errors import GraphError, ShapeError
from ferrule.ir import Output, Size
from ferrule.nn.activations import Activation, activated, default_initializer, sigmoid, softmax
from ferrule.nn.graphs import Graphs
from ferrule.nn.initializers import InitializerLike
from ferrule.nn.layers import Weighted, positive
from ferrule.nn.module import Module
from ferrule.ops.checks import require
from ferrule.ops.elementwise import at_least_float32
from ferrule.ops.sparse import propagate


def _checked(x: Any, layer: str) -> Graphs:
    if not isinstance(x, Graphs):
        raise ShapeError(f"{layer} takes graphs, not {type(x).__name__}; give the model a list of nn.GraphData")
    return x.with_vertices(at_least_float32(x._vertices))


def _degrees(graphs: Graphs) -> Output:
    shared = graphs._shared
    if "degrees" not in shared:
        zeros, ones = (ops.full(x.shape, n, "float32") for n, x in enumerate((graphs._owners, graphs._targets)))
        shared["degrees"] = ops.scatter(zeros, [graphs._targets], ones, "add")
    return shared["degrees"]


def _combined(rows: Output, groups: Output, count: Size, how: str) -> Output:
    """The sum or maximum of the rows of each group; zero for one that has none."""
    if how == "sum":
        return propagate(rows, ops.iota(rows.shape[0]), groups, count=count)
    lowest = ops.full((count, rows.shape[1]), float("-inf"), rows.dtype)
    largest = ops.scatter(lowest, [groups], rows, "maximum")
    return ops.where(ops.equal(autodiff.stop_gradient(largest), lowest), 0, largest)


def _readout(graphs: Graphs, how: str) -> Output:
    return ops.narrow(_combined(graphs._vertices, graphs._owners, graphs.count + 1, how), 0, 0, graphs.count)


def sum_vertices(graphs: Graphs) -> Output:
    """A row for each graph."""
    return _readout(_checked(graphs, "sum_vertices"), "sum")


def mean_vertices(graphs: Graphs) -> Output:
    total = _readout(_checked(graphs, "mean_vertices"), "sum")
    return total / ops.cast(ops.maximum(graphs.sizes, 1), total.dtype)[:, None]


def max_vertices(graphs: Graphs) -> Output:
    return _readout(_checked(graphs, "max_vertices"), "max")


class MessagePassing(Module):
    """A base for one's own layers: write `message`, and perhaps `update` and `aggregation` (sum, mean or max)."""

    aggregation = "sum"

    def message(self, source: Output, target: Output, edge: Output) -> Output:
        """A row for each edge, from the features of its two ends and its own."""
        raise GraphError(f"{type(self).__name__} needs a method message(source, target, edge)")

    def update(self, vertices: Output, received: Output) -> Output:
        """The new features, from the old ones and the aggregated messages."""
        return received

    def __call__(self, graphs: Graphs) -> Graphs:
        graphs, how = _checked(graphs, type(self).__name__), self.aggregation
        require(how in ("sum", "mean", "max"), f"there is no aggregation {how!r}; choose sum, mean or max")
        vertices = graphs.vertices
        sent = self.message(
            ops.take(vertices, graphs.sources), ops.take(vertices, graphs.targets), graphs.edge_features
        )
        received = _combined(sent, graphs.targets, vertices.shape[0], "max" if how == "max" else "sum")
        if how == "mean":
            received = received / ops.maximum(_degrees(graphs), 1)[:, None]
        return graphs.with_vertices(self.update(vertices, received))


class Kipf(Weighted):
    """Graph convolution: the sum of the neighbors' `x @ weight`, each over the root of the two degrees' product.

    A vertex hears itself only through a self-loop, which `GraphData` can add.
    """

    def __init__(
        self,
        width: int,
        activation: Activation = None,
        *,
        bias: bool = False,
        initializer: InitializerLike | None = None,
    ) -> None:
        super().__init__(width, activation, bias=bias, initializer=initializer)

    def __call__(self, graphs: Graphs) -> Graphs:
        graphs = _checked(graphs, "Kipf")
        x, edges, shared = graphs._vertices, (graphs._sources, graphs._targets), graphs._shared
        if "kipf" not in shared:
            degrees = _degrees(graphs)
            scale = ops.where(ops.greater(degrees, 0), 1 / ops.sqrt(degrees), 0)
            shared["kipf"] = ops.take(scale, edges[0]) * ops.take(scale, edges[1])
        weight = self.variable("weight", (x.shape[1], self.width), self.initializer)
        # The two products commute, so the sparse one gets the narrower features.
        if weight.static_shape[0] <= self.width:
            y = propagate(x, *edges, shared["kipf"]) @ weight
        else:
            y = propagate(x @ weight, *edges, shared["kipf"])
        return activated(self.activation, graphs.with_vertices(self._biased(y)))


class Duvenaud(Module):
    """A learnt fingerprint: `outputs` numbers for each graph, summed over its vertices and over `steps` rounds.

    In each round a vertex takes the mean of its neighbors' features and of its edges', and multiplies it by the matrix
    for its degree, clamped to `degrees`. `width` is one number, or one for each round.
    """

    def __init__(
        self,
        width: int | Sequence[int],
        outputs: int,
        steps: int | None = None,
        *,
        degrees: tuple[int, int] = (1, 4),
        activation: Activation = sigmoid,
        readout: Activation = softmax,
        initializer: InitializerLike | None = None,
    ) -> None:
        widths = list(width) if isinstance(width, Sequence) else [width] * (1 if steps is None else steps)
        require(len(widths) > 0 and steps in (None, len(widths)), f"Duvenaud cannot take {steps} steps of {width}")
        require(0 <= degrees[0] <= degrees[1], f"degrees must be the least and the most, not {degrees}")
        self.widths = [positive(width, "a width of Duvenaud") for width in widths]
        self.outputs, self.degrees = positive(outputs, "the outputs of Duvenaud"), degrees
        self.activation, self.readout = activation, readout
        self.initializer = default_initializer(activation) if initializer is None else initializer

    def __call__(self, graphs: Graphs) -> Output:
        graphs, (least, most) = _checked(graphs, "Duvenaud"), self.degrees
        degrees, count, buckets = _degrees(graphs), graphs._owners.shape[0], most - least + 1
        bucket = ops.cast(ops.clip(degrees, least, most), "int64") - least
        chosen = ops.cast(ops.equal(bucket[:, None], ops.iota(buckets)), "float32") / ops.maximum(degrees, 1)[:, None]
        edges = graphs._edge_features
        from_edges = [_combined(edges, graphs._targets, count, "sum")] if edges.shape[1] != 0 else []
        total: Any = 0
        for step, width in enumerate(self.widths):
            heard = ops.concat([propagate(graphs._vertices, graphs._sources, graphs._targets), *from_edges], 1)
            depth = heard.shape[1]
            weight = self.variable(f"weight_{step}", (buckets, depth, width), self.initializer)
            spread = ops.reshape(chosen[:, :, None] * heard[:, None], (count, buckets * depth))
            graphs = graphs.with_vertices(spread @ ops.reshape(weight, (buckets * depth, width)))
            graphs = activated(self.activation, graphs)
            scores = graphs._vertices @ self.variable(f"readout_{step}", (width, self.outputs), self.initializer)
            total = total + activated(self.readout, graphs.with_vertices(scores))._vertices
        return sum_vertices(graphs.with_vertices(total))
