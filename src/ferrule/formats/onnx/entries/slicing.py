"""Ops that cut a tensor down or extend it at its borders."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from ferrule import ops
from ferrule.formats.onnx.registry import onnx_op
from ferrule.ir import Output, Size
from ferrule.ir.sizes import Expression, bounds, ceil_divide, if_zero, larger, smaller
from ferrule.ir.types import STRING
from ferrule.ops.builders.arguments import Ints, counted, distinct_axes, one_of, scalar, shaped
from ferrule.ops.builders.coordinates import mirrored
from ferrule.ops.checks import normalize_axis, require, require_natural
from ferrule.ops.known import known_ints, known_sizes
from ferrule.ops.movement import slice_axis, with_size


def _slice(
    x: Output, starts: Sequence[Size], ends: Sequence[Size], axes: Sequence[int] | None, steps: Sequence[int] | None
) -> Output:
    count = len(starts)
    chosen = distinct_axes(range(count) if axes is None else counted("axes", axes, count), x.rank)
    steps = (1,) * count if steps is None else counted("steps", steps, count)
    for axis, start, end, step in zip(chosen, starts, counted("ends", ends, count), steps, strict=True):
        if step < 0 and bounds(start)[0] < -1:
            start = larger(start, -x.shape[axis])  # Unlike in Python, a start before the front means the front.
        # ONNX Runtime reads the largest integer as "to the end" in either direction.
        for largest in (2**31 - 1, 2**63 - 1) if step < 0 and isinstance(end, Expression) else ():
            end = if_zero(end - largest, -(2**62), end)
        x = slice_axis(x, axis, start, None if end in (2**31 - 1, 2**63 - 1) else end, step)
    return x


@onnx_op("Slice", since=10)
def slice_(x: Output, starts: Output, ends: Output, axes: Output | None = None, steps: Output | None = None) -> Output:
    chosen, strides = (None if value is None else known_ints(value) for value in (axes, steps))
    return _slice(x, known_sizes(starts), known_sizes(ends), chosen, strides)


@onnx_op("Slice")
def slice_by_attributes(x: Output, *, starts: Ints, ends: Ints, axes: Ints | None = None) -> Output:
    return _slice(x, starts, ends, axes, None)


def _split(x: Output, axis: int, sizes: Sequence[Size], count: int, even: bool) -> list[Output]:
    require(count > 0, "a split needs at least one output")
    axis = normalize_axis(axis, x.rank)
    total = x.shape[axis]
    if not sizes:
        part = ceil_divide(total, count)
        sizes = [part] * (count - 1) + [part if even else total - part * (count - 1)]
    x = shaped(x, with_size(x.shape, axis, sum(sizes)), "for the parts to add up, the input")
    return ops.split(x, axis, counted("split", sizes, count))


@onnx_op("Split", since=13)
def split(
    x: Output, sizes: Output | None = None, *, axis: int = 0, num_outputs: int | None = None, output_count: int
) -> list[Output]:
    require(num_outputs in (None, output_count), f"num_outputs is {num_outputs}, but there are {output_count} outputs")
    return _split(x, axis, () if sizes is None else known_sizes(sizes), output_count, even=num_outputs is None)


@onnx_op("Split")
def split_by_attribute(
    x: Output, sizes: Output | None = None, *, axis: int = 0, split: Ints = (), output_count: int
) -> list[Output]:
    return _split(x, axis, split if sizes is None else known_sizes(sizes), output_count, even=True)


def _extend(x: Output, axis: int, before: Size, after: Size, mode: str) -> Output:
    """Pad one axis with its own elements. Negative amounts crop first."""
    front, back = smaller(before, 0), smaller(after, 0)
    size = x.shape[axis] + front + back
    x = ops.narrow(x, axis, -front, size)
    before, after = before - front, after - back
    if before == 0 and after == 0:
        return x
    places = ops.iota(size + before + after) - before
    if mode == "edge":
        places = ops.clip(places, 0, size - 1)
    elif mode == "wrap":
        places = places % larger(size, 1)
    else:
        places = mirrored(places, size)
    return ops.take(x, places, axis)


def _pad(x: Output, pads: Sequence[Size], value: Any, axes: Sequence[int] | None, mode: str) -> Output:
    chosen = distinct_axes(axes, x.rank)
    pads = counted("pads", pads, 2 * len(chosen))
    before: list[Size] = [0] * x.rank
    after = list(before)
    for index, axis in enumerate(chosen):
        before[axis], after[axis] = pads[index], pads[index + len(chosen)]
    if one_of("mode", mode, ("constant", "reflect", "edge", "wrap")) == "constant":
        return ops.pad(x, before, after, ("" if x.dtype == STRING else 0) if value is None else value)
    for axis in chosen:
        x = _extend(x, axis, before[axis], after[axis], mode)
    return x


@onnx_op("Pad", since=11)
def pad(
    x: Output, pads: Output, value: Output | None = None, axes: Output | None = None, *, mode: str = "constant"
) -> Output:
    fill = None if value is None or value.shape == (0,) else scalar(value, "constant_value")
    return _pad(x, known_sizes(pads), fill, None if axes is None else known_ints(axes), mode)


@onnx_op("Pad", since=2)
def pad_by_attributes(x: Output, *, pads: Ints, value: float = 0.0, mode: str = "constant") -> Output:
    return _pad(x, pads, value, None, mode)


@onnx_op("Pad")
def pad_by_paddings(x: Output, *, paddings: Ints, value: float = 0.0, mode: str = "constant") -> Output:
    return _pad(x, paddings, value, None, mode)


@onnx_op("CenterCropPad")
def center_crop_pad(x: Output, shape: Output, *, axes: Ints | None = None) -> Output:
    chosen = distinct_axes(axes, x.rank)
    sizes = counted("shape", known_sizes(shape), len(chosen))
    require_natural(sizes, "the result")
    growth = [size - x.shape[axis] for axis, size in zip(chosen, sizes, strict=True)]
    before = [larger(amount, 0) // 2 - larger(-amount, 0) // 2 for amount in growth]
    after = [amount - front for amount, front in zip(growth, before, strict=True)]
    return _pad(x, before + after, None, chosen, "constant")
