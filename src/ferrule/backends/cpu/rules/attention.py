"""The lowering rule for attention on the CPU."""

from __future__ import annotations

from ferrule import ops
from ferrule.backends.cpu.kernels.attention import BlockedAttention
from ferrule.backends.cpu.kernels.gemm.microkernel import choose_tile
from ferrule.backends.cpu.kernels.gemm.types import GemmTypes
from ferrule.ir import Node, Size
from ferrule.ir.sizes import ceil_divide, example
from ferrule.ir.types import FLOAT32
from ferrule.lower.attention import attention_result, head_sizes
from ferrule.lower.formula import Formula
from ferrule.lower.lowering import Lowering
from ferrule.lower.steps import Store
from ferrule.ops.layers import MaskedAttention


def _query_span(count: Size, lanes: int, registers: int) -> int:
    """How many queries go together. A wide tile is quicker, but its last one is filled up with work for nothing."""
    if not isinstance(count, int):
        return (4 if registers >= 32 and (lanes == 4 or example(count) > 256) else 2) * lanes
    relative_cost = {4: 1.0, 3: 1.04, 2: 1.12, 1: 1.6} if registers >= 32 else {2: 1.0, 1: 1.6}
    return lanes * min(relative_cost, key=lambda n: ceil_divide(count, n * lanes) * n * relative_cost[n])


def lower_attention(lowering: Lowering, node: Node) -> Formula | None:
    op, value, target = node.op, node.output(), lowering.device.target
    assert isinstance(op, ops.Attention)
    queries, keys, values, *masks = (lowering.formulas[source].cast(FLOAT32) for source in node.sources)
    *batch, count, _ = value.shape
    rank, lanes = len(value.shape), target.lanes()
    if (sizes := head_sizes(node)) is None or 0 in keys.shape or 0 in values.shape:
        return None
    if spare := -sizes[1] % lanes:
        none = (0,) * len(values.shape)
        values = Formula.of(lowering.padded(values, none, (*none[1:], spare)))
    views = [lowering.view(queries), lowering.view(keys, contiguous=-1), lowering.view(values, contiguous=-1)]
    query_view, key_view, value_view = (view.broadcast((*batch, *view.shape[-2:])) for view in views)
    masks = [mask.broadcast((1,) * (rank - len(mask.shape)) + mask.shape) for mask in masks]
    result = attention_result(FLOAT32, value.shape)
    stored = result
    if count == 1 and batch and batch[-1] != 1 and key_view.strides[-3] == value_view.strides[-3] == 0:
        # Single queries that share their keys fill the lanes together.
        swap = (*range(rank - 3), rank - 2, rank - 3, rank - 1)
        query_view, stored = query_view.transposed(swap), result.transposed(swap)
        key_view, value_view = (view.narrowed(rank - 3, 0, 1) for view in (key_view, value_view))
        masks = [mask.transposed(swap) for mask in masks]
    *batch, count, _ = stored.shape
    tile = choose_tile(target, GemmTypes.plain(FLOAT32), _query_span(count, lanes, target.registers))
    mask_view = None
    for mask in masks:
        mask = mask.transposed((*range(rank - 2), rank - 1, rank - 2))
        if all(load.strides[-1] == 0 for load in mask.loads):
            mask_view = lowering.view(mask.sliced(rank - 1, 0, 1))
        else:
            mask_view = lowering.stored(mask, range(rank), slack=tile.width)
        mask_view = mask_view.broadcast((*batch, key_view.shape[-2], count))
    lowering.emit(
        BlockedAttention(
            Store.plain(stored),
            query_view,
            key_view,
            value_view,
            mask_view,
            op.scale,
            isinstance(op, MaskedAttention),
            tile,
        )
    )
    return Formula.of(result).cast(value.dtype)
