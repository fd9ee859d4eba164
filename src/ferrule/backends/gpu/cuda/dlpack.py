"""Tensors in GPU memory, handed to and from other libraries without a copy."""

from __future__ import annotations

from dataclasses import dataclass
from types import SimpleNamespace
from typing import Any

import numpy as np

from ferrule.errors import FeedError
from ferrule.ir import Array, DType
from ferrule.ir.types import BFLOAT16, NATIVE_TYPES
from ferrule.lower.views import dense_strides
from ferrule.runtime.dlpack import tensor_in

CPU, CUDA, CUDA_MANAGED = 1, 2, 13
_REFUSALS = (TypeError, ValueError, BufferError, RuntimeError)


def _code(dtype: DType) -> int:
    return 4 if dtype == BFLOAT16 else {"i": 0, "u": 1, "f": 2, "b": 6}[dtype.kind]


_DTYPES = {(_code(dtype), 8 * dtype.itemsize, 1): dtype for dtype in NATIVE_TYPES}


@dataclass(frozen=True)
class Span:
    """Row-major elements on a card. They are there while `owner` lives."""

    card: int
    address: int
    shape: tuple[int, ...]
    dtype: DType
    owner: Any

    def capsule(self) -> Any:
        return _capsule(CUDA, self.card, self.address, self.shape, self.dtype, self.owner)


def host_capsule(array: Array) -> Any:
    """Of a row-major array in main memory. NumPy's own export lacks bfloat16."""
    return _capsule(CPU, 0, array.ctypes.data, array.shape, array.dtype, array)


def _capsule(kind: int, number: int, address: int, shape: tuple[int, ...], dtype: DType, owner: Any) -> Any:
    """NumPy makes it, and never reads the elements. Its deleter is native, so it may be called during exit."""
    bits = {"shape": shape, "typestr": f"<u{dtype.itemsize}", "data": (address, False), "version": 3}
    capsule = np.asarray(SimpleNamespace(__array_interface__=bits, owner=owner)).__dlpack__()
    tensor = tensor_in(capsule)
    tensor.device_type, tensor.device_id, tensor.code = kind, number, _code(dtype)
    return capsule


def card_of(value: Any) -> int | None:
    """The number of the card on which a tensor of any library lies."""
    kind, number = value.__dlpack_device__() if hasattr(value, "__dlpack_device__") else (None, 0)
    return int(number) if kind in (CUDA, CUDA_MANAGED) else None


def take(name: str, value: Any, stream: int) -> tuple[Span, bool]:
    """The tensor, and whether its library makes `stream` wait for the elements. If not, the legacy stream waits.

    The capsule stays unused, and so frees itself.
    """
    try:
        try:
            capsule, is_ordered = value.__dlpack__(stream=stream), True
        except _REFUSALS:  # TensorFlow takes no stream.
            capsule, is_ordered = value.__dlpack__(stream=None), False
        tensor = tensor_in(capsule)
    except _REFUSALS as error:
        raise FeedError(f"input {name!r} cannot be read through DLPack: {error}") from None
    if (dtype := _DTYPES.get((tensor.code, tensor.bits, tensor.lanes))) is None:
        found = f"DLPack's type {tensor.code} of {tensor.bits} bits"
        raise FeedError(f"input {name!r} holds {found}, which the cuda device cannot read; feed a NumPy array")
    shape = tuple(tensor.shape[axis] for axis in range(tensor.ndim))
    if tensor.strides and 0 not in shape:
        strides = [tensor.strides[axis] if size > 1 else 0 for axis, size in enumerate(shape)]
        if tuple(strides) != dense_strides(shape):
            raise FeedError(f"input {name!r} has the strides {strides}, and must be row-major; call .contiguous()")
    return Span(tensor.device_id, (tensor.data or 0) + tensor.byte_offset, shape, dtype, capsule), is_ordered
