"""Reorg, and concatenation into a tensor that exists: the movement ops of the Arm Compute Library."""

from __future__ import annotations

import operator
from dataclasses import dataclass
from typing import Any

from ferrule.errors import ShapeError
from ferrule.ir import Output, Size, TensorType
from ferrule.ir.conditions import all_of, at_least, equal_sizes
from ferrule.ir.sizes import Expression, bounds
from ferrule.ir.types import FLOAT32, INT32, highest, is_integer, lowest
from ferrule.ops.checks import common_dtype, common_size, normalize_axis, require, require_axes, require_broadcasts_to
from ferrule.ops.composite import Composite
from ferrule.ops.elementwise import as_value, cast, greater, minimum, round, where
from ferrule.ops.movement import Concat, concat, narrow, reshape, transpose


@dataclass(frozen=True)
class Reorg(Composite):
    """Space to depth. The pixel at (dy, dx) of each square goes to the channels from `(dy * stride + dx) * C` on."""

    stride: int
    layout: str = "NCHW"

    def infer(self, x: TensorType) -> TensorType:
        require(self.layout in ("NCHW", "NHWC"), f"there is no layout {self.layout!r}; choose 'NCHW' or 'NHWC'")
        require(x.rank == 4, f"it needs the four axes {self.layout}, not {x.rank}")
        require(self.stride > 0, f"the stride must be 1 or more, not {self.stride}")
        sizes = dict(zip(self.layout, x.shape, strict=True))
        for axis, name in (("H", "height"), ("W", "width")):
            message = f"the stride {self.stride} does not divide the {name} ", sizes[axis], "; pad or crop first"
            require(equal_sizes(sizes[axis] % self.stride, 0), *message)
            sizes[axis] //= self.stride
        sizes["C"] *= self.stride**2
        return TensorType(x.dtype, tuple(sizes.values()))

    def decompose(self, x: Output) -> Output:
        shape, stride = self.infer(TensorType(x.dtype, x.shape)).shape, self.stride
        if self.layout == "NCHW":
            squares = transpose(reshape(x, (*x.shape[:2], shape[2], stride, shape[3], stride)), (0, 3, 5, 1, 2, 4))
        else:
            squares = transpose(reshape(x, (*shape[:2], stride, shape[2], stride, x.shape[3])), (0, 1, 3, 2, 4, 5))
        return reshape(squares, shape)


@dataclass(frozen=True)
class ConcatAt(Composite):
    """`whole`, with `part` in place of its elements from `offset` on along `axis`."""

    axis: int
    offset: Size

    def infer(self, whole: TensorType, part: TensorType) -> TensorType:
        require_axes([self.axis], whole)
        require(whole.rank == part.rank, f"ranks {whole.rank} and {part.rank} differ")
        for axis, sizes in enumerate(zip(whole.shape, part.shape, strict=True)):
            if axis != self.axis:
                common_size(*sizes, f"axis {axis} differs")
        room, count = whole.shape[self.axis], part.shape[self.axis]
        require(
            all_of(at_least(self.offset), at_least(room - count, self.offset)),
            *(count, " entries at the offset ", self.offset, " leave an axis of ", room),
        )
        return TensorType(common_dtype(whole, part), whole.shape)

    def decompose(self, whole: Output, part: Output) -> Output:
        return concat(self.parts(whole, part), self.axis)

    def parts(self, whole: Output, part: Output) -> list[Output]:
        axis, end = self.axis, self.offset + part.shape[self.axis]
        return [*_stretch(whole, axis, 0, self.offset), part, *_stretch(whole, axis, end, whole.shape[axis])]


