"""The CPU's rule for each op that is not a formula."""

from __future__ import annotations

from ferrule import ops
from ferrule.backends.cpu.kernels.attention import BlockedAttention
from ferrule.backends.cpu.kernels.gemm.microkernel import choose_tile
from ferrule.backends.cpu.kernels.gemm.types import GemmTypes
from ferrule.backends.cpu.kernels.ordered import PrefixScan, ScatterKernel, TopK
from ferrule.backends.cpu.kernels.reduce import RowNormalize
from ferrule.backends.cpu.kernels.segments import BuildSegments, SegmentReduce
from ferrule.backends.cpu.rules import conv as convolution
from ferrule.backends.cpu.rules import conv_backward as derivatives
from ferrule.backends.cpu.rules import matmul as products
from ferrule.codegen.scalar import register_type
from ferrule.ir import Node, Size
from ferrule.ir.sizes import ceil_divide, example, product
from ferrule.ir.types import BOOL, FLOAT32, INT64, is_float
from ferrule.llvm.builder import UINT8
from ferrule.lower.formula import Formula, counting
from ferrule.lower.lowering import Lowering, LoweringRule, lower_append
from ferrule.lower.reductions import axes_last, reduced
from ferrule.lower.steps import Store
from ferrule.lower.views import dense_view, inverse, permuted, temporary
from ferrule.ops.checks import broadcast_shapes
from ferrule.ops.derivatives import ConvWeightGradient, PoolWinners, Unpool
from ferrule.ops.layers import MaskedAttention
from ferrule.ops.quantization import BlockProduct
from ferrule.ops.state import Append
from ferrule.passes import requantize
from ferrule.passes.integer_gemm import IntegerGemm

# Narrower rows are scattered in less time than it takes to group them.
LEAST_GROUPED_WIDTH = 16


def _widened(lowering: Lowering, node: Node) -> Formula:
    formula = lowering.formulas[node.sources[0]]
    return formula.cast(UINT8 if formula.dtype == BOOL else register_type(formula.dtype))


def lower_reduce(lowering: Lowering, node: Node) -> Formula:
    assert isinstance(node.op, ops.Reduce)
    return reduced(lowering, _widened(lowering, node), node.op.axes, node.op.combine).cast(node.output().dtype)


def lower_row_normalize(lowering: Lowering, node: Node) -> Formula | None:
    op, source, value = node.op, _widened(lowering, node), node.output()
    assert isinstance(op, ops.Softmax | ops.Normalize)
    axes = (op.axis,) if isinstance(op, ops.Softmax) else op.axes
    order, innermost = axes_last(source, axes)
    shape, rank = permuted(value.shape, order), len(order) - len(axes)
    if not innermost:
        return None  # The decomposition's reductions put the other axes in the lanes.
    rows = lowering.reshaped(source.transposed(order), (*shape[:rank], product(shape[rank:])))
    result = temporary(source.dtype, rows.shape)
    if isinstance(op, ops.Softmax):
        lowering.emit(RowNormalize(Store.plain(result), rows, "softmax"))
    else:
        lowering.emit(RowNormalize(Store.plain(result), rows, "center" if op.centered else "scale", op.epsilon))
    return Formula.of(dense_view(result.address.buffer, shape).transposed(inverse(order))).cast(value.dtype)


def lower_along_axis(lowering: Lowering, node: Node) -> Formula:
    op, source, value = node.op, _widened(lowering, node), node.output()
    assert isinstance(op, ops.Cumulative | ops.ArgSort)
    order, _ = axes_last(source, (op.axis,))
    result = temporary(INT64 if isinstance(op, ops.ArgSort) else source.dtype, value.shape, source.natural_order())
    store, source = Store.plain(result.transposed(order)), source.transposed(order)
    lowering.emit(
        TopK(store, source, op.descending) if isinstance(op, ops.ArgSort) else PrefixScan(store, source, op.combine)
    )
    return Formula.of(result).cast(value.dtype)


