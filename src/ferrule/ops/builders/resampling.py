"""Resizing. Each axis is resampled alone, by gathers at positions computed from a count."""

from __future__ import annotations

import functools
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from ferrule import ops
from ferrule.ir import Output, Size
from ferrule.ir.sizes import Expression, ceil_divide, larger
from ferrule.ir.types import FLOAT32, FLOAT64, INT64, highest, is_float, lowest
from ferrule.ops.builders.arguments import as_real, counted, distinct_axes
from ferrule.ops.builders.coordinates import cubic_weight, inside, neighbors
from ferrule.ops.checks import require, require_natural
from ferrule.ops.elementwise import as_value, relaxed_cast
from ferrule.ops.known import constant_scalar, settle
from ferrule.ops.movement import along_axis

CROP = "tf_crop_and_resize"
_CENTERED = ("half_pixel", "half_pixel_symmetric", "pytorch_half_pixel")
TRANSFORMS = (*_CENTERED, "align_corners", "asymmetric", "tf_half_pixel_for_nn", CROP)
ROUNDINGS = ("round_prefer_floor", "round_prefer_ceil", "floor", "ceil")
# A position from a float32 scale such as 2/7 misses a tie by about this much.
_TIE_TOLERANCE = 1e-6


def _rounded(at: Output, rounding: str) -> Output:
    if rounding in ("floor", "ceil"):
        return ops.floor(at) if rounding == "floor" else ops.ceil(at)
    below, slack = ops.floor(at), _TIE_TOLERANCE if at.dtype == FLOAT32 else 0
    if rounding == "round_prefer_ceil":
        return ops.where(ops.less(at - below, 0.5 - slack), below, below + 1)
    return ops.where(ops.less_equal(at - below, 0.5 + slack), below, below + 1)


@dataclass(frozen=True)
class Stretch:
    """One axis going from `old` to `new` elements. Without a `scale`, the scale is exactly their ratio."""

    axis: int
    old: Size
    new: Size
    scale: Output | None = None

    @property
    def whole_factor(self) -> int | None:
        if self.scale is not None:
            factor = constant_scalar(settle(self.scale))
            return int(factor) if factor is not None and factor % 1 == 0 else None
        if isinstance(self.old, int) and isinstance(self.new, int) and self.old and self.new % self.old == 0:
            return self.new // self.old or None
        return None

    @property
    def ratio(self) -> tuple[Output, Output]:
        """The scale as a divisor and a multiplier of positions.

        One float64 division of whole numbers is exact on ties. A given scale is a float32 and is used as one, since
        that is how 0.6 comes to mean three fifths.
        """
        if self.scale is not None:
            return self.scale, ops.constant(1, FLOAT32)
        return as_value(self.new, FLOAT64), as_value(self.old, FLOAT64)

    def take(self, x: Output, index: Output) -> Output:
        return ops.take(x, ops.clip(index, 0, self.old - 1), self.axis)