def _stretch(x: Output, axis: int, start: Size, end: Size) -> list[Output]:
    """Part of an axis, taken from the values that were joined into it, so that filling in turns copies once."""
    result, waiting = [], [(x, start, end)]
    while waiting:
        x, start, end = waiting.pop()
        if start == end:
            continue
        if isinstance(x.op, ConcatAt) and x.op.axis == axis:
            whole, part = x.node.sources
            low, high = x.op.offset, x.op.offset + part.shape[axis]
            spans = [(whole, 0, 0, low), (part, low, low, high), (whole, 0, high, x.shape[axis])]
        elif isinstance(x.op, Concat) and x.op.axis == axis:
            spans, low = [], 0
            for part in x.node.sources:
                spans.append((part, low, low, low := low + part.shape[axis]))
        else:
            spans = []
        clamped = [(_clamp(low, start, end), _clamp(high, start, end)) for _, _, low, high in spans]
        if not spans or any(None in ends for ends in clamped):
            result.append(narrow(x, axis, start, end - start))
            continue
        for (part, origin, _, _), (first, last) in zip(spans[::-1], clamped[::-1], strict=True):
            waiting.append((part, first - origin, last - origin))
    return result


def _clamp(size: Size, low: Size, high: Size) -> Any:
    """None if the answer depends on open sizes."""
    if bounds(size - low)[1] <= 0:
        return low
    if bounds(size - high)[0] >= 0:
        return high
    return size if bounds(size - low)[0] >= 0 and bounds(high - size)[0] >= 0 else None


@dataclass(frozen=True)
class Requantize(Composite):
    """`(x - zero) * scale / new_scale + new_zero` in float32 and in that order, rounded to even and saturated.

    `Quantize` rounds before it adds the zero point, so the two differ on ties where that is odd.
    """

    def infer(
        self, x: TensorType, scale: TensorType, zero: TensorType, new_scale: TensorType, new_zero: TensorType
    ) -> TensorType:
        for dtype in (common_dtype(x, zero), new_zero.dtype):
            require(is_integer(dtype) and dtype.itemsize <= 2, f"it needs integers of 8 or 16 bits, not {dtype.name}")
        require(common_dtype(scale, new_scale) == FLOAT32, f"the scales must be float32, not {scale.dtype.name}")
        for setting in (scale, zero, new_scale, new_zero):
            require_broadcasts_to(setting.shape, x.shape)
        return TensorType(new_zero.dtype, x.shape)

    def decompose(self, x: Output, scale: Output, zero: Output, new_scale: Output, new_zero: Output) -> Output:
        real = cast(cast(x, INT32) - cast(zero, INT32), FLOAT32) * scale
        steps, dtype = round(real / new_scale + cast(new_zero, FLOAT32)), new_zero.dtype
        return cast(where(greater(steps, lowest(dtype)), minimum(steps, highest(dtype)), lowest(dtype)), dtype)


def _whole_number(number: Any, what: str) -> int:
    try:
        return operator.index(number)
    except TypeError:
        raise ShapeError(f"{what} must be a whole number, not {number!r}") from None


def reorg(x: Output, stride: int, layout: str = "NCHW") -> Output:
    """[N, C, H, W] to [N, C * stride**2, H / stride, W / stride], or the same with the channels last."""
    return Reorg(_whole_number(stride, "the stride"), layout)(x)


def concat_at(whole: Output, part: Output, offset: Size, axis: int = 0) -> Output:
    """`whole`, with `part` in place of its elements from `offset` on along `axis`."""
    offset = offset if isinstance(offset, Expression) else _whole_number(offset, "the offset")
    return ConcatAt(normalize_axis(axis, whole.rank), offset)(whole, part)


def requantize(x: Output, scale: Any, zero: Any, new_scale: Any, new_zero: Any) -> Output:
    """Integers on another scale. The settings are numbers or values; a number as a zero point takes the type of `x`."""
    require(is_integer(x.dtype), f"requantize needs integers, not {x.type}; use quantize for floats")
    for number in (zero, new_zero):
        if isinstance(number, int | float):
            is_held = lowest(x.dtype) <= number <= highest(x.dtype) and number == int(number)
            require(is_held, f"the zero point {number} is not a {x.dtype.name}")
    settings = [(scale, FLOAT32), (zero, x.dtype), (new_scale, FLOAT32), (new_zero, x.dtype)]
    result = Requantize()(x, *(as_value(setting, dtype) for setting, dtype in settings))
    are_numbers = all(isinstance(setting, int | float) for setting, _ in settings)
    return x if are_numbers and (scale, zero) == (new_scale, new_zero) else result
