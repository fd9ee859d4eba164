"""The gradient of a layer norm or an RMS norm, in one pass over memory.

for each row (parallel): copy it and its gradient to scratch, find their means, then combine them and store
"""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from ferrule.backends.cpu.emitter import CpuEmitter
from ferrule.codegen.formulas import EpilogueWriter, RowEvaluator, formula_cost
from ferrule.codegen.loops import regroup
from ferrule.codegen.reduce import fold_row
from ferrule.ir.sizes import ceil_divide
from ferrule.llvm.builder import Pointer, Value
from ferrule.lower.formula import Formula
from ferrule.lower.steps import Kernel


@dataclass(frozen=True)
class NormBackward(Kernel):
    """From the gradient of a norm along the last axis of `source`, the gradient of `source`."""

    label = "NormBackward"

    gradient: Formula
    source: Formula
    centered: bool
    epsilon: float


def emit_norm_backward(kernel: NormBackward, emitter: CpuEmitter) -> None:
    builder, dtype = emitter.builder, kernel.source.dtype
    ranks = [len(kernel.source.shape) - 1, 1]
    (rows, (width,)), store, formulas = regroup(ranks, kernel.store, kernel.gradient, kernel.source)
    lanes, count = emitter.target.lanes(dtype.itemsize), emitter.size(width)
    gs, xs = emitter.scratch(dtype, width), emitter.scratch(dtype, width)
    work = sum(map(formula_cost, (*formulas, store.epilogue))) + 8
    with emitter.each_unit(rows, work * ceil_divide(width, lanes) + 80) as position:
        gradient, source = (RowEvaluator(emitter, formula, position) for formula in formulas)

        def keep(row: Pointer, start: Any, value: Value) -> Value:
            row[start] = value
            return value

        def mean(term: Callable[[Any, int], Value]) -> Value:
            return fold_row(emitter, "add", dtype, count, term) / builder.value(count).to(dtype)

        if kernel.centered:
            center = mean(lambda i, n: keep(xs, i, source.compute(i, n)))
            drift = mean(lambda i, n: keep(gs, i, gradient.compute(i, n)))

        def x_at(i: Any, n: int) -> Value:
            return keep(xs, i, (xs + i).load(n) - center if kernel.centered else source.compute(i, n))

        def g_at(i: Any, n: int) -> Value:
            return keep(gs, i, (gs + i).load(n) - drift if kernel.centered else gradient.compute(i, n))

        spread = mean(lambda i, n: (x := x_at(i, n)) * x) + kernel.epsilon
        along = mean(lambda i, n: g_at(i, n) * (xs + i).load(n)) / spread
        factor, writer = 1 / builder.intrinsic("sqrt", spread), EpilogueWriter(emitter, store, position)
        emitter.each_vector(
            count, lanes, lambda i, n: writer.write(i, n, ((gs + i).load(n) - (xs + i).load(n) * along) * factor)
        )