def lower_scatter(lowering: Lowering, node: Node) -> Formula:
    op = node.op
    assert isinstance(op, ops.Scatter)
    original, updates, *indices = (lowering.formulas[source] for source in node.sources)
    selection, slices = broadcast_shapes(*(index.shape for index in indices)), original.shape[len(indices) :]
    shape = (*selection, *slices)
    merges_rows = len(indices) == 1 and op.combine != "replace" and is_float(original.dtype) and 0 not in shape
    if merges_rows and example(product(slices)) >= LEAST_GROUPED_WIDTH:
        return _scatter_by_groups(lowering, node, op.combine, original, updates.broadcast(shape), indices[0])
    result = temporary(register_type(original.dtype), original.shape)
    lowering.write(original.cast(result.dtype), result)
    if 0 not in shape:
        offsets = counting(result).gathered(0, [index.broadcast(selection) for index in indices], shape, str(node))
        updates = updates.cast(result.dtype).broadcast(shape)
        if not shape:
            updates, offsets = updates.broadcast((1,)), offsets.broadcast((1,))
        lowering.emit(ScatterKernel(Store.plain(result), updates, offsets, op.combine, bool(slices)))
    return Formula.of(result).cast(original.dtype)


def _scatter_by_groups(
    lowering: Lowering, node: Node, combine: str, original: Formula, updates: Formula, index: Formula
) -> Formula:
    rows, width, count = original.shape[0], product(original.shape[1:]), product(index.shape)
    key = (BuildSegments, index, rows)  # Every layer of a graph network has the same edges.
    if is_new := key not in lowering.copies:
        lowering.copies[key] = temporary(INT64, (rows + 2 + count,))
    bounds, members = lowering.copies[key].narrowed(0, 0, rows + 2), lowering.copies[key].narrowed(0, rows + 2, count)
    if is_new:
        numbers = counting(temporary(INT64, (rows,)))
        targets = numbers.gathered(0, [lowering.reshaped(index, (count,))], (count,), str(node))
        lowering.emit(BuildSegments(Store.plain(bounds), targets, members))
    result = temporary(register_type(original.dtype), (rows, width))
    first = lowering.reshaped(original, result.shape).cast(result.dtype)
    updates = lowering.reshaped(updates, (count, width)).cast(result.dtype)
    lowering.emit(SegmentReduce(Store.plain(result), first, updates, bounds, members, combine))
    return Formula.of(dense_view(result.address.buffer, original.shape)).cast(original.dtype)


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
    *batch, count, width = value.shape
    rank, lanes, depth = len(value.shape), target.lanes(), keys.shape[-1]
    if register_type(value.dtype) != FLOAT32 or not isinstance(width, int) or not isinstance(depth, int):
        return None
    if 0 in keys.shape or 0 in values.shape:
        return None
    if width % lanes:
        none = (0,) * len(values.shape)
        values = Formula.of(lowering.padded(values, none, (*none[1:], -width % lanes)))
    views = [lowering.view(queries), lowering.view(keys, contiguous=-1), lowering.view(values, contiguous=-1)]
    query_view, key_view, value_view = (view.broadcast((*batch, *view.shape[-2:])) for view in views)
    masks = [mask.broadcast((1,) * (rank - len(mask.shape)) + mask.shape) for mask in masks]
    # Heads usually move inside positions next, which costs nothing if the result is laid out so.
    result = temporary(FLOAT32, value.shape, [0, rank - 2, *range(1, rank - 2), rank - 1] if rank > 3 else None)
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


def lower_integer_gemm(lowering: Lowering, node: Node) -> Formula:
    assert isinstance(node.op, IntegerGemm)
    return (convolution.lower_conv if isinstance(node.op.product, ops.Conv) else products.lower_matmul)(lowering, node)


def has_rule(node: Node) -> bool:
    return products.has_block_kernel(node) if isinstance(node.op, BlockProduct) else type(node.op) in RULES


RULES: dict[type, LoweringRule] = {
    Append: lower_append,
    IntegerGemm: lower_integer_gemm,
    ops.Quantize: requantize.lower_quantize,
    requantize.ScaleAndShift: requantize.lower_scale_and_shift,
    BlockProduct: products.lower_block_product,
    ops.MatMul: products.lower_matmul,
    ops.Conv: convolution.lower_conv,
    ops.Pool: convolution.lower_pool,
    ConvWeightGradient: derivatives.lower_weight_gradient,
    PoolWinners: derivatives.lower_winners,
    Unpool: derivatives.lower_unpool,
    ops.Reduce: lower_reduce,
    ops.Softmax: lower_row_normalize,
    ops.Normalize: lower_row_normalize,
    ops.Cumulative: lower_along_axis,
    ops.ArgSort: lower_along_axis,
    ops.Scatter: lower_scatter,
    ops.Attention: lower_attention,
    MaskedAttention: lower_attention,
}
