"""Checks and small steps on the operands of layer-sized ops, whose inputs have named roles."""

from __future__ import annotations

from ferrule import ops
from ferrule.errors import UnsupportedError
from ferrule.ir import Output, Size
from ferrule.ops.builders.arguments import require_rank, scalar
from ferrule.ops.known import known_sizes

MICROSOFT = "com.microsoft"


def refuse_options(**used: object) -> None:
    """Raise if any of these attributes or inputs is in use."""
    if names := [name for name, value in used.items() if isinstance(value, Output) or value]:
        raise UnsupportedError(f"{' and '.join(names)} cannot be used with ferrule; export the model without it")


def single_size(x: Output, role: str) -> Size:
    """The integer in a tensor of one element."""
    return known_sizes(scalar(x, role))[0]


def unwrapped(indices: Output, size: Size) -> Output:
    """Move negative indices out of range, so that a gather reports them and does not count them from the end."""
    return ops.where(ops.less(indices, 0), indices - size, indices)


def plus(x: Output, bias: Output | None) -> Output:
    return x if bias is None else x + bias


def resized(x: Output, axis: int, size: Size, value: float = 0) -> Output:
    """Crop or fill the end of an axis."""
    if size == x.shape[axis]:
        return x
    after: list[Size] = [0] * x.rank
    after[axis] = size - x.shape[axis]
    return ops.pad(x, [0] * x.rank, after, value)


def look_up(table: Output, rows: Output) -> Output:
    """Rows of a table, none of which may be negative."""
    require_rank(table, "a table", 2)
    return ops.take(table, unwrapped(rows, table.shape[0]))
