"""Tests on the elements of a tensor."""

from __future__ import annotations

import math

from ferrule import ops
from ferrule.ir import Output
from ferrule.ops.builders.arguments import widen


def is_infinite(x: Output, *, detect_negative: int = 1, detect_positive: int = 1) -> Output:
    x = widen(x)  # Some 8-bit floats have no infinity to compare with.
    if detect_negative and detect_positive:
        return ops.equal(abs(x), math.inf)
    if detect_negative or detect_positive:
        return ops.equal(x, math.inf if detect_positive else -math.inf)
    return ops.full(x.shape, False, bool)
