"""Convolution and pooling on [batch, channels, *space] tensors with one or more spatial axes."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import groupby
from typing import Any

import numpy as np

from ferrule.ir import Array, Op, Output, Shape, Size, TensorType
from ferrule.ir.conditions import all_of, at_least
from ferrule.ir.sizes import ceil_divide, fixed, larger, smaller
from ferrule.ir.types import BOOL, STRING
from ferrule.ops.checks import common_dtype, common_size, require, require_natural
from ferrule.ops.composite import Composite, traced
from ferrule.ops.movement import (
    concat,
    full,
    move_axis,
    narrow,
    pad,
    reshape,
    slice_axis,
    transpose,
    unsqueeze,
    with_size,
)
from ferrule.ops.products import exact_product
from ferrule.ops.reduction import UFUNCS, accurate, neutral
from ferrule.ops.sources import Constant, as_ints


@dataclass(frozen=True)
class Windowed(Op):
    """How a window moves: for each spatial axis its step, the gap between taps, and the padding at both ends."""

    strides: tuple[int, ...]
    dilations: tuple[int, ...]
    before: Shape
    after: Shape

    def check_geometry(self, x: TensorType, window: Shape) -> None:
        lengths = {len(values) for values in (window, self.strides, self.dilations, self.before, self.after)}
        require(x.rank > 2 and lengths == {x.rank - 2}, "give a window size, stride and padding for each spatial axis")
        require(min(*self.strides, *self.dilations) > 0, "strides and dilations must be positive")
        require(all_of(*(at_least(size, 1) for size in window)), "the window is empty")
        require(x.dtype not in (BOOL, STRING), f"it is not defined on {x.dtype.name}")

    def output_space(self, x: TensorType, window: Shape) -> Shape:
        self.check_geometry(x, window)
        require_natural((*self.before, *self.after), "the padding")
        sizes = []
        for axis, size in enumerate(x.shape[2:]):
            padded, reach = size + self.before[axis] + self.after[axis], (window[axis] - 1) * self.dilations[axis] + 1
            sizes.append((padded - reach) // self.strides[axis] + 1)
            require(at_least(sizes[-1]), "a window of ", reach, " does not fit a padded axis of ", padded)
        return tuple(sizes)

    def taps(self, x: Array, window: Sequence[int], fill: Any) -> Iterator[tuple[tuple[int, ...], Array]]:
        """For each position in the window, what it sees at every position of the result."""
        space = as_ints(self.output_space(TensorType(x.dtype, x.shape), tuple(window)))
        widths = [(0, 0), (0, 0), *zip(as_ints(self.before), as_ints(self.after), strict=True)]
        padded = np.pad(x, widths, constant_values=np.array(fill, x.dtype))
        for tap in np.ndindex(*window):
            steps = zip(tap, self.dilations, self.strides, space, strict=True)
            yield tap, padded[:, :, *(slice(t * d, t * d + n * s, s) for t, d, s, n in steps)]


@dataclass(frozen=True)
class Conv(Windowed):
    """Cross-correlation with weights [out channels, in channels / groups, *window]."""

    groups: int = 1

    def infer(self, x: TensorType, weights: TensorType) -> TensorType:
        require(weights.rank == x.rank, "the input and the weights must have the same rank")
        space = self.output_space(x, weights.shape[2:])
        require(self.groups > 0, "there must be at least one group")
        common_size(x.shape[1], weights.shape[1] * self.groups, "the input's channels do not match the weights")
        common_size(weights.shape[0] % self.groups, 0, f"{self.groups} groups leave output channels over")
        return TensorType(common_dtype(x, weights), (x.shape[0], weights.shape[0], *space))

    def evaluate(self, x: Array, weights: Array) -> Array:
        shape = as_ints(self.infer(TensorType(x.dtype, x.shape), TensorType(x.dtype, weights.shape)).shape)
        grouped: Any = weights.reshape(self.groups, len(weights) // self.groups, *weights.shape[1:])
        pixels = int(np.prod(shape[2:]))
        with np.errstate(all="ignore"):
            total: Any = 0
            for tap, seen in self.taps(x, weights.shape[2:], 0):
                total = total + exact_product(
                    grouped[:, :, :, *tap], seen.reshape(len(x), self.groups, weights.shape[1], pixels)
                )
            return total.reshape(shape).astype(x.dtype)


@dataclass(frozen=True)
class Pool(Windowed):
    """The "maximum" or the sum ("add") of each window. Padding takes no part in either."""

    window: tuple[int, ...]
    combine: str

    def infer(self, x: TensorType) -> TensorType:
        require(self.combine in ("maximum", "add"), f"{self.combine!r} is neither 'maximum' nor 'add'")
        return TensorType(x.dtype, (*x.shape[:2], *self.output_space(x, self.window)))

    def evaluate(self, x: Array) -> Array:
        total = None
        with np.errstate(all="ignore"):
            for _, seen in self.taps(accurate(x), self.window, neutral(self.combine, x.dtype)):
                total = seen if total is None else UFUNCS[self.combine](total, seen)
            return np.asarray(total).astype(x.dtype)


@dataclass(frozen=True)
class ConvTranspose(Windowed, Composite):
    """The adjoint of `Conv`, with weights [in channels, out channels / groups, *window].

    `before` and `after` are cropped from the full result. Negative amounts extend it with zeros.
    """

    groups: int = 1

    def infer(self, x: TensorType, weights: TensorType) -> TensorType:
        require(weights.rank == x.rank, "the input and the weights must have the same rank")
        self.check_geometry(x, weights.shape[2:])
        require(self.groups > 0, "there must be at least one group")
        common_size(x.shape[1], weights.shape[0], "the input's channels do not match the weights")
        common_size(weights.shape[0] % self.groups, 0, f"{self.groups} groups leave input channels over")
        axes = zip(x.shape[2:], weights.shape[2:], self.strides, self.dilations, self.before, self.after, strict=True)
        space = [(n - 1) * stride + (k - 1) * gap + 1 - low - high for n, k, stride, gap, low, high in axes]
        require_natural(space, "the result")
        return TensorType(common_dtype(x, weights), (x.shape[0], weights.shape[1] * self.groups, *space))

    def decompose(self, x: Output, weights: Output) -> Output:
        # Results that are a stride apart use the same taps. So plain convolutions make a channel for each phase, and
        # interleaving those gives the result. No inserted zero is multiplied, since that would spread a NaN.
        shape = self.infer(TensorType(x.dtype, x.shape), TensorType(x.dtype, weights.shape)).shape
        rank, groups, width = x.rank - 2, self.groups, weights.shape[1]
        if isinstance(weights.op, Constant) and _spoils_padding(weights.op.value):
            return self._tap_by_tap(x, weights)
        if set(self.strides) == {1}:
            return self._with_unit_strides(x, weights)
        runs = list(map(_phase_runs, map(fixed, weights.shape[2:]), self.strides, self.dilations))
        for axis, (stride, dilation) in enumerate(zip(self.strides, self.dilations, strict=True), 2):
            weights = _spread(weights, axis, dilation, stride)
        taps = [fixed(size) // stride for size, stride in zip(weights.shape[2:], self.strides, strict=True)]
        inputs = weights.shape[0] // groups
        weights = reshape(weights, (groups, inputs, width, *_interleave(taps, self.strides)))
        weights = transpose(weights, (0, *range(4, 4 + 2 * rank, 2), 2, 1, *range(3, 3 + 2 * rank, 2)))
        space = [size + count - 1 for size, count in zip(x.shape[2:], taps, strict=True)]

        def phases_of(*chosen: tuple[range, range]) -> Output:
            if len(chosen) < rank:
                return concat([phases_of(*chosen, run) for run in runs[len(chosen)]], 2 + len(chosen))
            counts, used = [len(phases) for phases, _ in chosen], [used for _, used in chosen]
            sizes = (shape[0], groups, *counts, width, *space)
            if not all(used):
                return full(sizes, 0, x.dtype)
            part = weights
            for axis, (phases, own) in enumerate(chosen):
                part = narrow(part, 1 + axis, phases.start, len(phases))
                part = narrow(part, 3 + rank + axis, own[-1], len(own), -own.step)
            part = reshape(part, (groups * int(np.prod(counts)) * width, inputs, *map(len, used)))
            gaps, before = [own.step for own in used], [own[-1] for own in used]
            after = [count - 1 - own.start for count, own in zip(taps, used, strict=True)]
            return reshape(conv(x, part, dilations=gaps, before=before, after=after, groups=groups), sizes)

        phases = phases_of()
        order = _interleave(range(3 + rank, 3 + 2 * rank), range(2, 2 + rank))
        whole = [size * stride for size, stride in zip(space, self.strides, strict=True)]
        result = reshape(transpose(phases, (0, 1, 2 + rank, *order)), (*shape[:2], *whole))
        after = [want + low - have for want, low, have in zip(shape[2:], self.before, whole, strict=True)]
        return pad(result, (0, 0, *(-low for low in self.before)), (0, 0, *after))

    def evaluate(self, *arrays: Array) -> Array:
        define = self._tap_by_tap if _spoils_padding(arrays[1]) else self.decompose
        return traced(lambda x, weights: [define(x, weights)], arrays)(*arrays)[0]

    def _tap_by_tap(self, x: Output, weights: Output) -> Output:
        """Slower, but it pads no input. A weight that is not finite would turn those zeros into NaN."""
        window, none, parts = list(map(fixed, weights.shape[2:])), (0,) * (x.rank - 2), []
        for tap in np.ndindex(*window):
            one = weights[(slice(None), slice(None), *(slice(at, at + 1) for at in tap))]
            part = ConvTranspose(self.strides, self.dilations, none, none, self.groups)(x, one)
            before = [at * gap for at, gap in zip(tap, self.dilations, strict=True)]
            after = [(size - 1 - at) * gap for size, at, gap in zip(window, tap, self.dilations, strict=True)]
            parts.append(pad(part, (0, 0, *before), (0, 0, *after)))
        return pad(sum(parts[1:], parts[0]), *((0, 0, *(-n for n in crops)) for crops in (self.before, self.after)))

    def _with_unit_strides(self, x: Output, weights: Output) -> Output:
        """A convolution with the weights turned round, padded only as far as the result is kept."""
        (inputs, width, *window), groups = weights.shape, self.groups
        weights = move_axis(reshape(weights, (groups, inputs // groups, width, *window)), 1, 2)
        weights = reshape(weights, (groups * width, inputs // groups, *window))
        for axis in range(2, x.rank):
            weights = slice_axis(weights, axis, None, None, -1)
        reach = [(size - 1) * gap for size, gap in zip(window, self.dilations, strict=True)]
        borders = [[r - crop for r, crop in zip(reach, crops, strict=True)] for crops in (self.before, self.after)]
        before, after = ([larger(size, 0) for size in border] for border in borders)
        result = conv(x, weights, dilations=self.dilations, before=before, after=after, groups=groups)
        return pad(result, *((0, 0, *(smaller(size, 0) for size in border)) for border in borders))


def _spoils_padding(weights: Array) -> bool:
    return set(weights.shape[2:]) != {1} and not np.isfinite(weights).all()


def _interleave(first: Sequence[Any], second: Sequence[Any]) -> list[Any]:
    return [item for pair in zip(first, second, strict=True) for item in pair]


def _phase_runs(count: int, stride: int, dilation: int) -> list[tuple[range, range]]:
    """Neighbouring phases of one axis that read the same inputs, and how far back those inputs lie."""
    reads: list[list[int]] = [[] for _ in range(stride)]
    for tap in range(count):
        reads[tap * dilation % stride].append(tap * dilation // stride)
    runs = []
    for back, group in groupby(range(stride), reads.__getitem__):
        phases, step = list(group), back[1] - back[0] if back[1:] else 1
        runs.append((range(phases[0], phases[-1] + 1), range(back[0], back[-1] + 1, step) if back else range(0)))
    return runs


def _spread(weights: Output, axis: int, dilation: int, multiple: int) -> Output:
    """Write out a dilation as zeros between the taps, then pad the axis to a whole `multiple`."""
    count, none = fixed(weights.shape[axis]), (0,) * weights.rank
    spaced = pad(unsqueeze(weights, axis + 1), (*none, 0), with_size((*none, 0), axis + 1, dilation - 1))
    spaced = reshape(spaced, with_size(weights.shape, axis, count * dilation))
    length = ceil_divide((count - 1) * dilation + 1, multiple) * multiple
    return pad(spaced, none, with_size(none, axis, length - count * dilation))


Steps = int | Sequence[int]
Padding = Size | Sequence[Size]


def _geometry(x: Output, *settings: Any) -> list[tuple[Any, ...]]:
    return [tuple(value) if isinstance(value, Sequence) else (value,) * (x.rank - 2) for value in settings]


def conv(
    x: Output,
    weights: Output,
    *,
    strides: Steps = 1,
    dilations: Steps = 1,
    before: Padding = 0,
    after: Padding = 0,
    groups: int = 1,
) -> Output:
    """Convolve `x` [batch, channels, *space] with `weights` [out channels, channels / groups, *window].

    The window is not flipped. `before` and `after` pad each spatial axis with zeros.
    """
    steps, gaps, low, high = _geometry(x, strides, dilations, before, after)
    return Conv(steps, gaps, low, high, groups)(x, weights)


def conv_transpose(
    x: Output,
    weights: Output,
    *,
    strides: Steps = 1,
    dilations: Steps = 1,
    before: Padding = 0,
    after: Padding = 0,
    groups: int = 1,
) -> Output:
    """The transposed convolution of `x` with `weights` [channels, out channels / groups, *window].

    `before` and `after` are cropped from each spatial axis of the full result.
    """
    steps, gaps, low, high = _geometry(x, strides, dilations, before, after)
    return ConvTranspose(steps, gaps, low, high, groups)(x, weights)


def pool(
    combine: str,
    x: Output,
    window: Steps,
    *,
    strides: Steps = 1,
    dilations: Steps = 1,
    before: Padding = 0,
    after: Padding = 0,
) -> Output:
    """The "maximum" or the sum ("add") of each window of `x` [batch, channels, *space].

    `before` and `after` pad each spatial axis, and the padding takes no part in the result.
    """
    steps, gaps, low, high, sizes = _geometry(x, strides, dilations, before, after, window)
    return Pool(steps, gaps, low, high, sizes, combine)(x)
