"""Convolution with a bias, and the geometry that all ops with a sliding window share."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from ferrule import ops
from ferrule.ir import Output, Shape, Size
from ferrule.ir.sizes import ceil_divide, larger, may_be_same
from ferrule.ops.builders.arguments import Ints, counted, one_of, per_channel, require_rank
from ferrule.ops.checks import require, show
from ferrule.ops.movement import positions


@dataclass(frozen=True)
class Geometry:
    """A window's attributes with the defaults filled in: an entry for each spatial axis."""

    window: Shape
    strides: Ints
    dilations: Ints
    before: Shape
    after: Shape

    @property
    def reach(self) -> Shape:
        """How many elements the window spans."""
        return tuple((size - 1) * gap + 1 for size, gap in zip(self.window, self.dilations, strict=True))

    @property
    def options(self) -> dict[str, Any]:
        """The keywords of `conv`, `conv_transpose` and `pool`."""
        return {"strides": self.strides, "dilations": self.dilations, "before": self.before, "after": self.after}

    def padded(self, before: Sequence[Size], after: Sequence[Size]) -> Geometry:
        return Geometry(self.window, self.strides, self.dilations, tuple(before), tuple(after))

    def sharing(self, totals: Sequence[Size], odd_one_last: bool) -> Geometry:
        """With each axis's total padding split between its ends."""
        halves = [total // 2 for total in totals]
        rests = [total - total // 2 for total in totals]
        return self.padded(halves, rests) if odd_one_last else self.padded(rests, halves)

    def output_space(self, space: Shape) -> Shape:
        axes = zip(space, self.before, self.after, self.reach, self.strides, strict=True)
        return tuple((size + low + high - reach) // stride + 1 for size, low, high, reach, stride in axes)

    def coordinates(self, output_space: Shape) -> list[Output]:
        """For each axis, where every tap of every window lies. They broadcast to [*window, *output_space]."""
        shape, rank = (*self.window, *output_space), len(self.window)
        return [
            positions(shape, axis) * self.dilations[axis] + (positions(shape, rank + axis) * stride - self.before[axis])
            for axis, stride in enumerate(self.strides)
        ]


def explicit_geometry(window: Shape, strides: Ints, dilations: Ints, pads: Ints) -> Geometry:
    rank = len(window)
    strides, dilations = counted("strides", strides or (1,) * rank, rank), dilations or (1,) * rank
    require(rank > 0 and min(*strides, *dilations) > 0, "a window needs an axis, and positive strides and dilations")
    pads = counted("pads", pads or (0,) * 2 * rank, 2 * rank)
    require(min(pads) >= 0, f"pads cannot be negative, but are {list(pads)}")
    return Geometry(window, strides, counted("dilations", dilations, rank), pads[:rank], pads[rank:])


def is_same_padding(auto_pad: str) -> bool:
    return one_of("auto_pad", auto_pad or "NOTSET", ("NOTSET", "VALID", "SAME_UPPER", "SAME_LOWER")).startswith("SAME")


def window_geometry(x: Output, window: Shape, auto_pad: str, strides: Ints, dilations: Ints, pads: Ints) -> Geometry:
    require_rank(x, "the input", 3, math.inf)
    window = counted("the kernel's shape", window, x.rank - 2)
    geometry = explicit_geometry(window, strides, dilations, () if auto_pad == "VALID" else pads)
    if not is_same_padding(auto_pad):
        return geometry
    axes = zip(x.shape[2:], geometry.strides, geometry.reach, strict=True)
    totals = [larger((ceil_divide(size, stride) - 1) * stride + reach - size, 0) for size, stride, reach in axes]
    return geometry.sharing(totals, odd_one_last=auto_pad == "SAME_UPPER")


def kernel_window(weights: Output, kernel_shape: Ints) -> Shape:
    window = weights.shape[2:]
    agrees = len(kernel_shape) == len(window) and all(map(may_be_same, kernel_shape, window))
    require(agrees or not kernel_shape, f"kernel_shape is {show(kernel_shape)}, but the weights are {weights.type}")
    return kernel_shape or window


def add_bias(y: Output, bias: Output | None) -> Output:
    return y if bias is None else y + per_channel(bias, y, "the bias")


def conv(
    x: Output,
    weights: Output,
    bias: Output | None = None,
    *,
    auto_pad: str = "NOTSET",
    dilations: Ints = (),
    group: int = 1,
    kernel_shape: Ints = (),
    pads: Ints = (),
    strides: Ints = (),
) -> Output:
    geometry = window_geometry(x, kernel_window(weights, kernel_shape), auto_pad, strides, dilations, pads)
    return add_bias(ops.conv(x, weights, groups=group, **geometry.options), bias)
