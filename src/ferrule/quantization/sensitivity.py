"""Finding the layers that hurt most, and how many of them must stay in float."""

from __future__ import annotations

import math
from bisect import bisect_left
from collections.abc import Collection, Iterator, Mapping, Sequence

import numpy as np
from onnx import helper

from ferrule.quantization.calibration import Range
from ferrule.quantization.conversion import convert
from ferrule.quantization.layers import all_layers, layers_in
from ferrule.quantization.measuring import Feeds, error_of, results_of
from ferrule.quantization.model import Model, Names
from ferrule.quantization.settings import Settings

# Every layer costs a run on each of these, so there are not many.
_SAMPLES_FOR_A_LAYER = 16
# Layers that were chosen on some samples do worse on others, so the search aims at most at this share of the limit.
_MARGIN = 0.85


class Sensitivity:
    """One program in which inputs say which layers are quantised, so that a trial costs runs and no compiling."""

    def __init__(
        self,
        model: Model,
        settings: Settings,
        ranges: Mapping[str, Range],
        samples: Sequence[Feeds],
        expected: Sequence[Feeds],
        threads: int | None,
    ) -> None:
        self._samples, self._expected = samples, expected
        self._switches: dict[str, str] = {}
        switched, _ = convert(model, settings, ranges, self._switches)
        names, graph = Names(switched), switched.proto.graph
        # A product saves time for each of its results. The other forms save bytes, once.
        products = [layer for layer in layers_in(model, model.proto.graph) if layer.op_type != "Gather"]
        counted = {p: names.new("size") for p in products if p.name in self._switches and settings.mode != "weights"}
        graph.node.extend(helper.make_node("Size", [layer.output], [name]) for layer, name in counted.items())
        self._program = switched.compile(threads, [*expected[0], *counted.values()])
        sizes = self._program.run({**samples[0], **self._flags(())})
        gains = {layer.name: layer.weights.size for layer in all_layers(model)}
        gains |= {layer.name: max(int(sizes[name]), 1) * layer.depth for layer, name in counted.items()}

        stride = -(-len(samples) // _SAMPLES_FOR_A_LAYER)
        self.errors = {name: error_of(self._results([name], stride), expected[::stride]) for name in self._switches}
        # Independent errors add as squares.
        self.worst_first = sorted(self.errors, key=lambda name: -(self.errors[name] ** 2) / gains[name])

    def count_for(self, limit: float) -> int:
        """How many of `worst_first` must stay in float for the rest to keep within `limit`, on other samples too."""
        order = self.worst_first
        return bisect_left(range(len(order)), True, key=lambda count: self._likely_error(order[count:]) <= limit)

    def _likely_error(self, quantized: Collection[str]) -> float:
        """With room for two standard errors of the difference from as many new samples."""
        results = list(self._results(quantized))
        error = error_of(results, self._expected)
        squares = np.square([error_of([ours], [exact]) for ours, exact in zip(results, self._expected, strict=True)])
        squares = squares[np.isfinite(squares)]
        spread = squares.std(ddof=1) / squares.mean() if len(squares) > 1 and squares.any() else 0
        return error * max(math.sqrt(1 + 2 * spread * math.sqrt(2 / len(results))), 1 / _MARGIN)

    def _flags(self, quantized: Collection[str]) -> Feeds:
        return {switch: np.array(name in quantized) for name, switch in self._switches.items()}

    def _results(self, quantized: Collection[str], stride: int = 1) -> Iterator[Feeds]:
        flags = self._flags(set(quantized))
        return results_of(self._program, ({**feeds, **flags} for feeds in self._samples[::stride]))
