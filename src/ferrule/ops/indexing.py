"""Reading and writing at positions that other tensors give. Negative positions count from the end."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from ferrule.errors import index_error
from ferrule.ir import Array, Op, Output, Shape, TensorType
from ferrule.ir.conditions import any_of, at_least, equal_sizes, provably
from ferrule.ir.sizes import product
from ferrule.ir.types import is_integer
from ferrule.ops.checks import broadcast_shapes, common_dtype, normalize_axis, require, require_broadcasts_to
from ferrule.ops.elementwise import FUNCTIONS, widened
from ferrule.ops.movement import positions


def _selected_shape(x: TensorType, axis: int, indices: Sequence[TensorType]) -> Shape:
    require(
        len(indices) > 0 and 0 <= axis <= x.rank - len(indices), f"{len(indices)} indices do not fit at axis {axis}"
    )
    require(all(is_integer(index.dtype) for index in indices), "indices must be integers")
    selection = broadcast_shapes(*(index.shape for index in indices))
    for size in x.shape[axis : axis + len(indices)]:
        if not provably(has_entries := at_least(size, 1)):
            message = "no index is in range, because the axis is empty"
            require(any_of(has_entries, equal_sizes(product(selection), 0)), message)
    return (*x.shape[:axis], *selection, *x.shape[axis + len(indices) :])


def _checked_key(x: Array, first_axis: int, indices: Sequence[Array]) -> tuple[Any, ...]:
    for axis, index in enumerate(np.broadcast_arrays(*indices), first_axis):
        outside = (index < -x.shape[axis]) | (index >= x.shape[axis])
        if outside.any():
            raise index_error(int(index[outside].flat[0]), axis, x.shape[axis])
    return (*[slice(None)] * first_axis, *(index.astype(np.int64) for index in indices))


@dataclass(frozen=True)
class Gather(Op):
    """`x[:, ..., i, j]` in NumPy's terms: index tensors, broadcast together, select from `axis` and those after it."""

    axis: int

    def infer(self, x: TensorType, *indices: TensorType) -> TensorType:
        return TensorType(x.dtype, _selected_shape(x, self.axis, indices))

    def evaluate(self, x: Array, *indices: Array) -> Array:
        return np.asarray(x[_checked_key(x, self.axis, indices)], x.dtype)


@dataclass(frozen=True)
class Scatter(Op):
    """A copy of `x` with `updates` merged into `x[i, j]`, one after another in row-major order.

    `combine` is "replace" or an elementwise function: add, multiply, maximum or minimum.
    """

    combine: str = "replace"

    def infer(self, x: TensorType, updates: TensorType, *indices: TensorType) -> TensorType:
        require(self.combine in ("replace", "add", "multiply", "maximum", "minimum"), f"{self.combine!r} is unknown")
        require_broadcasts_to(updates.shape, _selected_shape(x, 0, indices))
        return TensorType(common_dtype(x, updates), x.shape)

    def evaluate(self, x: Array, updates: Array, *indices: Array) -> Array:
        key, result = _checked_key(x, 0, indices), widened(x).copy()
        if self.combine == "replace":
            result[key] = widened(updates)
        else:
            with np.errstate(all="ignore"):
                FUNCTIONS[self.combine].evaluate.at(result, key, widened(updates))  # type: ignore[attr-defined]
        return result.astype(x.dtype, copy=False)


def gather(x: Output, indices: Sequence[Output], axis: int = 0) -> Output:
    """NumPy's `x[:, ..., i, j]`: the index tensors, broadcast together, select from `axis` and the axes after it."""
    return Gather(normalize_axis(axis, x.rank))(x, *indices)


def take(x: Output, indices: Output, axis: int = 0) -> Output:
    """The slices of `x` at `indices` along `axis`, as in `numpy.take`."""
    return gather(x, [indices], axis)


def indices_along_axis(indices: Output, axis: int) -> list[Output]:
    """An index tensor for every axis: `indices` for `axis`, and each element's own position for the others."""
    axis = normalize_axis(axis, indices.rank)
    return [indices if other == axis else positions(indices.shape, other) for other in range(indices.rank)]


def take_along_axis(x: Output, indices: Output, axis: int) -> Output:
    """An element of `x` for each of `indices`, which has the same rank and gives its position along `axis`."""
    require(x.rank == indices.rank, f"the data is {x.type}, so indices of type {indices.type} have the wrong rank")
    return gather(x, indices_along_axis(indices, axis))


def scatter(x: Output, indices: Sequence[Output], updates: Output, combine: str = "replace") -> Output:
    """A copy of `x` with `updates` written to `x[i, j]`, where `indices` is `[i, j]`.

    `combine` is "replace", "add", "multiply", "maximum" or "minimum". Updates apply in row-major order.
    """
    return Scatter(combine)(x, updates, *indices)
