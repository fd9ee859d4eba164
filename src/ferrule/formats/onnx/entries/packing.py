"""Codes of a few bits, packed into bytes or words from the lowest bit up."""

from __future__ import annotations

import numpy as np

from ferrule import ops
from ferrule.errors import ShapeError
from ferrule.formats.onnx.element_types import dtype_of
from ferrule.formats.onnx.entries.common.operands import resized, single_size
from ferrule.formats.onnx.entries.quantized import UINT8
from ferrule.formats.onnx.registry import onnx_op
from ferrule.ir import DType, Output, Size
from ferrule.ir.sizes import ceil_divide
from ferrule.ir.types import INT64
from ferrule.ops.builders.arguments import shaped
from ferrule.ops.checks import require, require_natural


def _flattened(x: Output) -> Output:
    """Merge the last two axes."""
    return ops.reshape(x, (*x.shape[:-2], x.shape[-2] * x.shape[-1]))


def unpack_bytes(x: Output, bits: int) -> Output:
    """The codes in each word along the last axis, for a number of `bits` that divides the word's."""
    width = 8 * x.dtype.itemsize
    if bits == width:
        return x
    return _flattened(ops.shift_right(x[..., None], np.arange(0, width, bits)) & (1 << bits) - 1)


def _numbers(digits: Output, radix: int, places: int, count: Size) -> Output:
    """`count` numbers of `places` digits each, least significant first. Missing digits are zeros."""
    grouped = ops.reshape(resized(digits, -1, count * places), (*digits.shape[:-1], count, places))
    return ops.reduce_sum(ops.cast(grouped, INT64) * [radix**place for place in range(places)], -1)


def _digits(numbers: Output, radix: int, places: int) -> Output:
    return _flattened(ops.divide(numbers[..., None], [radix**place for place in range(places)]) % radix)


def _code(bits: int | None, radix: int | None, group_size: int | None) -> tuple[int, int, int]:
    """The radix, the digits in a group, and the bits that a group takes."""
    if bits is not None and radix is None and group_size is None:
        require(1 <= bits <= 8, f"bits must be from 1 to 8, not {bits}")
        return 1 << bits, 1, bits
    if bits is not None or radix is None or group_size is None:
        raise ShapeError("give either bits, or both radix and group_size")
    fits = 2 <= radix <= 256 and 0 < group_size < 63 and radix**group_size < 2**63
    require(fits, "radix must be from 2 to 256 and group_size positive, and a group must fit in 63 bits")
    return radix, group_size, (radix**group_size - 1).bit_length()


def _word_bits(dtype: DType) -> int:
    require(dtype in (UINT8, np.dtype(np.uint32)), f"packed words must be uint8 or uint32, not {dtype.name}")
    return 8 * dtype.itemsize


@onnx_op("Pack", since=29)
def pack(
    x: Output,
    *,
    axis: int = -1,
    bits: int | None = None,
    group_size: int | None = None,
    output_type: int = 2,
    radix: int | None = None,
) -> Output:
    (radix, places, width), word = _code(bits, radix, group_size), _word_bits(dtype_of(output_type))
    codes = ops.move_axis(x, axis, -1)
    stream = _digits(_numbers(codes, radix, places, ceil_divide(codes.shape[-1], places)), 2, width)
    words = _numbers(stream, 2, word, ceil_divide(stream.shape[-1], word))
    return ops.move_axis(ops.cast(words, dtype_of(output_type)), -1, axis)


@onnx_op("Unpack", since=29)
def unpack(
    x: Output,
    count: Output,
    *,
    axis: int = -1,
    bits: int | None = None,
    group_size: int | None = None,
    radix: int | None = None,
) -> Output:
    (radix, places, width), word = _code(bits, radix, group_size), _word_bits(x.dtype)
    words, wanted = ops.move_axis(x, axis, -1), single_size(count, "count")
    require_natural([wanted], "the result")
    groups = ceil_divide(wanted, places)
    shaped(words, (*words.shape[:-1], ceil_divide(groups * width, word)), "the input, with its packed axis last,")
    if places == 1 and word % width == 0:
        codes = unpack_bytes(words, width)
    else:
        codes = _digits(_numbers(unpack_bytes(words, 1), 2, width, groups), radix, places)
    return ops.move_axis(ops.cast(ops.narrow(codes, -1, 0, wanted), UINT8), -1, axis)
