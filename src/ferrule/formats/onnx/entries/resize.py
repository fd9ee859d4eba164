"""Resize and Upsample. Each axis is resampled alone, by gathers at positions computed from a count."""

from __future__ import annotations

import functools
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from ferrule import ops
from ferrule.formats.onnx.registry import onnx_op
from ferrule.ir import Output, Size, Undecided
from ferrule.ir.conditions import assumed, equal_sizes
from ferrule.ir.sizes import ceil_divide, larger, same
from ferrule.ir.types import FLOAT32, FLOAT64, INT64, highest, is_float, lowest, open_type
from ferrule.ops.builders.arguments import Ints, as_real, counted, distinct_axes, one_of, shaped
from ferrule.ops.builders.coordinates import cubic_weight, inside, neighbors
from ferrule.ops.checks import require, require_natural
from ferrule.ops.dynamic import when_known
from ferrule.ops.elementwise import as_value, relaxed_cast
from ferrule.ops.known import constant_scalar, known, known_sizes, settle
from ferrule.ops.movement import along_axis
from ferrule.ops.sources import size_tensor

_CROP = "tf_crop_and_resize"
_CENTERED = ("half_pixel", "half_pixel_symmetric", "pytorch_half_pixel")
_TRANSFORMS = (*_CENTERED, "align_corners", "asymmetric", "tf_half_pixel_for_nn", _CROP)
_ROUNDINGS = ("round_prefer_floor", "round_prefer_ceil", "floor", "ceil")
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


def _resize_as_planned(
    resampling: Resampling, axes: Ints, x: Output, scales: Output, plan: Output, *regions: Output
) -> list[Output]:
    """`plan` holds the new sizes, then 1 for each axis whose scale is 1 and 0 for the others.

    An axis with that scale is left alone, which is not the same as resampling it if some element is not finite.
    """
    flags = known_sizes(plan[len(axes) :])
    sizes, is_spatial = known_sizes(plan[: len(axes)]), [axis >= x.rank - 2 for axis in axes]
    kept = [
        not assumed(equal_sizes(flag, 0), "a scale is 1") and same(flag, 1)
        if spatial
        else assumed(equal_sizes(flag, 1), "it scales a leading axis") or same(flag, 1)
        for flag, spatial in zip(flags, is_spatial, strict=True)
    ]
    stretches = [
        Stretch(axis, x.shape[axis], sizes[index], scales[index])
        for index, axis in enumerate(axes)
        if regions or not kept[index]
    ]
    return [resampling.apply(x, stretches, *regions)]


def _scaled_size(size: Size, scale: float) -> Size:
    """Sizes are scaled in float32. The algebra can follow that only where the product is exact."""
    require(0 < scale < np.inf, f"scales must be positive and finite, but one is {scale}")
    numerator, denominator = scale.as_integer_ratio()
    if numerator <= 256:
        return size * numerator // denominator
    if isinstance(size, int):
        return int(np.float32(size) * np.float32(scale))
    raise Undecided(f"{size} times {scale} is rounded at run time")


def _resize_by_scales(
    resampling: Resampling, x: Output, axes: Ints, scales: Output, regions: list[Output], rounded: bool = False
) -> Output:
    scales = shaped(ops.cast(scales, FLOAT32), (len(axes),), "scales")
    if not rounded and (values := known(scales)) is not None:
        try:
            stretches = [
                Stretch(axis, x.shape[axis], _scaled_size(x.shape[axis], float(scale)), ops.constant(scale))
                for axis, scale in zip(axes, values, strict=True)
                if regions or scale != 1
            ]
            return resampling.apply(x, stretches, *regions)
        except Undecided:
            pass
    exact = ops.cast(size_tensor([x.shape[axis] for axis in axes]), FLOAT32) * scales
    sizes = ops.cast(ops.floor(exact + 0.5 if rounded else exact), INT64)
    # A scale that is not positive becomes a negative size, which is refused.
    plan = ops.concat([ops.where(ops.greater(scales, 0), sizes, -1), ops.cast(ops.equal(scales, 1), INT64)])
    expand = functools.partial(_resize_as_planned, resampling, axes)
    return when_known("Resize", expand, [x, scales, plan, *regions], [open_type(x.dtype, x.rank)], [2])[0]


