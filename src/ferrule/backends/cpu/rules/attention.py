"""The lowering rule for attention on the CPU."""

from __future__ import annotations

from dataclasses import replace

import numpy as np

from ferrule import ops
from ferrule.backends.cpu.kernels.attention import BlockedAttention
from ferrule.backends.cpu.kernels.decode_attention import MOST_QUERIES, DecodeAttention
from ferrule.backends.cpu.kernels.gemm.microkernel import choose_tile
from ferrule.backends.cpu.kernels.gemm.types import GemmTypes
from ferrule.backends.cpu.kernels.key_ranges import key_ranges
from ferrule.ir import Node, Size
from ferrule.ir.sizes import ceil_divide, hint, if_zero, product
from ferrule.ir.types import FLOAT32, INT64
from ferrule.lower.attention import attention_result, head_sizes
from ferrule.lower.formula import Formula
from ferrule.lower.lowering import Lowering, constant_view
from ferrule.lower.routines import emit_routine
from ferrule.lower.steps import Store
from ferrule.lower.views import View, dense_view, temporary
from ferrule.ops.layers import CappedAttention, MaskedAttention
from ferrule.ops.movement import with_size

# A mask is searched for hidden keys if so many heads share it.
LEAST_SHARING = 2


def _query_span(count: Size, lanes: int, registers: int) -> int:
    """How many queries go together. A wide tile is quicker, but its last one is filled up with work for nothing."""
    if not isinstance(count, int):
        return (4 if registers >= 32 and (lanes == 4 or hint(count) > 256) else 2) * lanes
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
        values = Formula.of(lowering.stored(values, values.order_ending_in(-1), slack=spare))
    views = [lowering.view(queries), lowering.view(keys, contiguous=-1), lowering.view(values, contiguous=-1)]
    query_view, key_view, value_view = (view.broadcast((*batch, *view.shape[-2:])) for view in views)
    result, mask_view = attention_result(FLOAT32, value.shape), None
    tile = choose_tile(target, GemmTypes.plain(FLOAT32), _query_span(count, lanes, target.registers))
    for mask in masks:
        mask = mask.broadcast((1,) * (rank - len(mask.shape)) + mask.shape).transposed(_swapped(rank, rank - 2))
        if all(load.strides[-1] == 0 for load in mask.loads):
            mask_view = lowering.view(mask.sliced(rank - 1, 0, 1))
        else:
            mask_view = _row_major(lowering, mask.broadcast((*mask.shape[:-1], count)), slack=tile.width)
        mask_view = mask_view.broadcast((*batch, key_view.shape[-2], count))
    operands = (
        Store.plain(result),
        query_view,
        key_view,
        value_view,
        mask_view,
        op.scale,
        isinstance(op, MaskedAttention),
    )
    cap = op.cap if isinstance(op, CappedAttention) else None
    # Where the keys are not the queries' own tokens, an open count of queries is often 1.
    is_single = if_zero(count - 1, 1, 0) if count == 1 or count != key_view.shape[-2] else 0
    if is_single != 1:
        ranges = None if mask_view is None else _key_ranges(lowering, mask_view, tile.width, 1 - is_single)
        lowering.emit(BlockedAttention(*operands, tile, 1 - is_single, cap, ranges))
    if is_single != 0:
        lowering.emit(_grouped(DecodeAttention(*operands, is_single, cap)))
    return Formula.of(result).cast(value.dtype)


def _row_major(lowering: Lowering, mask: Formula, slack: int) -> View:
    """A constant mask is rearranged now, and not on every run."""
    if (array := lowering.constant_array(mask)) is None or 0 in array.strides[-2:]:
        return lowering.stored(mask, range(len(mask.shape)), slack)
    if (key := (_row_major, mask, slack)) not in lowering.copies:
        flat = np.concatenate([array.ravel(), np.zeros(slack, array.dtype)], dtype=FLOAT32)
        lowering.copies[key] = dense_view(constant_view(flat).address.buffer, mask.shape)
    return lowering.copies[key]


def _key_ranges(lowering: Lowering, mask: View, span: int, is_active: Size) -> tuple[View, View] | None:
    """None if the mask is not worth a look: heads do not share it, or there are few keys."""
    *batch, keys, queries = mask.shape
    items = tuple(size if stride != 0 else 1 for size, stride in zip(batch, mask.strides, strict=False))
    is_same_for_all = mask.strides[-1] == 0
    is_shared = is_same_for_all or hint(product(batch)) >= LEAST_SHARING * hint(product(items))
    if not is_shared or (isinstance(keys, int) and keys <= 2 * span):
        return None
    columns, lanes = (1, 1) if is_same_for_all else (queries, lowering.device.target.lanes())
    flat = View(mask.address, (*items, keys, columns), mask.strides).reshaped((product(items), keys, columns))
    if flat is None:
        return None
    panels = is_active * (1 if is_same_for_all else ceil_divide(queries, span))
    places = [(key_ranges, flat, span, panels, part) for part in range(2)]  # Every layer has the same mask.
    if places[0] not in lowering.copies:
        results = [temporary(INT64, (flat.shape[0], panels, 2)), temporary(FLOAT32, (flat.shape[0], panels))]
        emit_routine(
            lowering, key_ranges, [Formula.of(flat)], results, span=1 if is_same_for_all else span, lanes=lanes
        )
        lowering.copies.update(zip(places, results, strict=True))
    ranges, gaps = (lowering.copies[place] for place in places)
    ranges, gaps = (dense_view(view.address.buffer, (*items, *view.shape[1:])) for view in (ranges, gaps))
    ranges, gaps = (replace(view, shape=(*batch, *view.shape[len(batch) :])) for view in (ranges, gaps))
    if is_same_for_all:
        ranges, gaps = (replace(x, strides=with_size(x.strides, len(batch), 0)) for x in (ranges, gaps))
    return ranges, gaps


def _swapped(rank: int, axis: int) -> tuple[int, ...]:
    """The order of axes in which `axis` and the next have changed places."""
    return *range(axis), axis + 1, axis, *range(axis + 2, rank)


def _grouped(kernel: DecodeAttention) -> DecodeAttention:
    """From the views of a `BlockedAttention` to those of its first query. Heads that share their keys go together."""
    rank, keys, values = len(kernel.queries.shape), kernel.keys, kernel.values
    masks = [] if kernel.mask is None else [kernel.mask.transposed(_swapped(rank, rank - 2))]
    views = [view.narrowed(rank - 2, 0, 1) for view in (kernel.store.view, kernel.queries, *masks)]
    if rank > 2 and isinstance(heads := keys.shape[-3], int) and keys.strides[-3] == values.strides[-3] == 0:
        together = max(count for count in range(1, MOST_QUERIES + 1) if heads % count == 0)
        views = [view.split(rank - 3, heads // together, together) for view in views]
        views = [View(x.address, x.shape[:-2] + x.shape[-1:], x.strides[:-2] + x.strides[-1:]) for x in views]
        keys, values = (view.narrowed(rank - 3, 0, heads // together) for view in (keys, values))
    result, queries, *masks = views
    mask = masks[0] if masks else None
    return replace(kernel, store=Store.plain(result), queries=queries, keys=keys, values=values, mask=mask)
