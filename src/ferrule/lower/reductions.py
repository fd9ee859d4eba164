"""Lowering a reduction: which axes are vectorised, and whether it is split into partial reductions for threads."""

from __future__ import annotations

from ferrule.ir.sizes import hint, product
from ferrule.lower.formula import Formula
from ferrule.lower.kernels import Reduction
from ferrule.lower.lowering import Lowering
from ferrule.lower.steps import Store
from ferrule.lower.views import View, temporary

# Vectors summed side by side, to hide the latency of an addition.
PARALLEL_SUMS = 4
# A reduction of this many elements that has fewer units of work than `FEW_UNITS` goes in two stages.
LARGE = 1 << 15
FEW_UNITS = 4
MAX_PARTS = 32
LEAST_IN_A_PART = 16


def axes_last(formula: Formula, axes: tuple[int, ...]) -> tuple[list[int], bool]:
    """The formula's memory order with `axes` moved to the end, and whether one of them was the fastest already."""
    natural = formula.natural_order()
    moving = [axis for axis in natural if formula.shape[axis] != 1]
    return sorted(natural, key=lambda axis: axis in axes), not moving or moving[-1] in axes


def reduced(lowering: Lowering, source: Formula, axes: tuple[int, ...], combine: str) -> Formula:
    """`source` combined along `axes`, which stay with size 1."""
    order, innermost = axes_last(source, axes)
    shape = tuple(1 if axis in axes else size for axis, size in enumerate(source.shape))
    in_a_unit = 1 if innermost else lowering.device.target.lanes(source.dtype.itemsize) * PARALLEL_SUMS
    results, elements = hint(product(shape)), hint(product(source.shape))
    if elements >= LARGE and results < FEW_UNITS * in_a_unit:
        axis = next(axis for axis in order if axis in axes and source.shape[axis] != 1)
        size, most = source.shape[axis], elements // (results * LEAST_IN_A_PART)
        parts = max(n for n in range(1, MAX_PARTS + 1) if size % n == 0) if isinstance(size, int) else size
        if parts != 1 and hint(parts) <= most:
            moved = tuple(other + (other >= axis) for other in axes)
            first = _in_one_stage(
                lowering, source.split(axis, parts, size // parts if isinstance(size, int) else 1), moved, combine
            )
            return lowering.reshaped(_in_one_stage(lowering, first, (axis,), combine), shape)
    return _in_one_stage(lowering, source, axes, combine)


def _in_one_stage(lowering: Lowering, source: Formula, axes: tuple[int, ...], combine: str) -> Formula:
    order, innermost = axes_last(source, axes)
    shape = tuple(1 if axis in axes else size for axis, size in enumerate(source.shape))
    result = temporary(source.dtype, shape, source.natural_order())
    kept, rank = result.transposed(order), len(order) - len(axes)
    store = Store.plain(View(kept.address, kept.shape[:rank], kept.strides[:rank]))
    lowering.emit(Reduction(store, source.transposed(order), combine, innermost))
    return Formula.of(result)
