"""The numbers of ferrule.fbs, and the limits of a file."""

from __future__ import annotations

from enum import IntEnum

import ml_dtypes
import numpy as np

from ferrule.ir import DType

VERSION = 1
ALIGNMENT = 64
DIGEST_BYTES = 32
# Values inside values. A region takes three levels, and one that is kept as ONNX takes four.
MAX_DEPTH = 160
# Values may be shared, so a small file could otherwise stand for a tree that takes for ever to walk.
MAX_EXPANDED_VALUES = 200_000_000


class Kind(IntEnum):
    NOTHING, BOOLEAN, INTEGER, REAL, TEXT, BYTES, LIST, TUPLE, SET, MAP, DTYPE = range(11)
    ARRAY, STRINGS, SCALAR, SYMBOL, SUM, PRODUCT, CALL, RECORD, FUNCTION, GRAPH = range(11, 21)


class ValueSlot:
    KIND, INTEGER, TEXT, ITEMS, KEYS, REAL, SHAPE, GRAPH = range(8)


class TensorSlot:
    NAMES, RT_INFO = range(2)


class NodeSlot:
    OP, SOURCES, ORIGINS, RESULTS, REVEALS, RT_INFO, INPUT_RT_INFO = range(7)


class GraphSlot:
    NAME, METADATA, INPUTS, NODES, OUTPUTS = range(5)


class FileSlot:
    VERSION, PRODUCER, VALUES, CONTENT, WEIGHTS_SIZE, WEIGHTS_DIGEST = range(6)


_DTYPE_NAMES = """bool int8 int16 int32 int64 uint8 uint16 uint32 uint64 float16 float32 float64 complex64 complex128
object bfloat16 float8_e4m3fn float8_e4m3fnuz float8_e5m2 float8_e5m2fnuz float8_e8m0fnu float6_e2m3fn float6_e3m2fn
float4_e2m1fn int4 uint4 int2 uint2"""
DTYPES: dict[str, DType] = {name: np.dtype(getattr(ml_dtypes, name, name)) for name in _DTYPE_NAMES.split()}


def padding(size: int) -> bytes:
    return bytes(-size % ALIGNMENT)
