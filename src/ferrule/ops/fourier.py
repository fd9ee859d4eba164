"""The discrete Fourier transform, as matrix products. A last axis of 2 holds a complex number, and one of 1 a real."""

from __future__ import annotations

import math

import numpy as np

from ferrule.ir import DType, Output, Size
from ferrule.ir.sizes import Expression, product, same
from ferrule.ir.types import FLOAT64
from ferrule.ops.elementwise import cast, cos, less, minimum, sin, where
from ferrule.ops.movement import concat, move_axis, narrow, pad, reshape, stack
from ferrule.ops.sources import constant, iota

# Up to this length a transform is one product. Longer ones are factored, so that no matrix grows with the square.
DIRECT_LENGTH = 512


def fourier_transform(x: Output, sign: int = -1, count: Size | None = None) -> Output:
    """The first `count` sums of `x[..., j] * exp(sign * 2 pi i j k / n)`, from [..., n, 1 or 2] to [..., count, 2]."""
    length = x.shape[-2]
    count = length if count is None else count
    if isinstance(length, int) and isinstance(count, int):
        if length <= DIRECT_LENGTH:
            return _directly(x, sign, length, count)
        if (factor := next(n for n in range(math.isqrt(length), 0, -1) if length % n == 0)) > 1:
            return narrow(_by_factors(x, sign, factor, length // factor), -2, 0, count)
    return _by_convolution(x, sign, count)


def _directly(x: Output, sign: int, length: int, count: int) -> Output:
    phases = np.outer(np.arange(length), np.arange(count)) % length
    roots = np.exp(sign * 2j * np.pi * phases / length)
    # Quarter turns are made exact, so that the sums which must be real are.
    roots = np.where(4 * phases % length == 0, np.round(roots), roots)
    rows = np.stack([roots, 1j * roots][: 1 if same(x.shape[-1], 1) else 2], 1)
    matrix = constant(np.stack([rows.real, rows.imag], -1).reshape(-1, 2 * count), x.dtype)
    leading = x.shape[:-2]
    return reshape(reshape(x, (product(leading), matrix.shape[0])) @ matrix, (*leading, count, 2))


def _roots(phases: Output, period: Size, sign: int, dtype: DType) -> Output:
    """`exp(sign * 2 pi i phases / period)`. The integers are reduced first, so the angle loses nothing."""
    angles = cast(phases % period, FLOAT64) / period * (sign * 2 * math.pi)
    return cast(stack([cos(angles), sin(angles)], -1), dtype)


def _times(x: Output, factor: Output) -> Output:
    if same(x.shape[-1], 1):
        return x * factor
    return x[..., :1] * factor + x[..., 1:] * concat([-factor[..., 1:], factor[..., :1]], -1)


def _by_factors(x: Output, sign: int, rows: int, columns: int) -> Output:
    """Cooley and Tukey's step: transform the columns of a grid, turn each element, then transform the rows."""
    leading = x.shape[:-2]
    grid = fourier_transform(move_axis(reshape(x, (*leading, rows, columns, x.shape[-1])), -3, -2), sign)
    grid = _times(grid, _roots(iota(columns)[:, None] * iota(rows), rows * columns, sign, x.dtype))
    grid = fourier_transform(move_axis(grid, -3, -2), sign)
    return reshape(move_axis(grid, -3, -2), (*leading, rows * columns, 2))


def _by_convolution(x: Output, sign: int, count: Size) -> Output:
    """Bluestein's method, for a large prime or a length known only at run time. Its code serves a range of lengths."""
    length, span = x.shape[-2], DIRECT_LENGTH
    while span < 2 * length:
        span *= 4 if isinstance(length, Expression) else 2
    places = iota(span)
    distance = minimum(places, span - places)
    chirp = _roots(distance * distance, 2 * length, sign, x.dtype)
    kernel = where(less(distance, length)[:, None], chirp * np.array([1, -1]), 0)
    padded = pad(x, [0] * x.rank, [*[0] * (x.rank - 2), span - length, 0])
    spectrum = _times(fourier_transform(_times(padded, chirp)), fourier_transform(kernel))
    return narrow(_times(fourier_transform(spectrum, 1), chirp), -2, 0, count) * (1 / span)
