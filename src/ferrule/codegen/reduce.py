"""Vectorised reductions, softmax and norms, for CPUs. Each reads a formula and ends in an epilogue.

reduced axis innermost:  for each result (parallel): for vectors along that axis: accumulate; then across lanes
kept axis innermost:     for a few vectors of results (parallel): for each reduced position: accumulate
softmax and norms:       for each row (parallel): copy it to scratch, find its statistics, then scale and store
"""

from __future__ import annotations

from collections.abc import Callable
from contextlib import ExitStack
from typing import Any

from ferrule.codegen import scalar
from ferrule.codegen.emitter import Emitter
from ferrule.codegen.formulas import EpilogueWriter, RowEvaluator, formula_cost
from ferrule.codegen.loops import each_width, regroup
from ferrule.ir import DType
from ferrule.ir.sizes import ceil_divide, product
from ferrule.llvm import maths
from ferrule.llvm.builder import Value
from ferrule.lower.kernels import Reduction, RowNormalize
from ferrule.lower.reductions import PARALLEL_SUMS
from ferrule.lower.views import coalesced
from ferrule.ops.reduction import neutral

# Terms in a partial sum. Rounding error then grows with the number of blocks, not of elements.
BLOCK = 256


def across_lanes(combine: str, value: Value) -> Value:
    """A horizontal reduction: the lanes of one vector combined into a scalar."""
    while value.lanes > 1 and value.lanes % 2 == 0:
        half = value.lanes // 2
        value = scalar.compute(combine, value.pick(range(half)), value.pick(range(half, 2 * half)))
    total = value.lane(0)
    for lane in range(1, value.lanes):
        total = scalar.compute(combine, total, value.lane(lane))
    return total


def fold_row(emitter: Emitter, combine: str, dtype: DType, count: Any, term: Callable[[Any, int], Value]) -> Value:
    """Combine `term(start, width)` over a row."""
    builder, lanes = emitter.builder, emitter.target.lanes(dtype.itemsize)
    nothing, step = builder.constant(neutral(combine, dtype), dtype, lanes), lanes * PARALLEL_SUMS
    total = builder.variable(nothing)
    rest = builder.variable(builder.constant(neutral(combine, dtype), dtype))
    whole = count // step * step
    if not isinstance(whole, int) or whole:
        with builder.loop(0, whole, step * BLOCK) as block:
            parts = [builder.variable(nothing) for _ in range(PARALLEL_SUMS)]
            with builder.loop(block, builder.least(block + step * BLOCK, whole), step) as start:
                for index, part in enumerate(parts):
                    part.value = scalar.compute(combine, part.value, term(start + index * lanes, lanes))
            for part in parts:
                total.value = scalar.compute(combine, total.value, part.value)

    def leftover(start: Any, width: int) -> None:
        value, sum = term(whole + start, width), total if width == lanes else rest
        sum.value = scalar.compute(combine, sum.value, value if width == lanes else across_lanes(combine, value))

    emitter.each_vector(count - whole, lanes, leftover)
    return scalar.compute(combine, across_lanes(combine, total.value), rest.value)


