"""Buffers, and strided views of them. A layout is nothing more than a choice of strides."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from typing import Literal

from ferrule.ir import Array, DType, Shape, Size
from ferrule.ir.sizes import exact_quotient, hint, if_zero, product


@dataclass(eq=False)
class Buffer:
    """Memory for `count` elements.

    Python gives the arrays of "input" buffers, which include the results of host calls, and makes those of "output"
    ones. An "alias" is whichever buffer a branch assigns to it, and a "growing" one gains room on each trip of a loop.
    """

    dtype: DType
    count: Size
    kind: Literal["temporary", "input", "output", "constant", "alias", "growing"] = "temporary"
    array: Array | None = field(default=None, repr=False)


@dataclass(frozen=True)
class Address:
    """A place in a buffer, counted in elements."""

    buffer: Buffer
    offset: Size = 0

    @property
    def dtype(self) -> DType:
        return self.buffer.dtype

    def __add__(self, elements: Size) -> Address:
        return Address(self.buffer, self.offset + elements)


@dataclass(frozen=True)
class View:
    """Element `i` is at `address + sum(i * strides)`. An axis of size 1, or a broadcast one, has stride 0."""

    address: Address
    shape: Shape
    strides: Shape

    @property
    def dtype(self) -> DType:
        return self.address.dtype

    def transposed(self, order: Sequence[int]) -> View:
        return View(self.address, permuted(self.shape, order), permuted(self.strides, order))

    def narrowed(self, axis: int, start: Size, count: Size) -> View:
        """`count` positions of one axis, from `start` on."""
        shape = (*self.shape[:axis], count, *self.shape[axis + 1 :])
        return View(self.address + start * self.strides[axis], shape, without_unit_strides(shape, self.strides))

    def reshaped(self, shape: Shape) -> View | None:
        strides = reshaped_strides(self.shape, self.strides, shape)
        return None if strides is None else View(self.address, shape, strides)

    def split(self, axis: int, outer: Size, inner: Size) -> View:
        """One axis as two."""
        shape = (*self.shape[:axis], outer, inner, *self.shape[axis + 1 :])
        return View(self.address, shape, split_strides(self.strides, axis, shape))

    def broadcast(self, shape: Shape) -> View:
        return replace(self, shape=shape, strides=broadcast_strides(self.shape, self.strides, shape))

    def is_contiguous_along(self, axis: int) -> bool:
        return self.strides[axis] == 1 or self.shape[axis] == 1


def permuted(values: Shape, order: Sequence[int]) -> Shape:
    return tuple(values[axis] for axis in order)


def inverse(order: Sequence[int]) -> tuple[int, ...]:
    return tuple(sorted(range(len(order)), key=order.__getitem__))


def without_unit_strides(shape: Shape, strides: Sequence[Size]) -> Shape:
    """With stride 0 on every axis of size 1, so that views of the same elements compare equal."""
    return tuple(0 if size == 1 else stride for size, stride in zip(shape, strides, strict=True))


def dense_strides(shape: Shape, order: Sequence[int] | None = None) -> Shape:
    """Strides with no gaps. `order` lists the axes from the slowest to the fastest."""
    strides: list[Size] = [0] * len(shape)
    step: Size = 1
    for axis in reversed(range(len(shape)) if order is None else order):
        strides[axis], step = step, step * shape[axis]
    return without_unit_strides(shape, strides)


def dense_view(buffer: Buffer, shape: Shape, order: Sequence[int] | None = None) -> View:
    return View(Address(buffer), shape, dense_strides(shape, order))


def temporary(dtype: DType, shape: Shape, order: Sequence[int] | None = None) -> View:
    """A dense view of a new buffer, which the memory plan will place."""
    return dense_view(Buffer(dtype, product(shape)), shape, order)


def memory_order(shape: Shape, strides: Shape) -> tuple[int, ...]:
    """The axes from the slowest to the fastest. Those with stride 0 keep their places."""
    moving = [axis for axis, stride in enumerate(strides) if stride != 0]
    ranked = iter(sorted(moving, key=lambda axis: (-abs(hint(strides[axis])), hint(shape[axis]) == 1)))
    return tuple(next(ranked) if stride != 0 else axis for axis, stride in enumerate(strides))


def split_strides(strides: Shape, axis: int, target: Shape) -> Shape:
    return without_unit_strides(target, (*strides[:axis], strides[axis] * target[axis + 1], *strides[axis:]))


def broadcast_strides(shape: Shape, strides: Shape, target: Shape) -> Shape:
    """An open size that may be 1 or the target's gets a stride that each run works out."""
    extra = len(target) - len(shape)
    kept = (
        stride if size == new else if_zero(size - 1, 0, stride)
        for size, stride, new in zip(shape, strides, target[extra:], strict=True)
    )
    return without_unit_strides(target, (*(0,) * extra, *kept))


def reshaped_strides(shape: Shape, strides: Shape, target: Shape) -> Shape | None:
    """Strides that walk the same elements in row-major order under another shape, if there are any."""
    runs: list[tuple[Size, Size]] = []  # The length and stride of each stretch of evenly spaced elements.
    for size, stride in zip(shape, strides, strict=True):
        if size == 1:
            continue
        if runs and runs[-1][1] == stride * size:
            size = size * runs.pop()[0]
        runs.append((size, stride))
    if len(runs) <= 1:  # The shapes hold equally many elements, even where the algebra cannot show it.
        return tuple(stride * (runs[0][1] if runs else 0) for stride in dense_strides(target))
    result: list[Size] = []
    for size in reversed(target):
        if size == 1:
            result.append(0)
            continue
        if not runs or (rest := exact_quotient(runs[-1][0], size)) is None:
            return None
        stride = runs.pop()[1]
        result.append(stride)
        if rest != 1:
            runs.append((rest, stride * size))
    return None if runs else tuple(reversed(result))


def merged_axes(shape: Shape, target: Shape) -> list[list[int]]:
    """The axes of `shape` in runs, cut wherever `target` has a boundary between axes too."""
    boundaries = {product(target[:axis]) for axis in range(len(target))}
    runs: list[list[int]] = []
    for axis in range(len(shape)):
        if not runs or product(shape[:axis]) in boundaries:
            runs.append([])
        runs[-1].append(axis)
    return runs


def coalesced(shape: Shape, all_strides: Sequence[Shape]) -> tuple[Shape, list[Shape]]:
    """The fewest axes that walk every one of `all_strides` alike. There is always at least one."""
    sizes: list[Size] = []
    columns: list[list[Size]] = []
    for axis, size in enumerate(shape):
        if size == 1:
            continue
        column = [strides[axis] for strides in all_strides]
        if sizes and all(outer == inner * size for outer, inner in zip(columns[-1], column, strict=True)):
            sizes[-1], columns[-1] = sizes[-1] * size, column
        else:
            sizes.append(size)
            columns.append(column)
    if not sizes:
        return (1,), [(0,) for _ in all_strides]
    return tuple(sizes), list(zip(*columns, strict=True))
