"""Prefix scan along the last axis. It goes element by element, so sums are rounded as in a plain loop.

for each row (parallel):
    for each element: total = combine(total, element); store total
"""

from __future__ import annotations

from typing import Any

from ferrule.codegen import scalar
from ferrule.codegen.emitter import Emitter
from ferrule.codegen.formulas import EpilogueWriter, RowEvaluator
from ferrule.codegen.loops import regroup
from ferrule.ir.sizes import ceil_divide
from ferrule.lower.formula import Formula
from ferrule.lower.kernels import PrefixScan
from ferrule.lower.steps import Store
from ferrule.ops.reduction import neutral

# Rows in a unit of work, where they are scanned side by side.
SPAN = 1024


def emit_prefix_scan(kernel: PrefixScan, emitter: Emitter) -> None:
    builder, dtype = emitter.builder, kernel.source.dtype
    (rows, (width,)), store, (source,) = regroup([len(kernel.source.shape) - 1, 1], kernel.store, kernel.source)
    lanes = emitter.target.lanes(dtype.itemsize)
    if store.view.strides[-2] == 1 and lanes > 1:
        return _emit_across(kernel.combine, store, source, lanes, emitter)
    with emitter.each_unit(rows, 4 * width + 5) as position:
        row, writer = RowEvaluator(emitter, source, position), EpilogueWriter(emitter, store, position)
        total = builder.variable(builder.constant(neutral(kernel.combine, dtype), dtype))
        with builder.loop(0, emitter.size(width)) as index:
            total.value = scalar.compute(kernel.combine, total.value, row.compute(index, 1))
            writer.write(index, 1, total.value)


def _emit_across(combine: str, store: Store, source: Formula, lanes: int, emitter: Emitter) -> None:
    """Rows that are neighbours in memory are scanned side by side, with their totals in scratch memory."""
    builder, dtype, (*outer, rows, width) = emitter.builder, source.dtype, source.shape
    order = [*range(len(outer)), len(outer) + 1, len(outer)]
    store, source = Store(store.epilogue.transposed(order), store.view.transposed(order)), source.transposed(order)
    totals = emitter.scratch(dtype, SPAN)
    with emitter.each_unit((*outer, ceil_divide(rows, SPAN)), width * (3 * SPAN // lanes) + 5) as (*position, part):
        count = builder.least(SPAN, emitter.size(rows) - part * SPAN)
        with builder.loop(0, SPAN, lanes) as start:
            totals[start] = builder.constant(neutral(combine, dtype), dtype, lanes)
        with builder.loop(0, emitter.size(width)) as index:
            place = [*position, index]
            row, writer = RowEvaluator(emitter, source, place), EpilogueWriter(emitter, store, place)

            def add(start: Any, n: int) -> None:
                totals[start] = total = scalar.compute(
                    combine, (totals + start).load(n), row.compute(part * SPAN + start, n)
                )
                writer.write(part * SPAN + start, n, total)

            emitter.each_vector(count, lanes, add)
