"""Ops that move elements without looking at them."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import DTypeLike

from ferrule.errors import ShapeError
from ferrule.ir import Array, Op, Output, Shape, Size, TensorType
from ferrule.ir.conditions import all_of, any_of, at_least, equal_sizes
from ferrule.ir.sizes import (
    Expression,
    ceil_divide,
    if_zero,
    larger,
    product,
    smaller,
)
from ferrule.ops.checks import (
    common_dtype,
    common_size,
    normalize_axes,
    normalize_axis,
    require,
    require_axes,
    require_broadcasts_to,
    require_natural,
    show,
)
from ferrule.ops.elementwise import as_value
from ferrule.ops.sources import as_ints, iota


@dataclass(frozen=True)
class Reshape(Op):
    shape: Shape

    def infer(self, x: TensorType) -> TensorType:
        require_natural(self.shape, "the result")
        require(
            equal_sizes(count := x.size, product(self.shape)), count, " elements cannot take the shape ", self.shape
        )
        return TensorType(x.dtype, self.shape)

    def evaluate(self, x: Array) -> Array:
        return x.reshape(as_ints(self.shape))


@dataclass(frozen=True)
class Transpose(Op):
    """Axis `i` of the result is axis `order[i]` of the input."""

    order: tuple[int, ...]

    def infer(self, x: TensorType) -> TensorType:
        require(sorted(self.order) == list(range(x.rank)), f"{list(self.order)} is not an order of {x.rank} axes")
        return TensorType(x.dtype, tuple(x.shape[axis] for axis in self.order))

    def evaluate(self, x: Array) -> Array:
        return x.transpose(self.order)


@dataclass(frozen=True)
class Broadcast(Op):
    shape: Shape

    def infer(self, x: TensorType) -> TensorType:
        require_natural(self.shape, "the result")
        require_broadcasts_to(x.shape, self.shape)
        return TensorType(x.dtype, self.shape)

    def evaluate(self, x: Array) -> Array:
        return np.broadcast_to(x, as_ints(self.shape))


@dataclass(frozen=True)
class Slice(Op):
    """`count` elements along `axis`, from `start` on and `step` apart. All must lie inside the input."""

    axis: int
    start: Size
    count: Size
    step: int = 1

    def infer(self, x: TensorType) -> TensorType:
        require_axes([self.axis], x)
        require(self.step != 0, "the step is zero")
        require_natural([self.count], "the result")
        size, last = x.shape[self.axis], self.start + (self.count - 1) * self.step
        low, high = (self.start, last) if self.step > 0 else (last, self.start)
        fits = any_of(all_of(at_least(low), at_least(size - 1, high)), equal_sizes(self.count, 0))
        require(fits, "positions ", self.start, " to ", last, " leave an axis of ", size)
        return TensorType(x.dtype, with_size(x.shape, self.axis, self.count))

    def evaluate(self, x: Array) -> Array:
        start, count = as_ints([self.start, self.count])
        before = (slice(None),) * self.axis
        return x[(*before, slice(start, None, self.step))][(*before, slice(count))]


@dataclass(frozen=True)
class Concat(Op):
    axis: int

    def infer(self, first: TensorType, *others: TensorType) -> TensorType:
        require_axes([self.axis], first)
        shape = list(first.shape)
        for other in others:
            require(other.rank == first.rank, f"ranks {first.rank} and {other.rank} differ")
            for axis, size in enumerate(other.shape):
                joined = axis == self.axis
                shape[axis] = shape[axis] + size if joined else common_size(shape[axis], size, f"axis {axis} differs")
        return TensorType(common_dtype(first, *others), tuple(shape))

    def evaluate(self, *parts: Array) -> Array:
        return np.concatenate(parts, self.axis)


def with_size(shape: Shape, axis: int, size: Size) -> Shape:
    return (*shape[:axis], size, *shape[axis + 1 :])


def _size(size: Size) -> Size:
    return size if isinstance(size, Expression) else int(size)


def _sizes(shape: Iterable[Size]) -> Shape:
    return tuple(map(_size, shape))


def reshape(x: Output, shape: Iterable[Size]) -> Output:
    """One size may be -1, to take what is left."""
    sizes = _sizes(shape)
    if -1 in sizes:
        others = product(size for size in sizes if size != -1)
        if sizes.count(-1) > 1 or others == 0:
            raise ShapeError(f"the -1 in {show(sizes)} cannot be worked out from a tensor of type {x.type}")
        sizes = with_size(sizes, sizes.index(-1), product(x.shape) // others)
    return x if sizes == x.shape else Reshape(sizes)(x)


def transpose(x: Output, order: Iterable[int] | None = None) -> Output:
    """`x` with its axes in `order`, or reversed if there is none."""
    axes = tuple(reversed(range(x.rank)) if order is None else (normalize_axis(axis, x.rank) for axis in order))
    return x if axes == tuple(range(x.rank)) else Transpose(axes)(x)


def move_axis(x: Output, source: int, destination: int) -> Output:
    """`x` with axis `source` moved to `destination`. The other axes keep their order."""
    order = list(range(x.rank))
    order.insert(normalize_axis(destination, x.rank), order.pop(normalize_axis(source, x.rank)))
    return transpose(x, order)


def broadcast_to(x: Output, shape: Iterable[Size]) -> Output:
    """`x` repeated to fill `shape`, by the broadcasting rules of NumPy."""
    sizes = _sizes(shape)
    return x if sizes == x.shape else Broadcast(sizes)(x)


def full(shape: Iterable[Size], value: Any, dtype: DTypeLike) -> Output:
    """A tensor of `shape` and `dtype` in which every element is `value`."""
    return broadcast_to(as_value(value, np.dtype(dtype)), shape)


def unsqueeze(x: Output, axes: int | Iterable[int]) -> Output:
    """Insert axes of size 1 at these positions of the result."""
    wanted = list(axes) if isinstance(axes, Iterable) else [axes]
    positions, shape = normalize_axes(wanted, x.rank + len(wanted)), list(x.shape)
    require(len(positions) == len(wanted), f"axes {wanted} name one position twice")
    for axis in positions:
        shape.insert(axis, 1)
    return reshape(x, shape)


def squeeze(x: Output, axes: int | Iterable[int]) -> Output:
    """`x` without the given axes, each of which must have size 1."""
    dropped = normalize_axes(axes, x.rank)
    for axis in dropped:
        require(
            equal_sizes(x.shape[axis], 1), f"axis {axis} of ", x.type, " cannot be squeezed, since its size is not 1"
        )
    return reshape(x, [size for axis, size in enumerate(x.shape) if axis not in dropped])


def along_axis(vector: Output, axis: int, rank: int) -> Output:
    """Shape a vector so that it broadcasts along one axis of a tensor of `rank`."""
    return reshape(vector, with_size((1,) * rank, normalize_axis(axis, rank), product(vector.shape)))


def positions(shape: Shape, axis: int) -> Output:
    """Each element's index along `axis`, ready to broadcast to `shape`."""
    return along_axis(iota(shape[axis]), axis, len(shape))


