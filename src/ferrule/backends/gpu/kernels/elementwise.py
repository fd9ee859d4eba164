"""The elementwise kernel: a formula stored into a view. Axes are merged and ordered as the destination lies.

GPU:        one work-item for each element, so that neighbours' writes coalesce
processor:  one work-item for about `CHUNK` elements: for each row, and each vector along it
"""

from __future__ import annotations

from ferrule.backends.gpu.emitter import GpuEmitter
from ferrule.codegen.formulas import EpilogueWriter
from ferrule.codegen.loops import CHUNK, in_memory_order
from ferrule.ir.sizes import ceil_divide, hint, product
from ferrule.ir.types import SHORT_FLOATS
from ferrule.lower.steps import Pointwise


def emit_pointwise(kernel: Pointwise, emitter: GpuEmitter) -> None:
    """A plain copy of 16-bit floats moves their bits, and anything else is evaluated."""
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
    rows, height = product(outer), max(CHUNK // min(span, max(hint(width), 1)), 1)
    with (
        emitter.each_unit((ceil_divide(rows, height), ceil_divide(width, span))) as (block, piece),
        builder.loop(block * height, builder.least(block * height + height, emitter.size(rows))) as row,
    ):
        writer, first = EpilogueWriter(emitter, store, emitter.unflatten(row, tuple(outer))), piece * span
        count = span if width % span == 0 else builder.least(span, emitter.size(width) - first)
        emitter.each_vector(
            count, emitter.lanes_for(store.epilogue), lambda column, lanes: writer.write(first + column, lanes)
        )
