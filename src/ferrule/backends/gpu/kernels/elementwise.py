"""A formula stored into a view, or merged into it at computed places."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

from ferrule.backends.gpu.emitter import GpuEmitter
from ferrule.codegen import scalar
from ferrule.codegen.formulas import EpilogueWriter, RowEvaluator
from ferrule.codegen.loops import CHUNK, in_memory_order
from ferrule.ir.sizes import ceil_divide, example, product
from ferrule.ir.types import SHORT_FLOATS
from ferrule.lower.formula import Formula
from ferrule.lower.steps import InPlaceKernel, Pointwise


def emit_pointwise(kernel: Pointwise, emitter: GpuEmitter) -> None:
    """On a GPU, neighbouring work-items write neighbouring elements. On a processor, each writes a run of vectors."""
    builder, store = emitter.builder, in_memory_order(kernel.store)
    if (source := store.copied) is not None and source.dtype in SHORT_FLOATS:
        # Widening them would change the bits of a NaN.
        with emitter.each_unit(source.shape) as position:
            emitter.at(store.view, position).store(emitter.at(source, position).load())
        return
    *outer, width = store.view.shape
    if not emitter.target.is_processor:
        with emitter.each_unit(store.view.shape) as position:
            emitter.write(store, position)
        return
    span = min(width, CHUNK) if isinstance(width, int) else CHUNK
    rows, height = product(outer), max(CHUNK // min(span, max(example(width), 1)), 1)
    with (
        emitter.each_unit((ceil_divide(rows, height), ceil_divide(width, span))) as (block, piece),
        builder.loop(block * height, builder.least(block * height + height, emitter.size(rows))) as row,
    ):
        writer, first = EpilogueWriter(emitter, store, emitter.unflatten(row, tuple(outer))), piece * span
        count = span if width % span == 0 else builder.least(span, emitter.size(width) - first)
        emitter.each_vector(
            count, emitter.lanes_for(store.epilogue), lambda column, lanes: writer.write(first + column, lanes)
        )


@dataclass(frozen=True)
class ScatterKernel(InPlaceKernel):
    """Merges each of `updates` into the store's buffer at the matching one of `offsets`.

    Updates that differ on one of the first `apart` axes never meet at one place. The others go in row-major order.
    """

    label = "ScatterKernel"

    updates: Formula
    offsets: Formula
    combine: str
    apart: int
    # Whether offsets rise by one along the last of those axes, so that it can be done in vectors.
    contiguous: bool


def emit_scatter(kernel: ScatterKernel, emitter: GpuEmitter) -> None:
    builder, view, shape, apart = emitter.builder, kernel.store.view, kernel.updates.shape, kernel.apart
    (*outer, width), ordered = shape[:apart], shape[apart:]
    order = (*range(apart - 1), *range(apart, len(shape)), apart - 1)
    lanes = emitter.lanes_for(kernel.updates) if kernel.contiguous else 1
    span = 1 if lanes == 1 else 16 * lanes
    with (
        emitter.each_unit((*outer, ceil_divide(width, span))) as (*position, piece),
        builder.loop(0, emitter.size(product(ordered))) as number,
    ):
        position, first = [*position, *emitter.unflatten(number, ordered)], piece * span
        updates, offsets = (
            RowEvaluator(emitter, formula.transposed(order), position) for formula in (kernel.updates, kernel.offsets)
        )

        def merge(column: Any, count: int) -> None:
            place = emitter.pointer(view.address) + offsets.compute(first + column, 1)
            value = updates.compute(first + column, count)
            if kernel.combine != "replace":
                value = scalar.compute(kernel.combine, emitter.widened(place, view.dtype, count), value)
            place.store(scalar.to_memory(value, view.dtype))

        emitter.each_vector(1 if span == 1 else builder.least(span, emitter.size(width) - first), lanes, merge)
