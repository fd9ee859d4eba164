"""Finding the layers of a model, and judging which of them gain from being quantised."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass

import numpy as np
from onnx import GraphProto, NodeProto

from ferrule.ir import Array
from ferrule.quantization.model import Model, attribute, graphs_in, is_op, readers_in
from ferrule.quantization.settings import Settings

# With shorter sums or fewer outputs, rounding the input costs more than integer products save.
_LEAST_DEPTH = {"Conv": 32, "Gemm": 16, "MatMul": 16}
_LEAST_OUTPUTS = 4
# A table with fewer elements is too small to matter, and one with shorter rows is mostly scales.
_LEAST_TABLE, _LEAST_ROW = 4096, 16
# A layer is negligible below this share of an average layer's work, unless it has many weights.
_LEAST_SHARE, _FEW_WEIGHTS = 0.02, 1 << 16


@dataclass(frozen=True, eq=False)
class Layer:
    """A product with constant weights, with its bias, or a look-up in a constant table."""

    # The node itself, and the `Add` of a `MatMul`'s bias.
    nodes: tuple[NodeProto, ...]
    x: str
    # [outputs, inputs, *window], or a table's [rows, columns].
    weights: Array
    bias: Array | None = None

    @property
    def name(self) -> str:
        return self.nodes[0].name

    @property
    def op_type(self) -> str:
        return self.nodes[0].op_type

    @property
    def output(self) -> str:
        return self.nodes[-1].output[0]

    @property
    def groups(self) -> int:
        return attribute(self.nodes[0], "group", 1)

    @property
    def channel_axis(self) -> int:
        return 1 if self.op_type == "Conv" else -1

    @property
    def depth(self) -> int:
        """The number of terms in each sum."""
        return self.weights[0].size


def layers_in(model: Model, graph: GraphProto) -> list[Layer]:
    """Those with finite float32 weights, outside any subgraph of `graph`."""
    readers, own = readers_in(graph), {node.name for node in graph.node}
    layers = []
    for node in graph.node:
        if not is_op(node, "Conv", "Gemm", "MatMul", "Gather"):
            continue
        x, stored, *rest = node.input[::-1] if node.op_type == "Gather" else filter(None, node.input)
        weights = model.arrays.get(stored)
        if weights is None or weights.dtype != np.float32 or not weights.size or x in model.arrays:
            continue
        if (weights.ndim != 2 and node.op_type != "Conv") or attribute(node, "axis", 0) or attribute(node, "transA", 0):
            continue
        if node.op_type == "MatMul" or (node.op_type == "Gemm" and not attribute(node, "transB", 0)):
            weights = weights.T
        nodes: tuple[NodeProto, ...] = (node,)
        add, *others = readers.get(node.output[0], [None])
        if node.op_type == "MatMul" and add is not None and is_op(add, "Add") and add.name in own and not others:
            terms = [name for name in add.input if name in model.arrays and model.arrays[name].shape == (len(weights),)]
            nodes, rest = ((node, add), terms) if terms else (nodes, [])
        bias = model.arrays.get(rest[0]) if rest else None
        if rest:
            if bias is None or bias.shape not in ((), (1,), (1, 1), (len(weights),), (1, len(weights))):
                continue
            bias = np.broadcast_to(bias.ravel() * np.float32(attribute(node, "beta", 1)), len(weights))
        if (alpha := attribute(node, "alpha", 1)) != 1:
            weights = weights * np.float32(alpha)
        if np.isfinite(weights).all() and (bias is None or np.isfinite(bias).all()):
            layers.append(Layer(nodes, x, weights, bias))
    return layers


def all_layers(model: Model) -> list[Layer]:
    return [layer for graph in graphs_in(model.proto.graph) for layer in layers_in(model, graph)]


def reason_for_float(layer: Layer, settings: Settings) -> str | None:
    """Why a layer is not to be quantised, if it is not."""
    if layer.name in settings.exclude or (settings.include and layer.name not in settings.include):
        return "excluded"
    # ONNX Runtime's users name only MatMul, because its quantiser turns each Gemm into one.
    if settings.op_types and settings.op_types.isdisjoint([layer.op_type, layer.op_type.replace("Gemm", "MatMul")]):
        return "excluded"
    if layer.op_type == "Conv" and settings.mode == "weights":
        return "a convolution"
    if layer.name in settings.include:
        return None
    if layer.op_type == "Gather":
        return None if layer.weights.size >= _LEAST_TABLE and layer.depth >= _LEAST_ROW else "too small to gain"
    if layer.groups > 1 and layer.weights.shape[1] % 4:
        return "too few channels in a group"  # The dot-product instructions take four at a time.
    is_small = layer.depth < _LEAST_DEPTH[layer.op_type] or len(layer.weights) < _LEAST_OUTPUTS
    return "too small to gain" if is_small else None


def negligible(layers: list[Layer], rows: Mapping[str, float]) -> list[str]:
    """The layers with too little of the work and of the weights to be worth an error. `rows` is by input."""
    work = {layer: rows[layer.x] * layer.weights.size for layer in layers if layer.x in rows}
    least_work = _LEAST_SHARE * sum(work.values()) / max(len(work), 1)
    least_size = min(sum(layer.weights.size for layer in layers) / max(len(layers), 1), _FEW_WEIGHTS)
    return [layer.name for layer in work if work[layer] < least_work and layer.weights.size < least_size]


def joins(graph: GraphProto, layers: list[Layer]) -> list[NodeProto]:
    """The `Add` nodes that join the result of one of these convolutions with another tensor."""
    results = {layer.output for layer in layers if layer.op_type == "Conv"}
    return [node for node in graph.node if is_op(node, "Add") and results.intersection(node.input)]


def stored_shortcuts(graph: GraphProto, layers: list[Layer]) -> list[str]:
    """Where two convolutions are added, either result may have to wait in memory for the other, best as bytes."""
    results = {layer.output for layer in layers if layer.op_type == "Conv"}
    return [name for node in joins(graph, layers) if results.issuperset(node.input) for name in node.input]
