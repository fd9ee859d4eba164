"""Folding what stands between a layer and its weights, or between one layer and the next."""

from __future__ import annotations

from typing import Any

import numpy as np
from onnx import GraphProto, NodeProto

from ferrule.ir import Array
from ferrule.quantization.model import Model, Names, attribute, graphs_in, is_op, readers_in, refill
from ferrule.quantization.reading import read


def prepare(source: Any) -> Model:
    """A model that computes the same in floating point, with constant weights and no batch norms after convolutions."""
    model = read(source)
    names = Names(model)
    _fold_views(model, model.proto.graph, {}, names)
    for graph in list(graphs_in(model.proto.graph))[::-1]:
        _fold_into_convolutions(model, graph, names)
    model.prune()
    return model


def _fold_views(model: Model, graph: GraphProto, folded: dict[str, str], names: Names) -> None:
    """Exporters share equal weights through `Identity`, tie them through `Transpose`, and `Reshape` a bias."""
    for node in graph.node:
        refill(node.input, (folded.get(name, name) for name in node.input))
        for found in node.attribute:
            if found.HasField("g"):
                _fold_views(model, found.g, dict(folded), names)
        if not is_op(node, "Identity", "Transpose", "Reshape") or any(n not in model.arrays for n in node.input):
            continue
        array, *shape = (model.arrays[name] for name in node.input)
        if node.op_type == "Identity":
            folded[node.output[0]] = node.input[0]
        elif node.op_type == "Transpose" or (shape and shape[0].all()):
            name = folded[node.output[0]] = names.new(node.output[0])
            model.arrays[name] = array.reshape(shape[0]) if shape else array.transpose(attribute(node, "perm", None))


def _fold_into_convolutions(model: Model, graph: GraphProto, names: Names) -> None:
    readers, own = readers_in(graph), {node.name for node in graph.node}
    absorbed = set()
    for conv in graph.node:
        if not is_op(conv, "Conv") or any(name not in model.arrays for name in filter(None, conv.input[1:])):
            continue
        weights, *bias = (model.arrays[name] for name in filter(None, conv.input[1:]))
        while weights.dtype == np.float32 and len(after := readers.get(conv.output[0], [])) == 1:
            node = after[0]
            if node is None or node.name not in own or (step := _affine(model, node, conv.output[0], weights)) is None:
                break
            factors, shift = step
            with np.errstate(all="ignore"):
                scaled = weights * factors.astype(np.float32).reshape(-1, *[1] * (weights.ndim - 1))
                shift = (shift + (bias[0] * factors if bias else 0)).astype(np.float32)
            if not (np.isfinite(scaled).all() and np.isfinite(shift).all()):
                break
            weights, bias = scaled, [shift]
            refill(conv.input, [conv.input[0], names.new(f"{conv.name}_weights"), names.new(f"{conv.name}_bias")])
            model.arrays.update(zip(conv.input[1:], (weights, shift), strict=True))
            conv.output[0] = node.output[0]
            absorbed.add(node.name)
    refill(graph.node, (node for node in graph.node if node.name not in absorbed))


def _affine(model: Model, node: NodeProto, x: str, weights: Array) -> tuple[Array, Array] | None:
    """The factor and the shift for each channel, if that is all that `node` does to `x`."""
    others = [name for name in node.input if name != x]
    if not is_op(node, "BatchNormalization", "Mul", "Add") or any(name not in model.arrays for name in others):
        return None
    constants, channels = [model.arrays[name].astype(np.float64) for name in others], len(weights)
    if node.op_type == "BatchNormalization":
        is_plain = len(node.output) == 1 and not attribute(node, "training_mode", 0) and node.input[0] == x
        if not is_plain or any(constant.shape != (channels,) for constant in constants):
            return None
        scale, shift, mean, variance = constants
        with np.errstate(all="ignore"):
            factors = scale / np.sqrt(variance + attribute(node, "epsilon", 1e-5))
            return factors, shift - mean * factors
    shape = (1,) * (weights.ndim - constants[0].ndim) + constants[0].shape
    if node.attribute or len(shape) != weights.ndim or shape[1] not in (1, channels) or constants[0].size != shape[1]:
        return None
    values = np.broadcast_to(constants[0].ravel(), channels)
    return (values, np.zeros(channels)) if node.op_type == "Mul" else (np.ones(channels), values)
