"""From real numbers to integers and their scales."""

from __future__ import annotations

import numpy as np

from ferrule.ir import Array

# Products of two scales must stay normal numbers.
_LEAST_SCALE = 1e-18
# The shares of a block's range that are tried. Clipping its ends makes the steps finer for the rest.
_SHRINKS = {8: (1.0,), 4: (1.0, 0.95, 0.9, 0.85)}
_ELEMENTS_AT_A_TIME = 1 << 18


def scale_and_zero(low: float, high: float, dtype: str, symmetric: bool) -> tuple[Array, Array]:
    """For bytes that cover a range. Zero is always exact, since padding needs it."""
    low, high, first = min(low, 0), max(high, 0), int(np.iinfo(dtype).min)
    scale = max(max(-low, high) / 127 if symmetric else (high - low) / 255, _LEAST_SCALE)
    return np.array(scale, np.float32), np.array(first + (128 if symmetric else round(-low / scale)), dtype)


def round_rows(
    weights: Array, largest: int, per_row: bool = True, least_scales: Array | float = 0
) -> tuple[Array, Array]:
    """int8 numbers from `-largest` to `largest`, and a scale for each index of the first axis."""
    others = tuple(range(1, weights.ndim))
    scales = np.maximum(np.maximum(weights.max(others), -weights.min(others)) / largest, least_scales)
    scales = np.maximum(scales if per_row else np.full_like(scales, scales.max()), _LEAST_SCALE).astype(np.float32)
    return np.rint(weights / np.expand_dims(scales, others)).astype(np.int8), scales


def round_blocks(weights: Array, bits: int, block_size: int) -> tuple[Array, Array, Array]:
    """Unsigned codes for weights [outputs, depth], and a scale and a zero point for each block along the depth."""
    depth = weights.shape[1]
    step = max(_ELEMENTS_AT_A_TIME // depth, 1)
    parts = []
    for start in range(0, len(weights), step):
        rows = np.pad(np.ascontiguousarray(weights[start : start + step]), ((0, 0), (0, -depth % block_size)))
        parts.append(_best_codes(rows.reshape(len(rows), -1, block_size), bits))
    codes, scales, zeros = (np.concatenate(part).reshape(len(weights), -1) for part in zip(*parts, strict=True))
    return codes[:, :depth], scales, zeros


def _best_codes(blocks: Array, bits: int) -> tuple[Array, Array, Array]:
    top = np.float32(2**bits - 1)
    low, high = blocks.min(-1, keepdims=True, initial=0), blocks.max(-1, keepdims=True, initial=0)
    whole = np.maximum(high / top - low / top, np.float32(_LEAST_SCALE))
    zeros = np.rint(-low / whole)

    def codes(scales: Array) -> Array:
        return np.clip(np.rint(blocks / scales) + zeros, 0, top)

    shrinks = np.array(_SHRINKS[bits], np.float32)
    scales = whole
    if len(shrinks) > 1:
        errors = [np.square((codes(whole * s) - zeros) * s - blocks / whole).sum(-1, keepdims=True) for s in shrinks]
        scales = whole * shrinks[np.argmin(errors, 0)]
    return codes(scales).astype(np.uint8), scales, zeros.astype(np.uint8)
