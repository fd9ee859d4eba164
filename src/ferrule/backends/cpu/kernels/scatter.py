"""Scatter on one thread, in place in a copy of the original tensor.

for each row of updates, in order:
    for each element, or each vector if the offsets are contiguous:
        result[offset] = combine(result[offset], update)
"""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

from ferrule.backends.cpu.emitter import CpuEmitter
from ferrule.codegen import scalar
from ferrule.codegen.formulas import RowEvaluator
from ferrule.ir.sizes import product
from ferrule.lower.formula import Formula
from ferrule.lower.steps import InPlaceKernel


@dataclass(frozen=True)
class ScatterKernel(InPlaceKernel):
    """Merges each of `updates` into the store's buffer at the matching one of `offsets`."""

    label = "ScatterKernel"

    updates: Formula
    offsets: Formula
    combine: str
    # Whether offsets rise by one along the last axis, so that it can be done in vectors.
    contiguous: bool


def emit_scatter(kernel: ScatterKernel, emitter: CpuEmitter) -> None:
    """It is a single unit of work, since two updates may go to the same place."""
    builder, view = emitter.builder, kernel.store.view
    *rows, width = kernel.updates.shape
    with emitter.each_unit((), 1), builder.loop(0, emitter.size(product(rows))) as flat:
        position = emitter.unflatten(flat, tuple(rows))
        updates = RowEvaluator(emitter, kernel.updates, position)
        offsets = RowEvaluator(emitter, kernel.offsets, position)

        def merge(column: Any, lanes: int) -> None:
            place, value = emitter.pointer(view.address) + offsets.compute(column, 1), updates.compute(column, lanes)
            if kernel.combine != "replace":
                value = scalar.compute(kernel.combine, scalar.from_memory(place.load(lanes), view.dtype), value)
            place.store(scalar.to_memory(value, view.dtype))

        emitter.each_vector(emitter.size(width), emitter.lanes_for(kernel.updates) if kernel.contiguous else 1, merge)
