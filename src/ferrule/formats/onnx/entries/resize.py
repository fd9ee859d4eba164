"""Resize and Upsample, whose new sizes come from scales, from sizes or from a ratio to keep."""

from __future__ import annotations

import functools

import numpy as np

from ferrule import ops
from ferrule.formats.onnx.registry import onnx_op
from ferrule.ir import Output, Size, Undecided
from ferrule.ir.conditions import assumed, equal_sizes
from ferrule.ir.sizes import same
from ferrule.ir.types import FLOAT32, INT64, open_type
from ferrule.ops.builders.arguments import Ints, counted, distinct_axes, one_of, shaped
from ferrule.ops.builders.resampling import CROP, ROUNDINGS, TRANSFORMS, Resampling, Stretch
from ferrule.ops.checks import require
from ferrule.ops.dynamic import when_known
from ferrule.ops.known import known, known_sizes
from ferrule.ops.sources import size_tensor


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
        one_of("coordinate_transformation_mode", coordinate_transformation_mode, TRANSFORMS),
        one_of("nearest_mode", nearest_mode, ROUNDINGS),
        cubic_coeff_a,
        bool(exclude_outside),
        bool(antialias),
        extrapolation_value,
    )
    chosen, regions = distinct_axes(axes or None, x.rank), []
    if resampling.transform == CROP:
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
