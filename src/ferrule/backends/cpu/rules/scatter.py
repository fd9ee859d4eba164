"""The lowering rule for scatter on the CPU."""

from __future__ import annotations

from ferrule import ops
from ferrule.backends.cpu.kernels.scatter import ScatterKernel
from ferrule.backends.cpu.kernels.segments import BuildSegments, SegmentReduce
from ferrule.ir import Node
from ferrule.ir.sizes import hint, product
from ferrule.ir.types import INT64, is_float, register_type
from ferrule.lower.formula import Formula, Load, counting
from ferrule.lower.lowering import Lowering
from ferrule.lower.scatter import ScatterOperands
from ferrule.lower.steps import Store
from ferrule.lower.views import dense_view, temporary

# Narrower rows are scattered in less time than it takes to group them.
LEAST_GROUPED_WIDTH = 16
ENOUGH_UNITS = 8


def lower_scatter(lowering: Lowering, node: Node) -> Formula:
    op = node.op
    assert isinstance(op, ops.Scatter)
    scatter = ScatterOperands.of(lowering, node)
    original, indices, shape = scatter.original, scatter.indices, scatter.shape
    merges_rows = len(indices) == 1 and op.combine != "replace" and is_float(original.dtype) and 0 not in shape
    if merges_rows and hint(product(scatter.slices)) >= LEAST_GROUPED_WIDTH:
        return _scatter_by_groups(lowering, node, op.combine, original, scatter.updates.broadcast(shape), indices[0])
    result = scatter.copy_original(lowering)
    if 0 not in shape:
        updates, offsets = scatter.updates.cast(result.dtype).broadcast(shape), scatter.offsets(result)
        if not shape:
            updates, offsets = updates.broadcast((1,)), offsets.broadcast((1,))
        lowering.emit(
            ScatterKernel(Store.plain(result), updates, offsets, op.combine, bool(scatter.slices), _apart(scatter))
        )
    return Formula.of(result).cast(original.dtype)


def _apart(scatter: ScatterOperands) -> tuple[int, ...]:
    """The axes of the updates along which some index only counts."""
    counts = [term for index in scatter.indices if isinstance(term := index.terms[-1], Load) and len(index.terms) == 1]
    counted = [x.strides for x in counts if x.source == 0 and sum(stride != 0 for stride in x.strides) == 1]
    axes = sorted({strides.index(1) for strides in counted if 1 in strides})
    # Cutting the rows costs more, so it is the last resort.
    others = [axis for axis in axes if axis < len(scatter.shape) - 1]
    return tuple(others if hint(product(scatter.shape[axis] for axis in others)) >= ENOUGH_UNITS else axes)


def _scatter_by_groups(
    lowering: Lowering, node: Node, combine: str, original: Formula, updates: Formula, index: Formula
) -> Formula:
    """As a segment reduction, which runs on all threads."""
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
