"""The rule for each op that is not a formula. Where only the template differs from the CPU's, its rule serves."""

from __future__ import annotations

import numpy as np

from ferrule import ops
from ferrule.backends.cpu.rules import table as rules
from ferrule.backends.gpu.kernels import attention
from ferrule.backends.gpu.kernels.elementwise import ScatterKernel
from ferrule.backends.gpu.rules import matmul as products
from ferrule.codegen.scalar import register_type
from ferrule.ir import Node
from ferrule.ir.types import FLOAT32
from ferrule.lower.formula import Formula, Load, counting
from ferrule.lower.lowering import Lowering, LoweringRule, lower_append
from ferrule.lower.steps import Store
from ferrule.lower.views import temporary
from ferrule.ops.checks import broadcast_shapes
from ferrule.ops.layers import MaskedAttention
from ferrule.ops.state import Append
from ferrule.passes import requantize
from ferrule.passes.integer_gemm import IntegerGemm

# Work is shared out by queries, so fewer are better served by the products and the softmax that define attention.
LEAST_QUERIES = 4


def lower_attention(lowering: Lowering, node: Node) -> Formula | None:
    op, value = node.op, node.output()
    assert isinstance(op, ops.Attention)
    *batch, count, width = value.shape
    (length, depth), rank = node.sources[1].shape[-2:], value.rank
    if register_type(value.dtype) != FLOAT32 or not isinstance(width, int) or not isinstance(depth, int):
        return None
    if 0 in (length, depth) or (isinstance(count, int) and count < LEAST_QUERIES):
        return None
    if (
        max(width, depth) > attention.MAX_WIDTH
        or attention.local_bytes(depth, width) > lowering.device.target.local_bytes
    ):
        return None
    queries, keys, values, *masks = (lowering.view(lowering.formulas[source]) for source in node.sources)
    queries, keys, values = (view.broadcast((*batch, *view.shape[-2:])) for view in (queries, keys, values))
    mask = masks[0].broadcast((*batch, count, length)) if masks else None
    # Heads usually move inside positions next, which costs nothing if the result is laid out so.
    result = temporary(FLOAT32, value.shape, [0, rank - 2, *range(1, rank - 2), rank - 1] if rank > 3 else None)
    lowering.emit(
        attention.BlockedAttention(
            Store.plain(result), queries, keys, values, mask, op.scale, isinstance(op, MaskedAttention)
        )
    )
    return Formula.of(result).cast(value.dtype)


def _axis_told_apart(lowering: Lowering, index: Formula) -> int | None:
    """The one axis along which an index varies, if it is sure to name another entry at each position."""
    load = index.terms[-1]
    if len(index.terms) > 1 or not isinstance(load, Load):
        return None
    moving = [axis for axis, stride in enumerate(load.strides) if stride != 0]
    if len(moving) != 1:
        return None
    if (array := lowering.constant_array(index)) is None:
        return moving[0] if load.source == 0 and load.strides[moving[0]] == 1 else None
    line = array[tuple(slice(None) if axis in moving else 0 for axis in range(array.ndim))]
    return moving[0] if line.min() >= 0 and len(np.unique(line)) == len(line) else None


def lower_scatter(lowering: Lowering, node: Node) -> Formula:
    """Without atomics, so that every run gives the same bits: only updates that cannot meet go side by side."""
    assert isinstance(node.op, ops.Scatter)
    original, updates, *indices = (lowering.formulas[source] for source in node.sources)
    result = temporary(register_type(original.dtype), original.shape)
    lowering.write(original.cast(result.dtype), result)
    selection = broadcast_shapes(*(index.shape for index in indices))
    shape = (*selection, *original.shape[len(indices) :])
    if 0 not in shape:
        indices = [index.broadcast(selection) for index in indices]
        told_apart = {_axis_told_apart(lowering, index) for index in indices}
        is_apart = [True, *(axis in told_apart or axis >= len(selection) for axis in range(len(shape)))]
        order = sorted(range(len(is_apart)), key=lambda axis: not is_apart[axis])
        offsets = counting(result).gathered(0, indices, shape, str(node))
        updates, offsets = (f.broadcast((1, *shape)).transposed(order) for f in (updates.cast(result.dtype), offsets))
        contiguous = len(shape) > len(selection)
        lowering.emit(ScatterKernel(Store.plain(result), updates, offsets, node.op.combine, sum(is_apart), contiguous))
    return Formula.of(result).cast(original.dtype)


def lower_integer_gemm(lowering: Lowering, node: Node) -> Formula | None:
    assert isinstance(node.op, IntegerGemm)
    return lowering.rules[type(node.op.product)](lowering, node)


RULES: dict[type, LoweringRule] = {
    Append: lower_append,
    IntegerGemm: lower_integer_gemm,
    ops.Quantize: requantize.lower_quantize,
    requantize.ScaleAndShift: requantize.lower_scale_and_shift,
    ops.MatMul: products.lower_matmul,
    ops.Conv: products.lower_conv,
    ops.Pool: products.lower_pool,
    ops.Attention: lower_attention,
    MaskedAttention: lower_attention,
    ops.Reduce: rules.lower_reduce,
    ops.Softmax: rules.lower_row_normalize,
    ops.Normalize: rules.lower_row_normalize,
    ops.Cumulative: rules.lower_along_axis,
    ops.ArgSort: rules.lower_along_axis,
    ops.Scatter: lower_scatter,
}
