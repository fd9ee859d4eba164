"""Checks and small steps on the operands of layer-sized ops, whose inputs have named roles."""

from __future__ import annotations

from collections.abc import Sequence

from ferrule import ops
from ferrule.errors import ShapeError, UnsupportedError
from ferrule.ir import Output, Size
from ferrule.ir.sizes import may_be_same, product
from ferrule.ops.checks import require, show
from ferrule.ops.known import known_sizes

MICROSOFT = "com.microsoft"


def require_rank(x: Output, ranks: int | Sequence[int], role: str) -> None:
    allowed = [ranks] if isinstance(ranks, int) else ranks
    require(x.rank in allowed, f"{role} must have {' or '.join(map(str, allowed))} axes, but is {x.type}")


def require_shape(x: Output, shape: Sequence[Size], role: str) -> None:
    if x.rank != len(shape) or not all(map(may_be_same, x.shape, shape)):
        raise ShapeError(f"{role} must have the shape {show(shape)}, but is {x.type}")


def refuse_options(**used: object) -> None:
    """Raise if any of these attributes or inputs is in use."""
    if names := [name for name, value in used.items() if value]:
        raise UnsupportedError(f"{' and '.join(names)} cannot be used with ferrule; export the model without it")


def single_size(x: Output, role: str) -> Size:
    """The integer in a tensor of one element."""
    require(may_be_same(product(x.shape), 1), f"{role} must hold one element, but is {x.type}")
    return known_sizes(x)[0]


def unwrapped(indices: Output, size: Size) -> Output:
    """Move negative indices out of range, so that a gather reports them and does not count them from the end."""
    return ops.where(ops.less(indices, 0), indices - size, indices)


def plus(x: Output, bias: Output | None) -> Output:
    return x if bias is None else x + bias


def resized(x: Output, axis: int, size: Size, value: float = 0) -> Output:
    """Crop or fill the end of an axis."""
    if not size - x.shape[axis]:
        return x
    after: list[Size] = [0] * x.rank
    after[axis] = size - x.shape[axis]
    return ops.pad(x, [0] * x.rank, after, value)


def look_up(table: Output, rows: Output) -> Output:
    """Rows of a table, none of which may be negative."""
    require_rank(table, 2, "a table")
    return ops.take(table, unwrapped(rows, table.shape[0]))