def _is_kept(x: Output, axis: int, size: Size) -> bool:
    """The batch and the channels hardly ever change, so it is worth an assumption to leave them alone."""
    if axis >= x.rank - 2:
        return size == x.shape[axis]
    return assumed(equal_sizes(size, x.shape[axis]), f"it resizes axis {axis}")


def _is_given(value: Output | None) -> bool:
    return value is not None and not (value.rank == 1 and same(value.shape[0], 0))


@onnx_op("Resize", since=11)
def resize(
    x: Output,
    roi: Output | None = None,
    scales: Output | None = None,
    sizes: Output | None = None,
    *,
    antialias: int = 0,
    axes: Ints = (),
    coordinate_transformation_mode: str = "half_pixel",
    cubic_coeff_a: float = -0.75,
    exclude_outside: int = 0,
    extrapolation_value: float = 0.0,
    keep_aspect_ratio_policy: str = "stretch",
    mode: str = "nearest",
    nearest_mode: str = "round_prefer_floor",
) -> Output:
    resampling = Resampling(
        one_of("mode", mode, ("nearest", "linear", "cubic")),
        one_of("coordinate_transformation_mode", coordinate_transformation_mode, _TRANSFORMS),
        one_of("nearest_mode", nearest_mode, _ROUNDINGS),
        cubic_coeff_a,
        bool(exclude_outside),
        bool(antialias),
        extrapolation_value,
    )
    chosen, regions = distinct_axes(axes or None, x.rank), []
    if resampling.transform == _CROP:
        bounds = roi if roi is not None and _is_given(roi) else ops.constant([0.0] * len(chosen) + [1.0] * len(chosen))
        regions = [ops.reshape(shaped(ops.cast(bounds, FLOAT32), (2 * len(chosen),), "roi"), (2, len(chosen)))]
    require(_is_given(scales) != _is_given(sizes), "give exactly one of scales and sizes")
    if scales is not None and _is_given(scales):
        return _resize_by_scales(resampling, x, chosen, scales, regions)
    assert sizes is not None
    policies = {"stretch": None, "not_larger": ops.reduce_min, "not_smaller": ops.reduce_max}
    if pick := policies[one_of("keep_aspect_ratio_policy", keep_aspect_ratio_policy, policies)]:
        old = size_tensor([x.shape[axis] for axis in chosen])
        scale = pick(ops.cast(shaped(sizes, old.shape, "sizes"), FLOAT32) / ops.cast(old, FLOAT32))
        return _resize_by_scales(resampling, x, chosen, ops.broadcast_to(scale, old.shape), regions, rounded=True)
    stretches = [
        Stretch(axis, x.shape[axis], size)
        for axis, size in zip(chosen, counted("sizes", known_sizes(sizes), len(chosen)), strict=True)
        if regions or not _is_kept(x, axis, size)
    ]
    return resampling.apply(x, stretches, *regions)


@onnx_op("Resize", since=10)
@onnx_op("Upsample", since=9)
def upsample(x: Output, scales: Output, *, mode: str = "nearest") -> Output:
    mode = one_of("mode", mode, ("nearest", "linear", "bilinear")).removeprefix("bi")
    # Before opset 11, nearest rounds down on an axis that grows and up on one that shrinks.
    values = known(scales)
    rounding = "floor" if values is not None and (values >= 1).all() else "by_direction"
    return _resize_by_scales(Resampling(mode, "asymmetric", rounding), x, tuple(range(x.rank)), scales, [])


@onnx_op("Upsample", since=7)
def upsample_by_attribute(x: Output, *, scales: tuple[float, ...], mode: str = "nearest") -> Output:
    return upsample(x, ops.constant(scales, FLOAT32), mode=mode)


@onnx_op("Upsample")
def upsample_image(x: Output, *, height_scale: float, width_scale: float, mode: str = "nearest") -> Output:
    return upsample_by_attribute(x, scales=(1, 1, height_scale, width_scale), mode=mode)