def narrow(x: Output, axis: int, start: Size, count: Size, step: int = 1) -> Output:
    """Exactly `count` elements along `axis`."""
    axis = normalize_axis(axis, x.rank)
    return x if (start, count, step) == (0, x.shape[axis], 1) else Slice(axis, _size(start), _size(count), int(step))(x)


def from_end(index: Size, size: Size) -> Size:
    """Count a negative index from the end."""
    return if_zero(smaller(index, 0), index, index + size)


def slice_axis(x: Output, axis: int, start: Size | None, stop: Size | None, step: int = 1) -> Output:
    """`start:stop:step` along one axis, with Python's rules for negative and outlying bounds."""
    require(step != 0, "a slice's step cannot be zero")
    size = x.shape[normalize_axis(axis, x.rank)]
    low, high = (0, size) if step > 0 else (-1, size - 1)

    def clamp(index: Size | None, default: Size) -> Size:
        if index is None:
            return default
        if not isinstance(index, Expression) and abs(index) >= 2**31 - 1 and isinstance(size, Expression):
            # "To the end", as exporters spell it. Taken at its word it would hide that the result is the whole axis.
            return high if index > 0 else low
        return smaller(larger(from_end(index, size), low), high)

    first, end = (clamp(start, low), clamp(stop, high)) if step > 0 else (clamp(start, high), clamp(stop, low))
    return narrow(x, axis, first, ceil_divide(larger(end - first if step > 0 else first - end, 0), abs(step)), step)


def subscript(x: Output, key: Any) -> Output:
    """NumPy's basic indexing: integers, slices, None and one ellipsis."""
    items = list(key) if isinstance(key, tuple) else [key]
    used = sum(item is not None and item is not ... for item in items)
    require(used <= x.rank, f"{used} indices are too many for a tensor of type {x.type}")
    axis = 0
    for item in items:
        if item is ...:
            axis += x.rank - axis - used
        elif item is None:
            x, axis = unsqueeze(x, axis), axis + 1
        elif isinstance(item, slice):
            x = slice_axis(x, axis, item.start, item.stop, 1 if item.step is None else item.step)
            axis, used = axis + 1, used - 1
        else:
            require(isinstance(item, int | np.integer | Expression), "index by a tensor with ferrule.ops.take")
            x, used = squeeze(narrow(x, axis, from_end(item, x.shape[axis]), 1), axis), used - 1
    return x


def split(x: Output, axis: int, sizes: Iterable[Size]) -> list[Output]:
    """`x` cut along `axis` into parts of the given sizes, which must add up to the whole."""
    parts: list[Output] = []
    start: Size = 0
    for size in sizes:
        parts.append(narrow(x, axis, start, size))
        start += size
    common_size(start, x.shape[axis], f"the parts of a split do not add up to axis {axis} of {x.type}")
    return parts


def concat(parts: Sequence[Output], axis: int = 0) -> Output:
    """The parts joined along an existing axis."""
    require(len(parts) > 0, "there is nothing to concatenate")
    return parts[0] if len(parts) == 1 else Concat(normalize_axis(axis, parts[0].rank))(*parts)


def stack(parts: Sequence[Output], axis: int = 0) -> Output:
    """The parts joined along a new axis."""
    return concat([unsqueeze(part, axis) for part in parts], axis)


def pad(x: Output, before: Sequence[Size], after: Sequence[Size], value: Any = 0) -> Output:
    """Surround `x` with a scalar. A negative amount crops."""
    for axis, (low, high) in enumerate(zip(before, after, strict=True)):
        size = x.shape[axis]
        borders = [larger(low, 0), larger(high, 0)]
        first, last = ([] if n == 0 else [full(with_size(x.shape, axis, n), value, x.dtype)] for n in borders)
        x = narrow(concat([*first, x, *last], axis), axis, borders[0] - low, size + low + high)
    return x