def emit_reduction(kernel: Reduction, emitter: Emitter) -> None:
    builder, source, dtype = emitter.builder, kernel.source, kernel.source.dtype
    rank = len(kernel.store.view.shape)
    kept_part = source.with_strides(source.shape[:rank], (load.strides[:rank] for load in source.loads))
    (kept,), store, (kept_part,) = regroup([rank], kernel.store, kept_part)
    reduced, reduced_strides = coalesced(source.shape[rank:], [load.strides[rank:] for load in source.loads])
    strides = [load.strides + more for load, more in zip(kept_part.loads, reduced_strides, strict=True)]
    source = source.with_strides((*kept, *reduced), strides)
    combine, lanes = "add" if kernel.combine == "mean" else kernel.combine, emitter.target.lanes(dtype.itemsize)
    count = product(reduced)

    def finished(total: Value) -> Value:
        return total / builder.value(emitter.size(count)).to(dtype) if kernel.combine == "mean" else total

    if kernel.reduced_innermost:
        with emitter.each_unit(kept, formula_cost(source) * ceil_divide(count, lanes) + 10) as position:
            total = builder.variable(builder.constant(neutral(combine, dtype), dtype))
            with ExitStack() as loops:
                row = RowEvaluator(
                    emitter,
                    source,
                    [*position, *(loops.enter_context(builder.loop(0, emitter.size(n))) for n in reduced[:-1])],
                )
                total.value = scalar.compute(
                    combine, total.value, fold_row(emitter, combine, dtype, emitter.size(reduced[-1]), row.compute)
                )
            EpilogueWriter(emitter, store, position[:-1]).write(position[-1], 1, finished(total.value))
        return

    rank, span = len(kept), lanes * PARALLEL_SUMS
    source = source.transposed([*range(rank - 1), *range(rank, rank + len(reduced)), rank - 1])
    grid = (*kept[:-1], ceil_divide(kept[-1], span))
    with emitter.each_unit(grid, formula_cost(source) * count * PARALLEL_SUMS + 10) as (*position, chunk):

        def reduce_columns(pieces: list[tuple[Any, int]]) -> None:
            def empty() -> list[Any]:
                return [
                    builder.variable(builder.constant(neutral(combine, dtype), dtype, width)) for _, width in pieces
                ]

            totals = empty()
            with ExitStack() as loops:
                outer = [loops.enter_context(builder.loop(0, emitter.size(size))) for size in reduced[:-1]]
                block = loops.enter_context(builder.loop(0, emitter.size(reduced[-1]), BLOCK))
                parts = empty()
                with builder.loop(block, builder.least(block + BLOCK, emitter.size(reduced[-1]))) as index:
                    row = RowEvaluator(emitter, source, [*position, *outer, index])
                    for part, piece in zip(parts, pieces, strict=True):
                        part.value = scalar.compute(combine, part.value, row.compute(*piece))
                for total, part in zip(totals, parts, strict=True):
                    total.value = scalar.compute(combine, total.value, part.value)
            writer = EpilogueWriter(emitter, store, position)
            for total, piece in zip(totals, pieces, strict=True):
                writer.write(*piece, finished(total.value))

        def reduce_chunk(width: Any) -> None:
            if isinstance(width, int):
                reduce_columns([(chunk * span + i, min(lanes, width - i)) for i in range(0, width, lanes)])
            else:
                emitter.each_vector(width, lanes, lambda start, n: reduce_columns([(chunk * span + start, n)]))

        each_width(emitter, chunk, span, kept[-1], reduce_chunk)


def emit_row_normalize(kernel: RowNormalize, emitter: Emitter) -> None:
    builder, dtype = emitter.builder, kernel.source.dtype
    (rows, (width,)), store, (source,) = regroup([len(kernel.source.shape) - 1, 1], kernel.store, kernel.source)
    lanes, count = emitter.target.lanes(dtype.itemsize), emitter.size(width)
    kept = emitter.scratch(dtype, width)
    work = formula_cost(source) + formula_cost(store.epilogue) + (12 if "softmax" in kernel.kind else 3)
    with emitter.each_unit(rows, work * ceil_divide(width, lanes) + 40) as position:
        row = RowEvaluator(emitter, source, position)

        def keep(start: Any, value: Value) -> Value:
            kept[start] = value
            return value

        def mean(term: Callable[[Any, int], Value]) -> Value:
            return fold_row(emitter, "add", dtype, count, term) / builder.value(count).to(dtype)

        def squared(value: Value) -> Value:
            return value * value

        if kernel.kind == "log_softmax":  # As in the op's decomposition, the largest terms are counted apart.
            top = fold_row(emitter, "maximum", dtype, count, lambda i, n: keep(i, row.compute(i, n)))

            def smaller_term(start: Any, width: int) -> Value:
                shifted = keep(start, (kept + start).load(width) - top)
                return builder.select(shifted.equals(0), 0, maths.exp_of_negative(shifted))

            total = fold_row(emitter, "add", dtype, count, smaller_term)
            ties = fold_row(emitter, "add", dtype, count, lambda i, n: (kept + i).load(n).equals(0).to(dtype))
            shift, writer = maths.log1p(total + (ties - 1)), EpilogueWriter(emitter, store, position)
            return emitter.each_vector(count, lanes, lambda i, n: writer.write(i, n, (kept + i).load(n) - shift))
        if kernel.kind == "softmax":
            top = fold_row(emitter, "maximum", dtype, count, lambda i, n: keep(i, row.compute(i, n)))
            total = fold_row(
                emitter, "add", dtype, count, lambda i, n: keep(i, maths.exp_of_negative((kept + i).load(n) - top))
            )
            factor = 1 / total
        else:
            if kernel.kind == "center":  # Two passes: the difference of two large means would cancel to noise.
                center = mean(lambda i, n: keep(i, row.compute(i, n)))
                spread = mean(lambda i, n: squared(keep(i, (kept + i).load(n) - center)))
            else:
                spread = mean(lambda i, n: squared(keep(i, row.compute(i, n))))
            factor = 1 / builder.intrinsic("sqrt", spread + kernel.epsilon)
        writer = EpilogueWriter(emitter, store, position)
        emitter.each_vector(count, lanes, lambda i, n: writer.write(i, n, (kept + i).load(n) * factor))
