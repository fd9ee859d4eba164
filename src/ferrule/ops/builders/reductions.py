"""Running sums and products, which may be exclusive or reversed."""

from __future__ import annotations

from ferrule import ops
from ferrule.ir import Output
from ferrule.ops.builders.arguments import scalar
from ferrule.ops.checks import normalize_axis
from ferrule.ops.known import known_ints
from ferrule.ops.movement import slice_axis, with_size
from ferrule.ops.reduction import neutral


def _cumulative(combine: str, x: Output, along: Output, exclusive: int, reverse: int) -> Output:
    axis, step = normalize_axis(known_ints(scalar(along, "the axis"))[0], x.rank), -1 if reverse else 1
    x = slice_axis(x, axis, None, None, step)
    if exclusive:
        shift = with_size((0,) * x.rank, axis, 1)
        x = ops.pad(x, shift, [-amount for amount in shift], neutral(combine, x.dtype))
    return slice_axis(ops.cumulative(combine, x, axis), axis, None, None, step)


def cumulative_sum(x: Output, axis: Output, *, exclusive: int = 0, reverse: int = 0) -> Output:
    return _cumulative("add", x, axis, exclusive, reverse)


def cumulative_product(x: Output, axis: Output, *, exclusive: int = 0, reverse: int = 0) -> Output:
    return _cumulative("multiply", x, axis, exclusive, reverse)
