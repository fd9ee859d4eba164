"""Ops that read no tensor's values: constants, counting, and sizes as values."""

from __future__ import annotations

from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import Any

import numpy as np
from numpy.typing import DTypeLike

from ferrule.ir import Array, Op, Output, Shape, Size, TensorType
from ferrule.ir.node import refuse_handle_comparison
from ferrule.ir.sizes import Expression
from ferrule.ir.types import FLOAT32, INT64, STRING
from ferrule.ops.checks import require_natural


@dataclass(frozen=True, eq=False)
class Constant(Op):
    """A stored tensor. The array may have any strides, and nobody writes to it."""

    value: Array = field(repr=False)
    __eq__, __hash__ = object.__eq__, object.__hash__

    def infer(self) -> TensorType:
        return TensorType(self.value.dtype, self.value.shape)

    def evaluate(self) -> Array:
        return self.value


@dataclass(frozen=True)
class Sizes(Op):
    """An int64 tensor whose elements are sizes, listed in row-major order."""

    values: Shape
    layout: tuple[int, ...]

    def infer(self) -> TensorType:
        return TensorType(INT64, self.layout)

    def evaluate(self) -> Array:
        return np.array(self.values, np.int64).reshape(self.layout)


@dataclass(frozen=True)
class ShapeOf(Op):
    """The shape of a tensor, as an int64 vector."""

    def infer(self, x: TensorType) -> TensorType:
        return TensorType(INT64, (x.rank,))

    def evaluate(self, x: Array) -> Array:
        return np.array(x.shape, np.int64)

    def is_relevant_to_values(self, index: int) -> bool:
        return False


@dataclass(frozen=True)
class Iota(Op):
    """The int64 vector 0, 1, ..., count - 1."""

    count: Size

    def infer(self) -> TensorType:
        require_natural([self.count], "the result")
        return TensorType(INT64, (self.count,))

    def evaluate(self) -> Array:
        return np.arange(as_ints([self.count])[0], dtype=np.int64)


def as_ints(sizes: Iterable[Size]) -> tuple[int, ...]:
    """Attributes as `evaluate` sees them: every symbol has been replaced by then."""
    result = tuple(sizes)
    assert not any(isinstance(size, Expression) for size in result)
    return result  # type: ignore[return-value]


def constant(value: Any, dtype: DTypeLike | None = None) -> Output:
    """A constant with its own copy of `value`. Python floats become float32 unless `dtype` says otherwise."""
    refuse_handle_comparison(value)
    with np.errstate(over="ignore"):
        array = np.array(value, dtype)
    if dtype is None and array.dtype == np.float64 and not isinstance(value, np.ndarray | np.generic):
        array = array.astype(FLOAT32)
    if array.dtype.kind in "US":
        array = array.astype(str).astype(STRING)
    return Constant(array)()


def size_tensor(sizes: Any) -> Output:
    """A size, or a list or object array of sizes, as an int64 tensor."""
    array = np.array(sizes, object)
    values = tuple(size if isinstance(size, Expression) else int(size) for size in array.flat)
    op = Sizes(values, array.shape)
    return op() if op.symbols else Constant(op.evaluate())()


def shape_of(x: Output) -> Output:
    """The sizes of `x`, as an int64 vector."""
    return ShapeOf()(x)


def iota(count: Size) -> Output:
    """The int64 vector 0, 1, ..., `count` - 1."""
    return Iota(count)()
