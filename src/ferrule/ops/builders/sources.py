"""Ranges of numbers whose bounds are tensors."""

from __future__ import annotations

from ferrule import ops
from ferrule.ir import Output, Undecided
from ferrule.ir.sizes import ceil_divide, larger
from ferrule.ir.types import FLOAT64, INT64, is_float
from ferrule.ops.builders.arguments import scalar, widen
from ferrule.ops.checks import require
from ferrule.ops.known import constant_scalar, known_sizes


def _steps(start: Output, limit: Output, delta: Output) -> Output:
    """0, 1, ... for each element of a range."""
    if is_float(start.dtype):
        span = ops.cast(limit, FLOAT64) - ops.cast(start, FLOAT64)
        count = ops.ceil(span / ops.cast(delta, FLOAT64))
        # Floats divide by zero in silence, so an integer division reports it.
        return ops.count_up(ops.divide(ops.cast(count, INT64), ops.cast(ops.not_equal(delta, 0), INT64)))
    start, limit, delta = (ops.cast(bound, INT64) for bound in (start, limit, delta))
    try:
        (first,), (end,), (step,) = map(known_sizes, (start, limit, delta))
        return ops.iota(larger(ceil_divide(end - first, step) if step > 0 else ceil_divide(first - end, -step), 0))
    except Undecided:
        return ops.count_up(ops.divide(limit - start + delta - ops.sign(delta), delta))


def arange(start: Output, limit: Output, delta: Output) -> Output:
    start, limit, delta = scalar(start, "start"), scalar(limit, "limit"), scalar(delta, "delta")
    require(constant_scalar(delta) != 0, "the step of a range cannot be zero")
    values = ops.cast(_steps(start, limit, delta), widen(start).dtype)
    if constant_scalar(delta) != 1:
        values = values * widen(delta)
    return ops.cast(values if constant_scalar(start) == 0 else values + widen(start), start.dtype)
