"""Products skip the padded tokens of a batch, if nothing can tell.

That holds in a classifier or a reranker: only the first token's result is read, and other tokens reach it only as keys
that the mask does not hide. A hidden key has no weight only if it is finite and cannot outweigh the mask, so the pass
first bounds every value from the weights alone.
"""

from __future__ import annotations

import math
from dataclasses import dataclass
from functools import cache

from ferrule import ops
from ferrule.ir import Graph, Node, Output, Size, TensorType
from ferrule.ir.node import originating
from ferrule.ir.sizes import hint, known_facts, product
from ferrule.ir.types import FLOAT32
from ferrule.ops.layers import HIDING, Gelu
from ferrule.ops.training import Swish
from ferrule.passes.queries import VIEWS, function_of, source_of, stored
from ferrule.passes.slicing import axes_above

# Squares and sums of such numbers are far from overflow, and scores far below a mask that hides.
LARGEST_VALUE, LARGEST_SCORE = 1e12, 1e24


@dataclass(frozen=True)
class LiveRowsProduct(ops.MatMul):
    """`x @ weights`, whose rows may be zeros where `live` is false. Only passes make it."""

    def infer(self, x: TensorType, live: TensorType, weights: TensorType) -> TensorType:  # type: ignore[override]
        return super().infer(x, weights)


def _token_axes(nodes: list[Node], mask: Output, batch: Size, tokens: Size) -> dict[Output, int | None]:
    """For a value of which only the first token and the visible ones are read, the axis of the tokens."""
    axes: dict[Output, int | None] = {}
    for node in reversed(nodes):
        op, wanted = node.op, dict[int, int]()
        own = axes.get(node.output()) if len(node.tensors) == 1 else None
        if isinstance(op, ops.Slice) and (op.start, op.count) == (0, 1) and op.axis > 0:
            wanted = {0: op.axis}
        elif isinstance(op, ops.Attention) and node.sources[3:] == [mask] and {x.rank for x in node.sources} == {4}:
            wanted = {1: 2, 2: 2} | ({0: 2} if own == 2 else {})
        elif own is not None:
            items = axes_above(node.output(), 0) or {}
            wanted = {
                n: axis for n, axis in (axes_above(node.output(), own) or {}).items() if batch == 1 or items.get(n) == 0
            }
        for number, source in enumerate(node.sources):
            fits = number in wanted and (source.shape[0], source.shape[wanted[number]]) == (batch, tokens)
            axis = wanted[number] if fits else None
            axes[source] = axis if axes.get(source, axis) == axis else None
    return axes


def _bounds(nodes: list[Node], mask: Output) -> dict[Output, float]:
    """For each value that is sure to be finite, a size that none of its elements passes."""
    found: dict[Output, float] = {}

    @cache
    def of(value: Output) -> float:
        if isinstance(value.op, ops.Constant) and value.dtype == FLOAT32:
            return float(max(stored(value).max(initial=0), -stored(value).min(initial=0)))
        return found.get(value, math.inf)

    for node in nodes:
        if len(node.tensors) != 1 or not node.sources or node.output().type.dtype != FLOAT32:
            continue
        op, value, function, bound = node.op, node.output(), function_of(node.output()), math.inf
        first = of(source_of(value))
        if (
            isinstance(op, (*VIEWS, ops.Gather, Gelu))
            or (isinstance(op, Swish) and not node.sources[1:])
            or function in ("negative", "absolute", "tanh")
        ):
            bound = first
        elif isinstance(op, ops.Concat) or function in ("add", "subtract", "maximum", "minimum"):
            bound = sum(map(of, node.sources))
        elif function == "multiply":
            bound = first * of(node.sources[1])
        elif function == "sigmoid" and first < math.inf:
            bound = 1
        elif isinstance(op, ops.MatMul) and isinstance(depth := source_of(value).shape[-1], int):
            bound = first * of(node.sources[1]) * depth
        elif isinstance(op, ops.Normalize) and op.epsilon > 1e-30 and first < math.inf:
            count = product(value.shape[axis] for axis in op.axes)
            bound = 2 * math.sqrt(count) if isinstance(count, int) else math.inf
        elif isinstance(op, ops.Attention) and node.sources[3:] == [mask]:
            scores = first * of(node.sources[1]) * hint(source_of(value).shape[-1]) * abs(op.scale)
            bound = of(node.sources[2]) if scores < LARGEST_SCORE else math.inf
        if bound < LARGEST_VALUE:
            found[value] = bound
    return found


def skip_padding(graph: Graph) -> None:
    nodes = graph.nodes()
    layers = [node for node in nodes if isinstance(node.op, ops.Attention) and len(node.sources) == 4]
    if not layers or (mask := layers[0].sources[3]).rank != 4 or mask.shape[1:3] != (1, 1) or mask.dtype != FLOAT32:
        return
    batch, tokens = layers[0].output().shape[0], layers[0].sources[1].shape[-2]
    axes = _token_axes(nodes, mask, batch, tokens)
    products = [node for node in nodes if type(node.op) is ops.MatMul and axes.get(node.output()) == 1]
    products = [
        x
        for x in products
        if x.output().rank == 3 and isinstance(x.sources[1].op, ops.Constant) and x.sources[1].rank == 2
    ]
    if not products or not _bounds(nodes, mask).keys() >= {node.output() for node in layers}:
        return
    # Where the mask hides every key or is not finite, every token counts, or the item's results are NaN anyway.
    rows = ops.reshape(mask, (mask.shape[0], mask.shape[-1]))
    is_hidden = ops.less(rows, HIDING) & ops.greater(ops.reduce_max(rows, 1, keep=True), -LARGEST_SCORE)
    with known_facts().recording(str(layers[0])):  # The attention has required as much.
        live = ~ops.broadcast_to(is_hidden, (batch, tokens)) | ops.equal(ops.iota(tokens), 0)
    for node in products:
        with originating(node.origins):
            skipping = LiveRowsProduct()(node.sources[0], live, node.sources[1])
        for reader in node.output().consumers:
            reader.node.connect(reader.index, skipping)
