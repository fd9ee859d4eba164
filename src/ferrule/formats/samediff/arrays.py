"""FlatArray: ND4J's element types, its shape-info, and the bytes of the elements."""

from __future__ import annotations

import itertools
import math

import numpy as np

from ferrule.errors import ModelError, UnsupportedError
from ferrule.formats.flatbuffer import Table
from ferrule.formats.samediff.records import Encoding
from ferrule.ir import Array, DType
from ferrule.ir.types import BFLOAT16, BOOL, FLOAT32, MAX_RANK, MAX_TENSOR_BYTES, STRING

_EMPTY, _UNSIGNED = 8, 1 << 23
_INTEGER_BITS = {8: 1 << 15, 16: 1 << 16, 32: 1 << 17, 64: 1 << 18}
# By number in the DType enum: the type, and its bits in the `extras` word of a shape-info.
_TYPES: dict[int, tuple[DType, int]] = {
    1: (BOOL, 1 << 19),
    3: (np.dtype(np.float16), 1 << 12),
    5: (FLOAT32, 1 << 13),
    6: (np.dtype(np.float64), 1 << 14),
    **{7 + n: (np.dtype(f"int{width}"), bit) for n, (width, bit) in enumerate(_INTEGER_BITS.items())},
    **{11 + n: (np.dtype(f"uint{width}"), bit | _UNSIGNED) for n, (width, bit) in enumerate(_INTEGER_BITS.items())},
    17: (BFLOAT16, 1 << 11),
    50: (STRING, 1 << 20),
}
DTYPES = {number: dtype for number, (dtype, _) in _TYPES.items()}
_NUMBERS = {dtype: number for number, dtype in DTYPES.items()}
_OTHER_NAMES = {2: "FLOAT8", 4: "HALF2", 15: "QINT8", 16: "QINT16", 51: "UTF16", 52: "UTF32"}


def dtype_of(number: int) -> DType:
    if number not in DTYPES:
        name = _OTHER_NAMES.get(number, f"number {number}")
        raise UnsupportedError(f"the element type {name} is not supported; cast to a common type before saving")
    return DTYPES[number]


def number_of(dtype: DType) -> int:
    if dtype not in _NUMBERS:
        raise UnsupportedError(f"SameDiff has no element type {dtype.name}; cast to a common type, or use .ferrule")
    return _NUMBERS[dtype]


def read_array(table: Table) -> Array:
    """A row-major array in this machine's byte order, with memory of its own."""
    numbers = table.array(0, np.int64)
    rank = int(numbers[0]) if len(numbers) else -1
    if not 0 <= rank <= MAX_RANK or len(numbers) != 2 * rank + 4:
        raise ModelError(
            f"its shape-info {numbers[:12].tolist()} is not valid; the file is damaged or from before mid-May 2018"
        )
    info = numbers.tolist()
    shape, strides = info[1 : rank + 1], info[rank + 1 : 2 * rank + 1]
    dtype, data, order = dtype_of(table.scalar(2, "b") or 5), table.array(1, np.uint8), table.scalar(3, "b")
    if order not in (0, 1):
        raise ModelError(f"its byte order is number {order}, and only 0 and 1 exist")
    if min(shape, default=0) < 0 or math.prod(size or 1 for size in shape) * dtype.itemsize > MAX_TENSOR_BYTES:
        raise ModelError(f"its shape {shape} is not possible")
    if 0 in shape or (info[-3] & _EMPTY and not len(data)):
        return np.empty(shape if 0 in shape else [0], dtype)
    count = math.prod(shape)
    elements = _read_strings(data, count) if dtype == STRING else _read_numbers(data, dtype, ">" if order else "<")
    strides = [0 if size == 1 else step for size, step in zip(shape, strides, strict=True)]
    last = sum((size - 1) * step for size, step in zip(shape, strides, strict=True))
    if max(count - 1, last) >= len(elements) or min(strides, default=0) < 0:
        raise ModelError(f"its shape {shape} and strides {strides} do not fit the {len(elements)} elements it holds")
    view = np.lib.stride_tricks.as_strided(elements, shape, [step * elements.itemsize for step in strides])
    if dtype in (STRING, BOOL):
        return view.astype(dtype, order="C")
    return view.astype(view.dtype.newbyteorder("="), order="C").view(dtype)


def _read_numbers(data: Array, dtype: DType, byte_order: str) -> Array:
    """As unsigned integers, since not every element type can have its bytes swapped."""
    return data[: len(data) - len(data) % dtype.itemsize].view(f"{byte_order}u{dtype.itemsize}")


def _read_strings(data: Array, count: int) -> Array:
    start = 8 * (count + 1)
    # The offsets are little-endian whatever the array's byte order says.
    offsets = data[:start].view("<i8").tolist() if start <= len(data) else []
    if not offsets or offsets[0] != 0 or offsets != sorted(offsets) or offsets[-1] > len(data) - start:
        raise ModelError(f"the offsets of its {count} strings do not fit its {len(data)} bytes")
    text = data[start:].tobytes()
    return np.array([text[a:b].decode(errors="surrogateescape") for a, b in itertools.pairwise(offsets)], STRING)


def encoded(array: Array, encoding: Encoding) -> tuple[list[int], Array, int]:
    """The shape-info, the bytes and the DType number."""
    if encoding.is_legacy:
        array = as_legacy(array)
    number, shape, is_row_major = number_of(array.dtype), array.shape, encoding.array_order == "C"
    strides = [math.prod(shape[axis + 1 :] if is_row_major else shape[:axis]) for axis in range(array.ndim)]
    extras = (0 if encoding.is_legacy else _TYPES[number][1]) | (0 if array.size else _EMPTY)
    info = [array.ndim, *shape, *strides, extras, 1, ord(encoding.array_order.lower())]
    elements = array.ravel("C" if is_row_major else "F")
    if array.dtype == STRING:
        texts = [text if isinstance(text, bytes) else str(text).encode(errors="surrogateescape") for text in elements]
        offsets = np.cumsum([0, *map(len, texts)]).astype("<i8").tobytes() if texts else b""
        return info, np.frombuffer(offsets + b"".join(texts), np.uint8), number
    unsigned = f"u{array.itemsize}"
    ordered = elements.view(unsigned).astype((">" if encoding.byte_order == "big" else "<") + unsigned)
    return info, ordered.view(np.uint8), number


def as_legacy(array: Array) -> Array:
    if array.dtype == FLOAT32:
        return array
    if array.dtype != STRING:
        with np.errstate(all="ignore"):
            narrow = array.astype(FLOAT32)
            if np.array_equal(narrow.astype(array.dtype), array):
                return narrow
    raise UnsupportedError(
        f"the legacy layout holds only float32, which would change this {array.dtype.name} array; use the current one"
    )
