"""ONNX's numbers for element types."""

from __future__ import annotations

from typing import TYPE_CHECKING

import ml_dtypes
import numpy as np

from ferrule.errors import ModelError, UnsupportedError

if TYPE_CHECKING:
    from ferrule.ir import DType

# In the order of TensorProto.DataType, from 1: ONNX's name, then NumPy's or ml_dtypes'.
_TABLE = """float:float32 uint8 int8 uint16 int16 int32 int64 string:object bool float16 double:float64 uint32 uint64
complex64 complex128 bfloat16 float8e4m3fn:float8_e4m3fn float8e4m3fnuz:float8_e4m3fnuz float8e5m2:float8_e5m2
float8e5m2fnuz:float8_e5m2fnuz uint4 int4 float4e2m1:float4_e2m1fn float8e8m0:float8_e8m0fnu uint2 int2
float6e2m3:float6_e2m3fn float6e3m2:float6_e3m2fn"""
_ROWS = [(row.split(":")[0], row.split(":")[-1]) for row in _TABLE.split()]

DTYPES: dict[int, DType] = {n: np.dtype(getattr(ml_dtypes, row[1], row[1])) for n, row in enumerate(_ROWS, 1)}
NUMBERS: dict[DType, int] = {dtype: number for number, dtype in DTYPES.items()}
NAMES: dict[DType, str] = {DTYPES[number]: row[0] for number, row in enumerate(_ROWS, 1)}


def dtype_of(number: int) -> DType:
    if not number:
        raise ModelError("its element type is missing; export the model again")
    if number not in DTYPES:
        raise UnsupportedError(f"the element type number {number} is not one that ONNX defines; upgrade ferrule")
    return DTYPES[number]
