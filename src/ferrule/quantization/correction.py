"""Measuring the mean error that reaches a model's last quantised layers, so that their biases can take it back."""

from __future__ import annotations

from collections.abc import Mapping, Sequence

import numpy as np

from ferrule.ir import Array
from ferrule.quantization.layers import Layer, layers_in
from ferrule.quantization.measuring import Feeds, results_of
from ferrule.quantization.model import Model

# With fewer samples, a mean error cannot be told from noise.
_LEAST_SAMPLES = 4


def output_shifts(
    original: Model, quantized: Model, forms: Mapping[str, str], samples: Sequence[Feeds], threads: int | None
) -> dict[str, Array]:
    """What to add to each channel of those layers, by name. None feeds another, so no error is corrected twice."""
    layers = [layer for layer in _last_layers(original, forms) if forms[layer.name] == "static"]
    if not layers or len(samples) < _LEAST_SAMPLES:
        return {}
    outputs = [layer.output for layer in layers]
    runs = (results_of(model.compile(threads, outputs), samples) for model in (original, quantized))
    means: dict[Layer, list[Array]] = {layer: [] for layer in layers}
    for exact, rounded in zip(*runs, strict=True):
        for layer, found in means.items():
            wanted, got = exact[layer.output], rounded[layer.output]
            if wanted.size and wanted.shape == got.shape and np.isfinite(errors := wanted - got).all():
                found.append(np.moveaxis(errors, layer.channel_axis, -1).reshape(-1, len(layer.weights)).mean(0, float))
    return {
        layer.name: _trusted_mean(np.array(found)) for layer, found in means.items() if len(found) >= _LEAST_SAMPLES
    }


def _last_layers(model: Model, forms: Mapping[str, str]) -> list[Layer]:
    graph, feeding = model.proto.graph, set[str]()
    for node in reversed(graph.node):
        if node.name in forms or feeding.intersection(node.output):
            feeding.update(node.input)
    return [layer for layer in layers_in(model, graph) if layer.name in forms and layer.output not in feeding]


def _trusted_mean(errors: Array) -> Array:
    """The mean over the samples, less the share of it that their noise explains (the James-Stein estimate)."""
    mean = errors.mean(0)
    noise, power = errors.var(0, ddof=1).sum() / len(errors), np.square(mean).sum()
    return mean * (1 - noise / power if power > noise else 0)
