"""The lowering rule for scatter on the GPU."""

from __future__ import annotations

import numpy as np

from ferrule import ops
from ferrule.backends.gpu.kernels.scatter import ScatterKernel
from ferrule.ir import Node
from ferrule.lower.formula import Formula, Load
from ferrule.lower.lowering import Lowering
from ferrule.lower.scatter import ScatterOperands
from ferrule.lower.steps import Store


def _axis_told_apart(lowering: Lowering, index: Formula) -> int | None:
    """The one axis along which an index varies, if its values along that axis are known to be distinct."""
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
    """It uses no atomics, so that every run gives the same bits. Only updates that cannot collide run in parallel."""
    assert isinstance(node.op, ops.Scatter)
    scatter = ScatterOperands.of(lowering, node)
    result, shape, selected = scatter.copy_original(lowering), scatter.shape, len(scatter.selection)
    if 0 not in shape:
        told_apart = {_axis_told_apart(lowering, index) for index in scatter.indices}
        is_apart = [True, *(axis in told_apart or axis >= selected for axis in range(len(shape)))]
        order = sorted(range(len(is_apart)), key=lambda axis: not is_apart[axis])
        formulas = (scatter.updates.cast(result.dtype), scatter.offsets(result))
        updates, offsets = (formula.broadcast((1, *shape)).transposed(order) for formula in formulas)
        contiguous = bool(scatter.slices)
        lowering.emit(ScatterKernel(Store.plain(result), updates, offsets, node.op.combine, sum(is_apart), contiguous))
    return Formula.of(result).cast(scatter.original.dtype)
