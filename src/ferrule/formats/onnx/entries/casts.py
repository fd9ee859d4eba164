"""Changes of element type."""

from __future__ import annotations

import functools
from typing import Any

import ml_dtypes
import numpy as np

from ferrule import ops
from ferrule.errors import RunError
from ferrule.formats.onnx.element_types import NAMES, dtype_of
from ferrule.formats.onnx.registry import onnx_op
from ferrule.ir import Array, DType, Output, TensorType
from ferrule.ir.types import BOOL, FLOAT32, FLOAT64, INT32, STRING, is_float
from ferrule.ops.builders.arguments import one_of
from ferrule.ops.checks import require
from ferrule.ops.elementwise import at_least_float32, widened
from ferrule.ops.opaque import Host

_POWER_OF_TWO = np.dtype(ml_dtypes.float8_e8m0fnu)


def _spell(x: Array) -> tuple[Array]:
    """Floats get eight significant digits, as in ONNX Runtime."""
    special = {"nan": "NaN", "inf": "INF", "-inf": "-INF"}
    form = ".8g" if is_float(x.dtype) else "d"
    words = [format(number, form) for number in widened(x).ravel().tolist()]
    return (np.array([special.get(word, word) for word in words], STRING).reshape(x.shape),)


def _parse(dtype: DType, x: Array) -> tuple[Array]:
    def number(word: str) -> Any:
        if is_float(dtype):
            return float(word)
        try:
            return int(word) % 2**64
        except ValueError:
            return int(float(word)) % 2**64

    try:
        numbers = [number(word) for word in x.flat]
    except (ValueError, OverflowError) as error:
        raise RunError(f"a string is not a number: {error}") from None
    return (np.array(numbers, dtype).reshape(x.shape),)


def _to_power_of_two(x: Output, saturate: bool, round_mode: str) -> Output:
    """float8e8m0 is the exponent of a float32, so rounding is a carry out of the fraction."""
    carries = {"up": 0x7FFFFF, "nearest": 0x400000, "down": 0}
    bits = ops.bitcast(ops.cast(x, FLOAT32), INT32) & 0x7FFFFFFF
    infinity, least = 0x7F800000, 0x400000
    exponent = ops.shift_right(ops.minimum(bits, infinity) + carries[one_of("round_mode", round_mode, carries)], 23)
    exponent = ops.where(ops.less_equal(bits, least), 0, exponent)  # 2**-127 is subnormal as a float32.
    if saturate:
        exponent = ops.where(ops.greater(bits, infinity), 255, ops.minimum(exponent, 254))
    else:
        exponent = ops.where(ops.less(bits, least), 255, exponent)
    return ops.bitcast(ops.cast(exponent, np.uint8), _POWER_OF_TWO)


def convert(x: Output, dtype: DType, saturate: bool = True, round_mode: str = "up") -> Output:
    if x.dtype == dtype:
        return x
    if dtype == STRING:
        return ops.reshape(Host((TensorType(STRING, x.shape),), "Cast", _spell)(x), x.shape)
    if x.dtype == STRING:
        wide = FLOAT64 if is_float(dtype) or dtype == BOOL else np.dtype(np.uint64)
        x = ops.reshape(Host((TensorType(wide, x.shape),), "Cast", functools.partial(_parse, wide))(x), x.shape)
    if dtype == _POWER_OF_TWO:
        return _to_power_of_two(x, saturate, round_mode)
    if saturate and dtype.name.startswith("float8"):
        largest = float(ml_dtypes.finfo(dtype).max)
        x = ops.clip(at_least_float32(x), -largest, largest)
    return ops.cast(x, dtype)


@onnx_op("Cast", since=6)
def cast(x: Output, *, to: int, saturate: int = 1, round_mode: str = "up") -> Output:
    return convert(x, dtype_of(to), bool(saturate), round_mode)


@onnx_op("Cast")
def cast_to_named_type(x: Output, *, to: str) -> Output:
    dtypes = {name.upper(): dtype for dtype, name in NAMES.items()}
    return convert(x, dtypes[one_of("to", to, dtypes)])


@onnx_op("CastLike")
def cast_like(x: Output, like: Output, *, saturate: int = 1, round_mode: str = "up") -> Output:
    return convert(x, like.dtype, bool(saturate), round_mode)


def _bit_width(dtype: DType) -> int:
    if dtype.kind != "V":
        return 8 * dtype.itemsize
    return ml_dtypes.finfo(dtype).bits if is_float(dtype) else ml_dtypes.iinfo(dtype).bits


@onnx_op("BitCast")
def bit_cast(x: Output, *, to: int) -> Output:
    dtype = dtype_of(to)
    require(_bit_width(x.dtype) == _bit_width(dtype), f"{x.dtype.name} and {dtype.name} differ in width")
    return ops.bitcast(x, dtype)