@dataclass(frozen=True)
class Resampling:
    """How values are made, whatever the sizes."""

    mode: str
    transform: str
    rounding: str
    cubic_coefficient: float = -0.75
    exclude_outside: bool = False
    antialias: bool = False
    extrapolation: float = 0.0

    def source_positions(self, stretch: Stretch, region: tuple[Output, Output] | None) -> Output:
        """Where in the input each element of the result lies."""
        divisor, multiplier = stretch.ratio
        dtype = divisor.dtype if region is None else FLOAT32
        steps, old, new = (
            ops.cast(ops.iota(stretch.new), dtype),
            *(as_value(n, dtype) for n in (stretch.old, stretch.new)),
        )
        if region is not None:
            start, end = region
            spread = start * (old - 1) + steps * (end - start) * (old - 1) / ops.maximum(new - 1, 1)
            return ops.where(ops.greater(new, 1), spread, (start + end) * 0.5 * (old - 1))
        if self.transform == "align_corners":
            return steps * (old - 1) / ops.maximum(new - 1, 1)
        if self.transform == "asymmetric":
            return steps * multiplier / divisor
        centers = (steps + 0.5) * multiplier / divisor
        if self.transform == "tf_half_pixel_for_nn":
            return centers
        if self.transform == "half_pixel_symmetric" and stretch.scale is not None:
            centers = centers + old / 2 * (1 - new / (stretch.scale * old))
        if self.transform == "pytorch_half_pixel":
            return ops.where(ops.greater(new, 1), centers - 0.5, 0)
        return centers - 0.5

    def nearest(self, x: Output, stretch: Stretch, at: Output) -> Output:
        repeats = self.transform == "asymmetric" and self.rounding == "floor"
        repeats |= self.transform in _CENTERED and self.rounding.startswith("round")
        if repeats and (factor := stretch.whole_factor):
            return ops.take(x, ops.divide(ops.iota(stretch.new), factor), stretch.axis)
        rounding = self.rounding
        if rounding == "by_direction":
            divisor, multiplier = stretch.ratio
            at, rounding = ops.where(ops.less(divisor, multiplier), ops.ceil(at), at), "floor"
        return stretch.take(x, ops.cast(_rounded(at, rounding), INT64))

    def interpolate(self, x: Output, stretch: Stretch, at: Output) -> Output:
        taps = neighbors(at, self.mode, self.cubic_coefficient)
        if self.exclude_outside:
            taps = [(index, ops.where(inside([index], [stretch.old]), weight, 0)) for index, weight in taps]
            total = functools.reduce(ops.add, [weight for _, weight in taps])
            taps = [(index, weight / total) for index, weight in taps]
        terms = (
            stretch.take(x, index) * along_axis(ops.cast(weight, x.dtype), stretch.axis, x.rank)
            for index, weight in taps
        )
        return functools.reduce(ops.add, terms)

    def filter(self, x: Output, stretch: Stretch, at: Output) -> Output:
        """Interpolate with a kernel that widens as the axis shrinks, so that the taps are an axis of their own."""
        radius, (divisor, multiplier) = 1 if self.mode == "linear" else 2, stretch.ratio
        # The new size may have been rounded up by a half, and a tap too many only gets no weight.
        reach = larger(ceil_divide(2 * radius * stretch.old, larger(2 * stretch.new - 1, 1)), radius)
        index = ops.cast(ops.floor(at), INT64)[:, None] + (ops.iota(2 * reach) - (reach - 1))
        narrowing = ops.cast(ops.minimum(divisor / multiplier, 1), at.dtype)
        distance = ops.cast(abs(at[:, None] - ops.cast(index, at.dtype)) * narrowing, x.dtype)
        weights = ops.relu(1 - distance) if self.mode == "linear" else cubic_weight(distance, self.cubic_coefficient)
        if self.exclude_outside:
            weights = ops.where(inside([index], [stretch.old]), weights, 0)
        weights = weights / ops.reduce_sum(weights, 1, keep=True)
        weights = ops.reshape(weights, (*weights.shape, *(1,) * (x.rank - stretch.axis - 1)))
        return ops.reduce_sum(ops.where(ops.equal(weights, 0), 0, stretch.take(x, index) * weights), stretch.axis + 1)

    def apply(self, x: Output, stretches: Sequence[Stretch], regions: Output | None = None) -> Output:
        """`regions` is [2, len(stretches)]: where each crop starts and ends."""
        require_natural([stretch.new for stretch in stretches], "the result")
        y = x if self.mode == "nearest" or not stretches else as_real(x)
        resample = self.nearest if self.mode == "nearest" else self.filter if self.antialias else self.interpolate
        outside = []
        for index, stretch in enumerate(stretches):
            at = self.source_positions(stretch, None if regions is None else (regions[0, index], regions[1, index]))
            y = resample(y, stretch, at)
            if regions is not None:
                outside.append(along_axis(ops.less(at, 0) | ops.greater(at, stretch.old - 1), stretch.axis, x.rank))
        if outside:
            y = ops.where(
                functools.reduce(ops.bitwise_or, outside), ops.cast(ops.constant(self.extrapolation), y.dtype), y
            )
        if y.dtype != x.dtype and not is_float(x.dtype):
            y = ops.clip(ops.round(y), lowest(x.dtype), highest(x.dtype))
        return relaxed_cast(y, x.dtype)


def resize(
    x: Output,
    sizes: Sequence[Size],
    mode: str = "linear",
    *,
    axes: Sequence[int] | None = None,
    antialias: bool = False,
    align_corners: bool = False,
) -> Output:
    """`x` with these `sizes` on `axes`, by default the last ones. `mode` is "nearest", "linear" or "cubic".

    Values are those of PyTorch's `interpolate`, with "nearest" as its "nearest-exact". With `antialias` they are
    Pillow's, which averages when it shrinks. Integers are rounded and kept in range.
    """
    require(mode in ("nearest", "linear", "cubic"), f"the mode is {mode!r}; use 'nearest', 'linear' or 'cubic'")
    require(not (antialias and align_corners), "antialias cannot be combined with align_corners; leave one out")
    require(all(isinstance(n, int | np.integer | Expression) for n in sizes), "sizes must be integers or axes' sizes")
    chosen = distinct_axes(range(-len(sizes), 0) if axes is None else axes, x.rank)
    stretches = [
        Stretch(axis, x.shape[axis], size if isinstance(size, Expression) else int(size))
        for axis, size in zip(chosen, counted("sizes", sizes, len(chosen)), strict=True)
        if size != x.shape[axis]
    ]
    transform = "align_corners" if align_corners else "half_pixel"
    resampling = Resampling(mode, transform, "round_prefer_ceil", -0.5 if antialias else -0.75, antialias, antialias)
    return resampling.apply(x, stretches)
