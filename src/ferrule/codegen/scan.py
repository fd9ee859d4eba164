"""Prefix scan along the last axis. It goes element by element, so sums are rounded as in a plain loop.

for each row (parallel):
    for each element: total = combine(total, element); store total
"""

from __future__ import annotations

from ferrule.codegen import scalar
from ferrule.codegen.emitter import Emitter
from ferrule.codegen.formulas import EpilogueWriter, RowEvaluator
from ferrule.codegen.loops import regroup
from ferrule.lower.kernels import PrefixScan
from ferrule.ops.reduction import neutral


def emit_prefix_scan(kernel: PrefixScan, emitter: Emitter) -> None:
    builder, dtype = emitter.builder, kernel.source.dtype
    (rows, (width,)), store, (source,) = regroup([len(kernel.source.shape) - 1, 1], kernel.store, kernel.source)
    with emitter.each_unit(rows, 4 * width + 5) as position:
        row, writer = RowEvaluator(emitter, source, position), EpilogueWriter(emitter, store, position)
        total = builder.variable(builder.constant(neutral(kernel.combine, dtype), dtype))
        with builder.loop(0, emitter.size(width)) as index:
            total.value = scalar.compute(kernel.combine, total.value, row.compute(index, 1))
            writer.write(index, 1, total.value)
