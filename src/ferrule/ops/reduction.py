"""Ops that combine or order the elements along axes."""

from __future__ import annotations

from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any

import numpy as np

from ferrule.ir import Array, DType, Op, Output, Size, TensorType
from ferrule.ir.conditions import at_least
from ferrule.ir.sizes import larger
from ferrule.ir.types import BOOL, INT64, STRING, highest, is_float, lowest
from ferrule.ops.checks import normalize_axes, normalize_axis, require, require_axes, require_float, require_natural
from ferrule.ops.elementwise import cast, equal, is_nan, where, widened
from ferrule.ops.movement import positions, reshape, squeeze, with_size
from ferrule.ops.sources import as_ints

Axes = int | Iterable[int] | None
UFUNCS: dict[str, np.ufunc] = {"add": np.add, "multiply": np.multiply, "maximum": np.maximum, "minimum": np.minimum}


def neutral(combine: str, dtype: DType) -> Any:
    """The result of combining no elements."""
    if combine in ("maximum", "minimum"):
        return lowest(dtype) if combine == "maximum" else highest(dtype)
    return int(combine == "multiply")


def _require_combinable(combine: str, x: TensorType) -> None:
    require(combine in UFUNCS, f"{combine!r} is not one of {', '.join(UFUNCS)}")
    fits = x.dtype != STRING and (x.dtype != BOOL or combine in ("maximum", "minimum"))
    require(fits, f"{combine} is not defined on {x.dtype.name}; cast the input first")


def accurate(x: Array) -> Array:
    """Floats as float64, so that the reference's sums carry no error worth speaking of."""
    return x.astype(np.float64, copy=False) if is_float(x.dtype) else widened(x)


@dataclass(frozen=True)
class Reduce(Op):
    """Combine along `axes`, which stay with size 1. `combine` is add, multiply, maximum, minimum or mean."""

    combine: str
    axes: tuple[int, ...]

    def infer(self, x: TensorType) -> TensorType:
        if self.combine == "mean":
            require_float(x)
        else:
            _require_combinable(self.combine, x)
        require_axes(self.axes, x)
        return TensorType(x.dtype, tuple(1 if axis in self.axes else size for axis, size in enumerate(x.shape)))

    def evaluate(self, x: Array) -> Array:
        combine, wide = "add" if self.combine == "mean" else self.combine, accurate(x)
        with np.errstate(all="ignore"):
            total = UFUNCS[combine].reduce(
                wide, self.axes, wide.dtype, keepdims=True, initial=neutral(combine, x.dtype)
            )
            if self.combine == "mean":
                total = total / np.prod([x.shape[axis] for axis in self.axes])
            return np.asarray(total).astype(x.dtype)


@dataclass(frozen=True)
class Cumulative(Op):
    """Each element combined with all before it along `axis`."""

    combine: str
    axis: int

    def infer(self, x: TensorType) -> TensorType:
        _require_combinable(self.combine, x)
        require_axes([self.axis], x)
        return x

    def evaluate(self, x: Array) -> Array:
        wide = widened(x)
        with np.errstate(all="ignore"):
            return UFUNCS[self.combine].accumulate(wide, self.axis, wide.dtype).astype(x.dtype)


@dataclass(frozen=True)
class ArgSort(Op):
    """The positions of the first `count` elements in sorted order. Ties keep their order, and NaN is the largest."""

    axis: int
    count: Size
    descending: bool = False

    def infer(self, x: TensorType) -> TensorType:
        require_axes([self.axis], x)
        require(x.dtype not in (BOOL, STRING), f"it cannot order {x.dtype.name}")
        require_natural([self.count], "the result")
        size = x.shape[self.axis]
        require(at_least(size, self.count), self.count, " elements are wanted of ", size)
        return TensorType(INT64, with_size(x.shape, self.axis, self.count))

    def evaluate(self, x: Array) -> Array:
        x = widened(x)
        if self.descending:
            order = x.shape[self.axis] - 1 - np.flip(np.flip(x, self.axis).argsort(self.axis, "stable"), self.axis)
        else:
            order = x.argsort(self.axis, "stable")
        return order.take(np.arange(as_ints([self.count])[0]), self.axis).astype(np.int64)


def reduce(combine: str, x: Output, axes: Axes = None, keep: bool = False) -> Output:
    chosen = normalize_axes(axes, x.rank)
    if not chosen:
        return x
    result = Reduce(combine, chosen)(x)
    return result if keep else squeeze(result, chosen)


def reduce_sum(x: Output, axes: Axes = None, keep: bool = False) -> Output:
    """The sum along `axes`, or along all axes if None. With `keep` those stay with size 1."""
    return reduce("add", x, axes, keep)


def reduce_product(x: Output, axes: Axes = None, keep: bool = False) -> Output:
    """The product along `axes`, or along all axes if None. With `keep` those stay with size 1."""
    return reduce("multiply", x, axes, keep)


def reduce_max(x: Output, axes: Axes = None, keep: bool = False) -> Output:
    """The largest element along `axes`, or along all axes if None. With `keep` those stay with size 1."""
    return reduce("maximum", x, axes, keep)


def reduce_min(x: Output, axes: Axes = None, keep: bool = False) -> Output:
    """The smallest element along `axes`, or along all axes if None. With `keep` those stay with size 1."""
    return reduce("minimum", x, axes, keep)


def reduce_mean(x: Output, axes: Axes = None, keep: bool = False) -> Output:
    """The mean along `axes`, or along all axes if None. With `keep` those stay with size 1."""
    return reduce("mean", x, axes, keep)


def _position_of(combine: str, x: Output, axis: int, keep: bool, last: bool) -> Output:
    axis = normalize_axis(axis, x.rank)
    require(x.shape[axis] != 0, f"axis {axis} of {x.type} is empty, so it has no {combine}")
    x = reshape(x, with_size(x.shape, axis, larger(x.shape[axis], 1)))  # So that a run refuses an empty axis too.
    return winner(combine, x, axis, keep, last)


def winner(combine: str, x: Output, axis: int, keep: bool, last: bool) -> Output:
    """The position of the "maximum" or "minimum". For an empty axis it is none that exists."""
    hit = equal(x, reduce(combine, x, axis, keep=True))
    if is_float(x.dtype):
        hit = hit | is_nan(x)
    places = where(hit, positions(x.shape, axis), -1 if last else highest(INT64))
    return reduce("maximum" if last else "minimum", cast(places, INT64), axis, keep)


def arg_max(x: Output, axis: int, keep: bool = False, last: bool = False) -> Output:
    """The first (or `last`) position of the largest element. A NaN wins."""
    return _position_of("maximum", x, axis, keep, last)


def arg_min(x: Output, axis: int, keep: bool = False, last: bool = False) -> Output:
    """The first (or `last`) position of the smallest element. A NaN wins."""
    return _position_of("minimum", x, axis, keep, last)


def cumulative(combine: str, x: Output, axis: int) -> Output:
    """Each element combined with all before it along `axis`, by "add", "multiply", "maximum" or "minimum"."""
    return Cumulative(combine, normalize_axis(axis, x.rank))(x)


def arg_sort(x: Output, axis: int = -1, count: Size | None = None, descending: bool = False) -> Output:
    """The positions of the first `count` elements (by default all) in sorted order along `axis`.

    Ties keep their order, and NaN is the largest.
    """
    axis = normalize_axis(axis, x.rank)
    return ArgSort(axis, x.shape[axis] if count is None else count, descending)(x)
