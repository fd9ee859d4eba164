"""What a value in a graph can be."""

from __future__ import annotations

import math
from dataclasses import dataclass
from typing import Any, Literal, TypeAlias

import ml_dtypes
import numpy as np
from numpy.typing import NDArray

from ferrule.errors import LimitError
from ferrule.ir.sizes import Shape, Size, fresh_symbol, known_facts, product

Array: TypeAlias = NDArray[Any]
DType: TypeAlias = np.dtype[Any]

BOOL: DType = np.dtype(np.bool_)
INT8: DType = np.dtype(np.int8)
INT16: DType = np.dtype(np.int16)
INT32: DType = np.dtype(np.int32)
INT64: DType = np.dtype(np.int64)
UINT8: DType = np.dtype(np.uint8)
UINT16: DType = np.dtype(np.uint16)
UINT32: DType = np.dtype(np.uint32)
UINT64: DType = np.dtype(np.uint64)
FLOAT16: DType = np.dtype(np.float16)
BFLOAT16: DType = np.dtype(ml_dtypes.bfloat16)
FLOAT32: DType = np.dtype(np.float32)
FLOAT64: DType = np.dtype(np.float64)
STRING: DType = np.dtype(object)
SHORT_FLOATS = (FLOAT16, BFLOAT16)
# The element types that kernels are compiled for.
NATIVE_TYPES = frozenset(
    {BOOL, INT8, INT16, INT32, INT64, UINT8, UINT16, UINT32, UINT64, FLOAT32, FLOAT64, *SHORT_FLOATS}
)

MAX_RANK = 32
MAX_TENSOR_BYTES = 1 << 40


def is_float(dtype: DType) -> bool:
    return dtype.kind == "f" or (dtype.kind == "V" and "float" in dtype.name)


def is_integer(dtype: DType) -> bool:
    return dtype.kind in "iu" or (dtype.kind == "V" and "int" in dtype.name)


def register_type(dtype: DType) -> DType:
    """The type in which kernels compute: float32 for the 16-bit floats, and otherwise the type itself."""
    return FLOAT32 if dtype in SHORT_FLOATS else dtype


def is_exact_in_bfloat16(array: Array) -> bool:
    """Of float32 numbers. A corner is looked at first, which settles it for most arrays."""
    corner = array[(slice(8),) * array.ndim]
    return not any(np.bitwise_or.reduce(part.view(np.uint32), None) & 0xFFFF for part in (corner, array))


def lowest(dtype: DType) -> Any:
    """The value that never wins a maximum."""
    return -math.inf if is_float(dtype) else False if dtype == BOOL else int(ml_dtypes.iinfo(dtype).min)


def highest(dtype: DType) -> Any:
    return math.inf if is_float(dtype) else True if dtype == BOOL else int(ml_dtypes.iinfo(dtype).max)


@dataclass(frozen=True)
class TensorType:
    """A tensor of known element type and rank. Its sizes may be symbolic."""

    dtype: DType
    shape: Shape

    def __post_init__(self) -> None:
        if len(self.shape) > MAX_RANK:
            raise LimitError(f"a tensor has {len(self.shape)} axes, and the limit is {MAX_RANK}")
        count = 1
        for size in self.shape:
            count *= (size or 1) if isinstance(size, int) else 1
        if count * self.dtype.itemsize > MAX_TENSOR_BYTES:
            raise LimitError(f"a tensor of type {self} is over the limit of 1 TiB; check the sizes that lead to it")

    @property
    def rank(self) -> int:
        return len(self.shape)

    @property
    def size(self) -> Size:
        return product(self.shape)

    def __str__(self) -> str:
        return f"{self.dtype.name}[{', '.join(map(str, self.shape))}]"


Kind: TypeAlias = Literal["tensor", "sequence", "optional", "map", "unknown"]


@dataclass(frozen=True)
class OpaqueType:
    """A value whose form shows only at run time: a tensor of unknown rank, or a container.

    At run time a sequence is a list, an optional is its content or None, and a map is a dict.
    """

    kind: Kind = "unknown"
    dtype: DType | None = None

    def __str__(self) -> str:
        element = "?" if self.dtype is None else self.dtype.name
        return f"{element}[...]" if self.kind == "tensor" else f"{self.kind}<{element}>"


Type: TypeAlias = TensorType | OpaqueType


def open_type(dtype: DType | None, rank: int | None) -> Type:
    """A tensor type that promises no sizes."""
    if dtype is None or rank is None:
        return OpaqueType("tensor", dtype)
    return TensorType(dtype, tuple(fresh_symbol() for _ in range(rank)))


def renew_symbols(type: Type) -> Type:
    """The type with its fixed sizes kept and a fresh symbol for every other."""
    if isinstance(type, OpaqueType):
        return type
    return TensorType(type.dtype, tuple(size if isinstance(size, int) else fresh_symbol() for size in type.shape))


def normalized(type: Type) -> Type:
    """The type with sizes that are known to be equal written alike."""
    if isinstance(type, OpaqueType):
        return type
    shape = tuple(map(known_facts().normalized, type.shape))
    return type if shape == type.shape else TensorType(type.dtype, shape)


def type_of(value: Any) -> Type:
    """The exact type of a run-time value."""
    if isinstance(value, np.ndarray):
        return TensorType(value.dtype, value.shape)
    return OpaqueType("sequence" if isinstance(value, list) else "map" if isinstance(value, dict) else "optional")
