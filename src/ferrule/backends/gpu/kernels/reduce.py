"""Reductions, softmax and norms. Processors use the vectorised kernels of `codegen.reduce`.

    for each result or row (one group):
        each work-item accumulates every n-th element, where n is the group's size
        a tree reduction in local memory joins their parts

Where rows are short, or results are many and lie side by side, one work-item takes a whole row.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

from ferrule.backends.gpu.emitter import GpuEmitter
from ferrule.codegen import reduce, scalar
from ferrule.codegen.formulas import EpilogueWriter, RowEvaluator
from ferrule.codegen.loops import regroup
from ferrule.ir import DType, Shape, Size
from ferrule.ir.sizes import hint, product
from ferrule.llvm import maths
from ferrule.llvm.builder import Index, Value
from ferrule.lower.formula import ErrorSite, Formula
from ferrule.lower.kernels import Reduction, RowNormalize
from ferrule.lower.steps import leaves
from ferrule.lower.views import coalesced
from ferrule.ops.reduction import neutral

# A shorter row is not worth a group's barriers.
LEAST_SHARED = 32
# This many results fill a device with one work-item each.
MANY_RESULTS = 8192


@dataclass(frozen=True)
class RowReducer:
    """The work-items that share `count` elements, and this one's number among them."""

    emitter: GpuEmitter
    size: int
    member: Index
    count: Any

    def fold(self, combine: str, dtype: DType, term: Callable[[Any], Value]) -> Value:
        """Every member gets the result."""
        builder = self.emitter.builder
        nothing, step = builder.constant(neutral(combine, dtype), dtype), self.size * reduce.BLOCK
        total = builder.variable(nothing)
        with builder.loop(0, self.count, step) as block:
            part = builder.variable(nothing)
            with builder.loop(block + self.member, builder.least(block + step, self.count), self.size) as index:
                part.value = scalar.compute(combine, part.value, term(index))
            total.value = scalar.compute(combine, total.value, part.value)
        if self.size == 1:
            return total.value
        parts, half = builder.local_array(dtype, self.size), self.size
        parts[self.member] = total.value
        builder.barrier()
        while half := half // 2:
            with builder.when(self.member < half):
                parts[self.member] = scalar.compute(combine, parts[self.member], parts[self.member + half])
            builder.barrier()
        return parts[0]

    def mean(self, dtype: DType, term: Callable[[Any], Value]) -> Value:
        return self.fold("add", dtype, term) / self.emitter.builder.value(self.count).to(dtype)


@contextmanager
def _row_reducers(
    emitter: GpuEmitter, rows: Shape, count: Size, source: Formula, share: bool
) -> Iterator[tuple[list[Any], RowReducer]]:
    # A work-item that meets a bad index stops, and the others would wait for it at a barrier.
    may_stop = any(isinstance(leaf, ErrorSite) for leaf in leaves(source))
    if share and not may_stop and hint(count) >= LEAST_SHARED:
        size = min(emitter.builder.group, 1 << (hint(count) // 2).bit_length())
        yield emitter.each_group(rows, size), RowReducer(emitter, size, emitter.builder.local_id(), emitter.size(count))
    else:
        with emitter.each_unit(rows) as position:
            yield position, RowReducer(emitter, 1, 0, emitter.size(count))


def emit_reduction(kernel: Reduction, emitter: GpuEmitter) -> None:
    if emitter.target.is_processor:
        reduce.emit_reduction(kernel, emitter)
        return
    source, kept = kernel.source, kernel.store.view.shape
    rank, loads = len(kept), source.loads
    reduced, merged = coalesced(source.shape[rank:], [load.strides[rank:] for load in loads])
    source = source.with_strides(
        (*kept, *reduced), (load.strides[:rank] + more for load, more in zip(loads, merged, strict=True))
    )
    share = kernel.reduced_innermost or hint(product(kept)) < MANY_RESULTS
    with _row_reducers(emitter, kept, product(reduced), source, share) as (position, reducer):

        def term(index: Any) -> Value:
            return emitter.element(source, [*position, *emitter.unflatten(index, reduced)])

        dtype = source.dtype
        total = reducer.mean(dtype, term) if kernel.combine == "mean" else reducer.fold(kernel.combine, dtype, term)
        with emitter.builder.when(emitter.builder.value(reducer.member).equals(0)):
            emitter.write(kernel.store, position, total)


def emit_row_normalize(kernel: RowNormalize, emitter: GpuEmitter) -> None:
    """Each pass computes the row anew: it comes from the cache, and a row of any length needs no memory."""
    if emitter.target.is_processor:
        reduce.emit_row_normalize(kernel, emitter)
        return
    builder, dtype = emitter.builder, kernel.source.dtype
    (rows, (width,)), store, (source,) = regroup([len(kernel.source.shape) - 1, 1], kernel.store, kernel.source)
    with _row_reducers(emitter, rows, width, source, share=True) as (position, reducer):
        row, is_softmax = RowEvaluator(emitter, source, position), kernel.kind == "softmax"
        origin = None
        if is_softmax:
            origin = reducer.fold("maximum", dtype, lambda index: row.compute(index, 1))
        elif kernel.kind == "center":
            origin = reducer.mean(dtype, lambda index: row.compute(index, 1))

        def unscaled(index: Any) -> Value:
            value = row.compute(index, 1) if origin is None else row.compute(index, 1) - origin
            return maths.exp_of_negative(value) if is_softmax else value

        if is_softmax:
            factor = 1 / reducer.fold("add", dtype, unscaled)
        else:
            spread = reducer.mean(dtype, lambda index: (value := unscaled(index)) * value)
            factor = 1 / builder.intrinsic("sqrt", spread + kernel.epsilon)
        writer = EpilogueWriter(emitter, store, position)
        with builder.loop(reducer.member, reducer.count, reducer.size) as index:
            writer.write(index, 1, unscaled(index) * factor)
