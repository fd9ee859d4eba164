"""Elements of under 8 bits, which files pack from the low bit up and arrays hold one to a byte."""

from __future__ import annotations

import math

import ml_dtypes
import numpy as np

from ferrule.ir import Array, DType
from ferrule.ir.types import is_float


def bits_of(dtype: DType) -> int:
    if dtype.kind != "V":
        return dtype.itemsize * 8
    return ml_dtypes.finfo(dtype).bits if is_float(dtype) else ml_dtypes.iinfo(dtype).bits


def unpack(data: Array, bits: int, count: int) -> Array:
    """One byte for each of the first `count` elements."""
    group = math.lcm(bits, 8) // 8
    if group > 1:
        triples = np.pad(data, (0, -data.size % group)).reshape(-1, group).astype(np.uint32)
        data = (triples << np.arange(0, 8 * group, 8, dtype=np.uint32)).sum(1, np.uint32)
    fields = data[:, None] >> np.arange(0, 8 * group, bits, dtype=data.dtype)
    fields &= (1 << bits) - 1
    return fields.astype(np.uint8, copy=False).reshape(-1)[:count]


def pack(array: Array) -> Array:
    """The bytes of the elements in row-major order."""
    codes = np.ascontiguousarray(array).reshape(-1, 1).view(np.uint8)
    return np.packbits(np.unpackbits(codes, 1, bits_of(array.dtype), "little"), bitorder="little")
