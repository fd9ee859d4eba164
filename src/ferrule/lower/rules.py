"""The lowering rules that are the same on every device."""

from __future__ import annotations

from ferrule import ops
from ferrule.ir import Node
from ferrule.ir.sizes import product
from ferrule.ir.types import BOOL, INT64, UINT8, register_type
from ferrule.lower.formula import Formula
from ferrule.lower.kernels import PrefixScan, RowNormalize, TopK
from ferrule.lower.lowering import Lowering, LoweringRule, lower_append
from ferrule.lower.quantize import lower_quantize, lower_scale_and_shift
from ferrule.lower.reductions import axes_last, reduced
from ferrule.lower.steps import Store
from ferrule.lower.views import dense_view, inverse, permuted, temporary
from ferrule.ops.integer import ScaleAndShift
from ferrule.ops.layers import LogSoftmax
from ferrule.ops.state import Append


def _widened(lowering: Lowering, node: Node) -> Formula:
    """The node's input in a type that reductions compute in: booleans as bytes, and 16-bit floats as float32."""
    formula = lowering.formulas[node.sources[0]]
    return formula.cast(UINT8 if formula.dtype == BOOL else register_type(formula.dtype))


def lower_reduce(lowering: Lowering, node: Node) -> Formula:
    assert isinstance(node.op, ops.Reduce)
    return reduced(lowering, _widened(lowering, node), node.op.axes, node.op.combine).cast(node.output().dtype)


def lower_row_normalize(lowering: Lowering, node: Node) -> Formula | None:
    op, source, value = node.op, _widened(lowering, node), node.output()
    assert isinstance(op, ops.Softmax | LogSoftmax | ops.Normalize)
    axes = op.axes if isinstance(op, ops.Normalize) else (op.axis,)
    order, innermost = axes_last(source, axes)
    shape, rank = permuted(value.shape, order), len(order) - len(axes)
    if not innermost:
        return None  # The decomposition's reductions put the other axes in the lanes.
    rows = lowering.reshaped(source.transposed(order), (*shape[:rank], product(shape[rank:])))
    result = temporary(source.dtype, rows.shape)
    if not isinstance(op, ops.Normalize):
        lowering.emit(
            RowNormalize(Store.plain(result), rows, "softmax" if isinstance(op, ops.Softmax) else "log_softmax")
        )
    else:
        lowering.emit(RowNormalize(Store.plain(result), rows, "center" if op.centered else "scale", op.epsilon))
    return Formula.of(dense_view(result.address.buffer, shape).transposed(inverse(order))).cast(value.dtype)


def lower_along_axis(lowering: Lowering, node: Node) -> Formula:
    """A scan or a sort, with its axis moved last."""
    op, source, value = node.op, _widened(lowering, node), node.output()
    assert isinstance(op, ops.Cumulative | ops.ArgSort)
    order, _ = axes_last(source, (op.axis,))
    result = temporary(INT64 if isinstance(op, ops.ArgSort) else source.dtype, value.shape, source.natural_order())
    store, source = Store.plain(result.transposed(order)), source.transposed(order)
    lowering.emit(
        TopK(store, source, op.descending) if isinstance(op, ops.ArgSort) else PrefixScan(store, source, op.combine)
    )
    return Formula.of(result).cast(value.dtype)


COMMON_RULES: dict[type, LoweringRule] = {
    Append: lower_append,
    ops.Quantize: lower_quantize,
    ScaleAndShift: lower_scale_and_shift,
    ops.Reduce: lower_reduce,
    ops.Softmax: lower_row_normalize,
    ops.Normalize: lower_row_normalize,
    ops.Cumulative: lower_along_axis,
    ops.ArgSort: lower_along_axis,
}
