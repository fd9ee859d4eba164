"""Arithmetic on tensors of positions, one tensor for each axis."""

from __future__ import annotations

import functools
from collections.abc import Sequence

from ferrule import ops
from ferrule.ir import Output, Size
from ferrule.ir.sizes import larger
from ferrule.ir.types import INT64
from ferrule.ops.elementwise import as_value


def ravel(coordinates: Sequence[Output], shape: Sequence[Size]) -> Output:
    """The row-major positions of coordinates."""
    flat = coordinates[0]
    for coordinate, size in zip(coordinates[1:], shape[1:], strict=True):
        flat = flat * size + coordinate
    return flat


def unravel(flat: Output, shape: Sequence[Size]) -> list[Output]:
    """The coordinates of row-major positions."""
    coordinates = []
    for size in reversed(shape[1:]):
        divisor = as_value(larger(size, 1), INT64)
        coordinates.append(ops.remainder(flat, divisor))
        flat = ops.divide(flat, divisor)
    return [flat, *reversed(coordinates)]


def inside(coordinates: Sequence[Output], shape: Sequence[Size]) -> Output:
    tests = (ops.greater_equal(at, 0) & ops.less(at, size) for at, size in zip(coordinates, shape, strict=True))
    return functools.reduce(ops.bitwise_and, tests)


def clamped(coordinates: Sequence[Output], shape: Sequence[Size]) -> list[Output]:
    return [ops.clip(at, 0, size - 1) for at, size in zip(coordinates, shape, strict=True)]


def mirrored(at: Output, size: Size, repeat_edge: bool = False) -> Output:
    """Fold positions into an axis, as if mirrors stood at its ends."""
    period = larger(2 * size if repeat_edge else 2 * size - 2, 1)
    phase = at % period
    return ops.minimum(phase, ops.subtract(period - repeat_edge, phase))


def cubic_weight(distance: Output, a: float = -0.75) -> Output:
    """Keys' cubic convolution kernel, for distances from 0 up."""
    near = (distance * (a + 2) - (a + 3)) * distance * distance + 1
    far = ops.where(ops.less(distance, 2), (((distance - 5) * distance + 8) * distance - 4) * a, 0)
    return ops.where(ops.less_equal(distance, 1), near, far)


def neighbors(at: Output, mode: str, a: float = -0.75) -> list[tuple[Output, Output]]:
    """The index and the weight of each element that takes part in "linear" or "cubic" interpolation at `at`."""
    below = ops.floor(at)
    base, fraction = ops.cast(below, INT64), at - below
    if mode == "linear":
        return [(base, 1 - fraction), (base + 1, fraction)]
    return [(base + tap, cubic_weight(abs(fraction - tap), a)) for tap in (-1, 0, 1, 2)]
