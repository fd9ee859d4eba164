"""MurmurHash3 of 32 bits, with which converters hash features as scikit-learn does."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np

from ferrule import ops
from ferrule.formats.onnx.entries.common.operands import MICROSOFT
from ferrule.formats.onnx.registry import onnx_op
from ferrule.ir import Array, Output, TensorType
from ferrule.ir.types import INT32, STRING, UINT32
from ferrule.ops.checks import require
from ferrule.ops.host_ops import on_host

_MASK = 0xFFFFFFFF


def _rotated(word: Any, count: int) -> Any:
    word = word & _MASK
    return word << count | word >> 32 - count


def _hash(words: Sequence[Any], length: int, seed: int) -> Any:
    """Of `length` bytes as words, the last filled with zeros. They are Python's integers, or uint32 values."""
    state = seed
    for number, word in enumerate(words, 1):
        state = (_rotated(word * 0xCC9E2D51, 15) * 0x1B873593 ^ state) & _MASK
        if 4 * number <= length:
            state = (_rotated(state, 13) * 5 + 0xE6546B64) & _MASK
    state ^= length
    for shift, factor in ((16, 0x85EBCA6B), (13, 0xC2B2AE35)):
        state = (state ^ state >> shift) * factor & _MASK
    return state ^ state >> 16


def _hashed_texts(x: Array, *, seed: int) -> Array:
    hashes = []
    for content in (text.encode(errors="surrogateescape") for text in x.flat):
        words = [int.from_bytes(content[at : at + 4], "little") for at in range(0, len(content), 4)]
        hashes.append(_hash(words, len(content), seed))
    return np.array(hashes, UINT32).reshape(x.shape)


@onnx_op("MurmurHash3", domain=MICROSOFT)
def murmur_hash(x: Output, *, positive: int = 1, seed: int = 0) -> Output:
    if x.dtype == STRING:
        (hashes,) = on_host("MurmurHash3", _hashed_texts, [x], TensorType(UINT32, x.shape), seed=seed & _MASK)
        hashes = ops.reshape(hashes, x.shape)
    else:
        require((width := x.dtype.itemsize) in (4, 8), f"it hashes strings and numbers of 32 or 64 bits, not {x.type}")
        bits = ops.bitcast(x, f"u{width}")
        words = [ops.cast(bits >> shift, UINT32) for shift in range(0, 8 * width, 32)]
        hashes = _hash(words, width, seed & _MASK)
    return hashes if positive else ops.bitcast(hashes, INT32)
