"""Running the float model on samples, to find the range of each tensor that will be bytes."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from ferrule.errors import FeedError
from ferrule.ir import Array
from ferrule.quantization.layers import Layer, layers_in, stored_shortcuts
from ferrule.quantization.measuring import results_of
from ferrule.quantization.model import Model, is_op, readers_in
from ferrule.quantization.settings import Settings

_BINS = 4096
# Channels are evened out only where that cuts the power of the rounding noise to this share.
_WORTHWHILE = 0.8
# A channel that the samples hardly woke may be larger later, so none is taken for less than this share of the largest.
_QUIETEST = 1 / 64
# Fewer values than this say too little about the range of one channel.
_ENOUGH_VALUES = 512


@dataclass(frozen=True, eq=False)
class Range:
    """What a tensor's bytes must cover, once it is multiplied by a factor for each channel."""

    low: float
    high: float
    # The mean of each channel, before the factors.
    means: Array | None = None
    factors: Array | None = None
    # The pixels or tokens in a sample.
    rows: float = 1


class _Channels:
    """Running statistics for each channel of one tensor."""

    def __init__(self) -> None:
        self.count = 0
        self.low: Any = 0
        self.high: Any = 0
        self.sums: Any = 0
        self.squares: Any = 0

    def add(self, x: Array, axis: int) -> None:
        others = tuple(other for other in range(x.ndim) if other != axis % x.ndim)
        self.count += x.size // x.shape[axis]
        self.low, self.high = np.minimum(self.low, x.min(others)), np.maximum(self.high, x.max(others))
        self.sums = self.sums + x.sum(others, np.float64)
        self.squares = self.squares + np.square(x, dtype=np.float64).sum(others)

    def ends(self, factors: Array | None) -> tuple[float, float]:
        low, high = (ends if factors is None else ends * factors.ravel() for ends in (self.low, self.high))
        return float(low.min()), float(high.max())


def calibrate(
    model: Model, samples: Sequence[Mapping[str, Any]], settings: Settings, threads: int | None = None
) -> dict[str, Range]:
    """A tensor that was always empty or zero gets no range, since the samples say nothing about it."""
    if not samples:
        raise FeedError("static quantisation has no samples to calibrate on; give some, or choose the dynamic mode")
    graph = model.proto.graph
    layers = [layer for layer in layers_in(model, graph) if layer.op_type != "Gather"]
    users: dict[str, list[Layer]] = {name: [] for name in stored_shortcuts(graph, layers)}
    for layer in layers:
        users.setdefault(layer.x, []).append(layer)
    if not users:
        return {}
    axes = {name: found[0].channel_axis if found else 1 for name, found in users.items()}
    program = model.compile(threads, list(users))

    def tensors() -> Iterator[tuple[str, Array]]:
        for results in results_of(program, samples):
            yield from ((name, x) for name, x in results.items() if x.size)

    statistics = {name: _Channels() for name in users}
    for name, x in tensors():
        statistics[name].add(x, axes[name])
        if not np.isfinite(statistics[name].sums).all():
            raise FeedError(f"a sample makes {name!r} infinite or NaN, which has no range; leave that sample out")

    # What follows a ReLU or a pool passes from one integer convolution to the next as it is, shortcuts included.
    chained = {node.output[0] for node in graph.node if is_op(node, "Relu", "MaxPool")}
    readers, ranges = readers_in(graph), {}
    for name, seen in statistics.items():
        if np.any(seen.low != seen.high):
            is_uniform = all(user.channel_axis == axes[name] for user in users[name])
            is_own = axes[name] == -1 or (name not in chained and len(readers[name]) == len(users[name]))
            factors = _even_factors(seen, users[name]) if settings.per_channel and is_uniform and is_own else None
            means = seen.sums / seen.count if is_uniform else None
            ranges[name] = Range(*seen.ends(factors), means, factors, seen.count / len(samples))
    if settings.calibration == "minmax":
        return ranges

    counts = {name: np.zeros(_BINS) for name in ranges}
    for name, x in tensors():
        if name in ranges:
            counts[name] += _histogram(x, ranges[name])
    return {name: _clipped(found, counts[name], settings) for name, found in ranges.items()}


def _even_factors(seen: _Channels, users: list[Layer]) -> Array | None:
    """Factors that move some of the spread between channels into the weights, as in SmoothQuant, if that helps."""
    if seen.count < _ENOUGH_VALUES or any(user.groups > 1 for user in users):
        return None
    cubes = [np.abs(user.weights).reshape(*user.weights.shape[:2], -1) for user in users]
    powers = np.sum([np.square(cube).sum((0, 2), np.float64) for cube in cubes], 0)
    if not powers.any():
        return None

    def noise(factors: Array) -> float:
        low, high = seen.ends(factors)
        from_input = ((high - low) / 255) ** 2 * (powers / factors**2).sum()
        steps = sum(
            cube.shape[2] * np.square((cube.max(2) / factors).max(1) / 127, dtype=float).sum() for cube in cubes
        )
        return from_input + steps * (seen.squares / seen.count * factors**2).sum()

    norms, sizes = (np.maximum(v / v.max(), _QUIETEST) for v in (np.sqrt(powers), np.maximum(-seen.low, seen.high)))
    factors = np.sqrt(norms / sizes).astype(np.float32)
    if not noise(factors) < _WORTHWHILE * noise(np.ones_like(factors)):
        return None
    return factors.reshape(-1, *[1] * (users[0].weights.ndim - 2))


def _histogram(x: Array, whole: Range) -> Array:
    """Zeros are left out: they are exact in any range."""
    x = (x if whole.factors is None else x * whole.factors).ravel("K")
    places = (x[x != 0] - whole.low) / (whole.high - whole.low) * _BINS
    return np.bincount(np.clip(places.astype(np.int32), 0, _BINS - 1), minlength=_BINS)


def _clipped(whole: Range, counts: Array, settings: Settings) -> Range:
    edges = np.linspace(whole.low, whole.high, _BINS + 1)
    if settings.calibration == "percentile":
        tail = counts.sum() * (100 - settings.percentile) / 100
        first, last = (int(np.searchsorted(side.cumsum(), tail, "right")) for side in (counts, counts[::-1]))
        return replace(whole, low=min(float(edges[first]), 0), high=max(float(edges[_BINS - last]), 0))
    centres, shares = (edges[1:] + edges[:-1]) / 2, np.linspace(1, 1 / 64, 127)[:, None]
    lows, highs = whole.low * shares, whole.high * shares
    below, above = np.maximum(lows - centres, 0) ** 2 @ counts, np.maximum(centres - highs, 0) ** 2 @ counts
    errors = below[:, None] + above + counts.sum() * ((highs.T - lows) / 255) ** 2 / 12
    low, high = np.unravel_index(errors.argmin(), errors.shape)
    return replace(whole, low=lows[low].item(), high=highs[high].item())
