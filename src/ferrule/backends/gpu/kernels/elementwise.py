"""A formula stored into a view, or merged into it at computed places."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

from ferrule.backends.cpu import scalar
from ferrule.backends.cpu.emitter import Row, Writer
from ferrule.backends.cpu.kernels.elementwise import CHUNK, in_memory_order
from ferrule.backends.gpu.emitter import GpuEmitter
from ferrule.ir.sizes import ceil_divide, example, product
from ferrule.ir.types import SHORT_FLOATS
from ferrule.lower.formula import Formula
from ferrule.lower.steps import Map, Update


def emit_map(kernel: Map, k: GpuEmitter) -> None:
    """On a GPU, neighbouring work-items write neighbouring elements. On a processor, each writes a run of vectors."""
    f, store = k.f, in_memory_order(kernel.store)
    if (source := store.copied) is not None and source.dtype in SHORT_FLOATS:
        # Widening them would change the bits of a NaN.
        with k.each_unit(source.shape) as position:
            k.at(store.view, position).store(k.at(source, position).load())
        return
    *outer, width = store.view.shape
    if not k.target.is_processor:
        with k.each_unit(store.view.shape) as position:
            k.write(store, position)
        return
    span = min(width, CHUNK) if isinstance(width, int) else CHUNK
    rows, height = product(outer), max(CHUNK // min(span, max(example(width), 1)), 1)
    with (
        k.each_unit((ceil_divide(rows, height), ceil_divide(width, span))) as (block, piece),
        f.loop(block * height, f.least(block * height + height, k.size(rows))) as row,
    ):
        writer, first = Writer(k, store, k.unflatten(row, tuple(outer))), piece * span
        count = span if width % span == 0 else f.least(span, k.size(width) - first)
        k.each_vector(count, k.lanes_for(store.epilogue), lambda column, lanes: writer.write(first + column, lanes))


@dataclass(frozen=True)
class Merging(Update):
    """Merges each of `updates` into the store's buffer at the matching one of `offsets`.

    Updates that differ on one of the first `apart` axes never meet at one place. The others go in row-major order.
    """

    updates: Formula
    offsets: Formula
    combine: str
    apart: int
    # Whether offsets rise by one along the last of those axes, so that it can be done in vectors.
    contiguous: bool


def emit_merging(kernel: Merging, k: GpuEmitter) -> None:
    f, view, shape, apart = k.f, kernel.store.view, kernel.updates.shape, kernel.apart
    (*outer, width), ordered = shape[:apart], shape[apart:]
    order = (*range(apart - 1), *range(apart, len(shape)), apart - 1)
    lanes = k.lanes_for(kernel.updates) if kernel.contiguous else 1
    span = 1 if lanes == 1 else 16 * lanes
    with (
        k.each_unit((*outer, ceil_divide(width, span))) as (*position, piece),
        f.loop(0, k.size(product(ordered))) as number,
    ):
        position, first = [*position, *k.unflatten(number, ordered)], piece * span
        updates, offsets = (Row(k, formula.transposed(order), position) for formula in (kernel.updates, kernel.offsets))

        def merge(column: Any, count: int) -> None:
            place = k.pointer(view.address) + offsets.compute(first + column, 1)
            value = updates.compute(first + column, count)
            if kernel.combine != "replace":
                value = scalar.compute(kernel.combine, k.widened(place, view.dtype, count), value)
            place.store(scalar.to_memory(value, view.dtype))

        k.each_vector(1 if span == 1 else f.least(span, k.size(width) - first), lanes, merge)
