"""Parallel scatter of whole rows, as a segment reduction. Each result has one writer, so no atomics are needed.

BuildSegments:  counting sort of the updates by target row, into CSR form (`bounds` and `members`)
SegmentReduce:  for each target row and few vectors of its columns (parallel):
                    for each update in its segment, in order: accumulate
"""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

from ferrule.backends.cpu.emitter import CpuEmitter
from ferrule.codegen import scalar
from ferrule.codegen.formulas import EpilogueWriter, RowEvaluator, formula_cost
from ferrule.codegen.loops import each_width
from ferrule.ir.sizes import ceil_divide, larger
from ferrule.ir.types import INT64
from ferrule.lower.formula import Formula
from ferrule.lower.steps import InPlaceKernel, Kernel
from ferrule.lower.views import View

# Vectors of a row that are collected together, which share the reading and checking of an index.
VECTORS = 4


@dataclass(frozen=True)
class BuildSegments(InPlaceKernel):
    """A counting sort. Entries `t` and `t + 1` of the store bound the part of `members` whose target is `t`.

    The store has two more entries than there are targets.
    """

    label = "BuildSegments"

    targets: Formula
    members: View


@dataclass(frozen=True)
class SegmentReduce(Kernel):
    """Each row of `first`, combined in order with the rows of `updates` that a `BuildSegments` lists for it."""

    label = "SegmentReduce"

    first: Formula
    updates: Formula
    bounds: View
    members: View
    combine: str


def emit_build_segments(kernel: BuildSegments, emitter: CpuEmitter) -> None:
    builder, bounds = emitter.builder, emitter.pointer(kernel.store.view.address)
    members = emitter.pointer(kernel.members.address)
    count, updates = emitter.size(kernel.store.view.shape[0]), emitter.size(kernel.members.shape[0])
    with emitter.each_unit((), 1):
        targets = RowEvaluator(emitter, kernel.targets, [])
        emitter.each_vector(
            count, emitter.target.lanes(8), lambda start, n: (bounds + start).store(builder.constant(0, INT64, n))
        )
        with builder.loop(0, updates) as number:
            tally = bounds + (targets.compute(number, 1) + 2)
            tally.store(tally.load() + 1)
        total = builder.variable(0)
        with builder.loop(0, count) as index:
            total.value += bounds[index]
            bounds[index] = total.value
        with builder.loop(0, updates) as number:
            cursor = bounds + (targets.compute(number, 1) + 1)
            members[place := cursor.load()] = number
            cursor.store(place + 1)


def emit_segment_reduce(kernel: SegmentReduce, emitter: CpuEmitter) -> None:
    builder, (rows, width), lanes = emitter.builder, kernel.first.shape, emitter.lanes_for(kernel.updates)
    bounds = emitter.pointer(kernel.bounds.address)
    members, span = emitter.pointer(kernel.members.address), VECTORS * lanes
    each = ceil_divide(kernel.updates.shape[0], larger(rows, 1))
    cost = VECTORS * (formula_cost(kernel.updates) * each + formula_cost(kernel.store.epilogue)) + 20
    with emitter.each_unit((rows, ceil_divide(width, span)), cost) as (row, chunk):
        writer = EpilogueWriter(emitter, kernel.store, [row])

        def collect(start: Any, count: int) -> None:
            # LLVM keeps a vector in registers only if its length is a power of two.
            sizes = [1 << bit for bit in reversed(range(count.bit_length())) if count >> bit & 1]
            pieces = [(chunk * span + start + sum(sizes[:index]), size) for index, size in enumerate(sizes)]
            totals = [builder.variable(RowEvaluator(emitter, kernel.first, [row]).compute(*piece)) for piece in pieces]
            with builder.loop(bounds[row], bounds[row + 1]) as place:
                update = RowEvaluator(emitter, kernel.updates, [members[place]])
                for total, piece in zip(totals, pieces, strict=True):
                    total.value = scalar.compute(kernel.combine, total.value, update.compute(*piece))
            for total, (column, size) in zip(totals, pieces, strict=True):
                for offset in range(0, size, lanes):
                    part = total.value if size <= lanes else total.value.pick(range(offset, offset + lanes))
                    writer.write(column + offset, part.lanes, part)

        each_width(
            emitter,
            chunk,
            span,
            width,
            lambda n: emitter.each_vector(n, span if isinstance(n, int) else lanes, collect),
        )
