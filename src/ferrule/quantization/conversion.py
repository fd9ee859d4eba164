"""Putting quantised layers in the place of float ones."""

from __future__ import annotations

from collections.abc import Callable, Mapping

from onnx import GraphProto, NodeProto, TensorProto, helper

from ferrule.ir import Array
from ferrule.quantization.calibration import Range
from ferrule.quantization.dynamic import DynamicLayers
from ferrule.quantization.layers import Layer, layers_in, reason_for_float
from ferrule.quantization.model import Model, Names, refill, subgraphs
from ferrule.quantization.reading import with_opset
from ferrule.quantization.settings import Settings
from ferrule.quantization.static import StaticLayers
from ferrule.quantization.weights import write_blocks, write_table
from ferrule.quantization.writer import Writer

# The first opsets with DynamicQuantizeLinear, with a scale for each channel, and with one for each block.
_OPSETS = {"dynamic": 11, "static": 13, "weights": 21}


def convert(
    model: Model,
    settings: Settings,
    ranges: Mapping[str, Range],
    switches: dict[str, str] | None = None,
    shifts: Mapping[str, Array] | None = None,
) -> tuple[Model, dict[str, str]]:
    """The quantised model, and the form that each quantised layer took, by its name.

    With `switches`, every such layer stays in float as well, and a boolean input chooses between the two. The input's
    name is put there under the layer's. `shifts` are added to the biases of static layers.
    """
    model = with_opset(model, _OPSETS[settings.mode])
    names, main = Names(model), model.proto.graph
    forms: dict[str, str] = {}

    def rewrite(graph: GraphProto, ranges: Mapping[str, Range]) -> None:
        for node in graph.node:
            for inner in subgraphs(node):
                rewrite(inner, {})  # Calibration cannot see into it.
        layers = {layer.name: layer for layer in layers_in(model, graph) if not reason_for_float(layer, settings)}
        forms.update({name: _form(layer, settings, ranges) for name, layer in layers.items()})
        writer = Writer(model, names, settings)
        calibrated = [layer for name, layer in layers.items() if forms[name] == "static"]
        static = StaticLayers(writer, graph, calibrated, ranges, in_bytes=switches is None)
        writers: dict[str, Callable[[Layer], str]] = {
            "static": lambda layer: static.write(layer, (shifts or {}).get(layer.name)),
            "dynamic": DynamicLayers(writer).write,
            "weights": lambda layer: write_blocks(writer, layer),
            "table": lambda layer: write_table(writer, layer),
        }
        replaced = {node.name for layer in layers.values() for node in layer.nodes}
        for node in graph.node:
            writer.stem = node.name
            if (layer := layers.get(node.name)) is not None:
                result = writers[forms[layer.name]](layer)
                if switches is not None:
                    switches[layer.name] = _write_switch(writer, layer, result)
                writer.nodes[-1].output[0] = layer.output
            elif not node.name or node.name not in replaced:
                static.rewire(node)
                writer.nodes.append(node)
        refill(graph.node, writer.nodes)

    rewrite(main, ranges)
    main.input.extend(helper.make_tensor_value_info(name, TensorProto.BOOL, ()) for name in (switches or {}).values())
    model.prune()
    return model, forms


def _form(layer: Layer, settings: Settings, ranges: Mapping[str, Range]) -> str:
    if layer.op_type == "Gather":
        return "table"
    return "dynamic" if settings.mode == "static" and layer.x not in ranges else settings.mode


def _write_switch(writer: Writer, layer: Layer, quantized: str) -> str:
    for node in layer.nodes:
        writer.nodes.append(copy := NodeProto())
        copy.CopyFrom(node)
    exact = writer.nodes[-1].output[0] = writer.names.new(layer.output)
    writer.node("Where", switch := writer.names.new(f"{layer.name}_is_quantized"), quantized, exact)
    return switch
