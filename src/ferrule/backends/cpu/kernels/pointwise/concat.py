"""Concatenation along an inner axis in one pass. The result and its parts are matrices with contiguous rows.

    for each block of rows (parallel):
        for each row: copy that row of every part, or shuffle several short rows together

With one copy for each part, a large result would go through memory once for each.
"""

from __future__ import annotations

import itertools
from dataclasses import dataclass, replace
from functools import cache
from typing import Any

from ferrule.backends.cpu.emitter import CpuEmitter
from ferrule.backends.cpu.kernels.pointwise.layout_copy import MAX_SHUFFLES, MAX_VECTORS, Place, ShuffleNetwork
from ferrule.codegen.loops import in_memory_order
from ferrule.ir.sizes import ceil_divide, fixed
from ferrule.lower.steps import Kernel, Plan, Pointwise, Step, Store
from ferrule.lower.views import View

# A smaller result stays in the cache between its parts.
LARGE_BYTES = 256 << 10
# Longer rows are streams of their own. This is also the size of a unit of work.
ROW_BYTES = 8 << 10
MAX_PARTS = 16


@dataclass(frozen=True)
class ConcatKernel(Kernel):
    """Each row of the store is the same row of every part, in turn. All are matrices with contiguous rows."""

    label = "ConcatKernel"

    parts: tuple[View, ...]


def _as_concat(step: Step) -> ConcatKernel | None:
    """The step, if it copies short rows into a buffer that may be large."""
    if not isinstance(step.action, Pointwise) or step.action.store.copied is None:
        return None
    buffer = step.action.store.view.address.buffer
    if isinstance(buffer.count, int) and buffer.count * buffer.dtype.itemsize < LARGE_BYTES:
        return None
    store = in_memory_order(step.action.store)
    assert store.copied is not None
    source, view = (
        View(each.address, (*each.shape, 1), (*each.strides, 1)) if len(each.shape) == 1 else each
        for each in (store.copied, store.view)
    )
    if len(view.shape) != 2 or (source.strides[1], view.strides[1]) != (1, 1) or source.address.buffer is buffer:
        return None
    if not all(isinstance(size, int) for size in (view.shape[1], view.strides[0], source.strides[0])):
        return None
    is_short = 1 < fixed(view.strides[0]) <= ROW_BYTES // buffer.dtype.itemsize
    return ConcatKernel(Store.plain(view), (source,)) if is_short else None


def _joined(first: ConcatKernel, second: ConcatKernel) -> ConcatKernel | None:
    left, right = first.store.view, second.store.view
    is_next = (right.address, right.shape[0], right.strides) == (
        left.address + left.shape[1],
        left.shape[0],
        left.strides,
    )
    if not is_next or len(first.parts) == MAX_PARTS:
        return None
    both = replace(left, shape=(left.shape[0], left.shape[1] + right.shape[1]))
    return ConcatKernel(Store.plain(both), first.parts + second.parts)


def fuse_concats(plan: Plan) -> Plan:
    """Join successive steps that copy into neighbouring columns of one matrix."""
    steps: list[Step] = []
    last = None
    for step in plan.steps:
        kernel = _as_concat(step)
        if kernel and last and (joined := _joined(last, kernel)):
            kernel, step = joined, Step(joined, tuple(dict.fromkeys(steps.pop().origins + step.origins)))
        steps.append(step)
        last = kernel
    return replace(plan, steps=steps)


def emit_concat(kernel: ConcatKernel, emitter: CpuEmitter) -> None:
    view, parts = kernel.store.view, kernel.parts
    rows, width, lanes = view.shape[0], fixed(view.shape[1]), emitter.target.vector_bytes // view.dtype.itemsize
    starts = [0, *itertools.accumulate(fixed(part.shape[1]) for part in parts)]

    @cache
    def moves(height: int) -> ShuffleNetwork:
        sources: dict[Place, Place] = {}
        for (number, part), row in itertools.product(enumerate(parts), range(height)):
            read, written = row * fixed(part.strides[0]), row * fixed(view.strides[0]) + starts[number]
            sources |= {((), written + n): ((number,), read + n) for n in range(fixed(part.shape[1]))}
        return ShuffleNetwork(sources, lanes)

    def shuffle_rows(row: Any, height: int) -> None:
        reads, written = [emitter.at(part, [row]) for part in parts], emitter.at(view, [row])
        moves(height).emit(lambda place: reads[place[0][0]] + place[1], lambda place: written + place[1])

    def copy_row(row: Any, _: int) -> None:
        for part, start in zip(parts, starts, strict=False):

            def copy(column: Any, count: int, part: View = part, start: int = start) -> None:
                emitter.at(view, [row, column + start]).store(emitter.at(part, [row, column]).load(count))

            emitter.each_vector(part.shape[1], lanes, copy, unroll=2)

    heights = [1 << power for power in range(lanes.bit_length()) if width << power <= MAX_VECTORS * lanes]
    heights = [height for height in heights if moves(height).shuffles <= MAX_SHUFFLES]
    height = min(heights, key=lambda height: moves(height).cost / height, default=1)
    block = ceil_divide(ROW_BYTES // view.dtype.itemsize, width * height) * height
    with emitter.each_unit((ceil_divide(rows, block),), 4 * ceil_divide(block * width, lanes)) as (unit,):
        first, move = unit * block, shuffle_rows if heights else copy_row
        emitter.each_vector(
            emitter.builder.least(block, emitter.size(rows) - first),
            height,
            lambda row, count: move(first + row, count),
        )
