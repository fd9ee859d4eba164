"""What every device's rule for attention starts from."""

from __future__ import annotations

from ferrule.ir import DType, Node, Shape
from ferrule.ir.types import FLOAT32, register_type
from ferrule.lower.views import View, temporary


def head_sizes(node: Node) -> tuple[int, int] | None:
    """The widths of a key and of a value, if they are fixed and sums are float32, as a fused kernel needs."""
    value, keys = node.output(), node.sources[1]
    depth, width = keys.shape[-1], value.shape[-1]
    if register_type(value.dtype) != FLOAT32 or not isinstance(width, int) or not isinstance(depth, int):
        return None
    return None if 0 in keys.shape[-2:] else (depth, width)


def attention_result(dtype: DType, shape: Shape) -> View:
    """A result (batch, *heads, queries, width), laid out as (batch, queries, *heads, width).

    Models usually transpose it so next, which then costs nothing.
    """
    rank = len(shape)
    return temporary(dtype, shape, [0, rank - 2, *range(1, rank - 2), rank - 1] if rank > 3 else None)
