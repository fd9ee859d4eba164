"""The geometry of convolutions and pools, which every device runs with channels last."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass

from ferrule.ir import Size
from ferrule.lower.formula import Formula
from ferrule.lower.views import View
from ferrule.ops.windows import Windowed


@dataclass(frozen=True)
class WindowAxis:
    """One spatial axis of a convolution or pooling window. A tap is one position in the window.

    Result `i` reads input `i * stride + tap * dilation - before` for each of `taps`. Kernels hold one for each axis
    that the window slides along, as their `slides`.
    """

    taps: int
    stride: int
    dilation: int
    before: Size
    # The input's size along this axis, or None if no tap falls outside it; and its stride in memory.
    extent: Size | None
    step: Size


def channels_last(rank: int) -> tuple[int, ...]:
    """The transpose from NCHW to NHWC, for any number of spatial axes."""
    return (0, *range(2, rank), 1)


def channels_first(formula: Formula) -> Formula:
    """From NHWC back to NCHW. Only strides change."""
    rank = len(formula.shape)
    return formula.transposed((0, rank - 1, *range(1, rank - 1)))


def window_axes(op: Windowed, source: View, window: Sequence[int]) -> list[WindowAxis]:
    """For a `source` with channels last."""
    axes = zip(
        window, op.strides, op.dilations, op.before, op.after, source.shape[1:], source.strides[1:], strict=False
    )
    return [
        WindowAxis(taps, stride, dilation, before, None if (before, after) == (0, 0) else extent, step)
        for taps, stride, dilation, before, after, extent, step in axes
    ]
