"""Elementwise kernel with one transposed input.

Loading that input along the output's inner axis would touch a cache line per element, so the kernel loads lanes x lanes
blocks along the input's own inner axis and transposes them in registers.

    for each band of `lanes` rows and `SPAN` columns (parallel):
        for each block: load, transpose, and store to scratch memory
        for each row: evaluate the rest of the formula and store
"""

from __future__ import annotations

from typing import Any

from ferrule.backends.cpu.emitter import CpuEmitter
from ferrule.backends.cpu.kernels.pointwise.elementwise import emit_pointwise
from ferrule.backends.cpu.kernels.pointwise.layout_copy import choose_copy_block
from ferrule.codegen.formulas import EpilogueWriter, formula_cost
from ferrule.codegen.loops import in_memory_order
from ferrule.ir.sizes import ceil_divide, hint
from ferrule.llvm.builder import Value
from ferrule.lower.formula import EpilogueInput, Formula, Load
from ferrule.lower.steps import Pointwise, Store
from ferrule.lower.views import Address, View

# Columns that are transposed before their rows go through the formula.
SPAN = 128


def emit_any_pointwise(kernel: Pointwise, emitter: CpuEmitter) -> None:
    """Choose between the transposing kernel and the plain one."""
    store = in_memory_order(kernel.store)
    shape, copied = store.view.shape, store.copied
    if copied is not None and choose_copy_block(copied, store.view, emitter.target.vector_bytes):
        return emit_pointwise(kernel, emitter)
    for load in store.epilogue.loads:
        is_transposed = 1 in load.strides[:-1] and load.strides[-1] not in (-1, 0, 1) and not load.indexed
        if is_transposed and isinstance(load.source, Address) and load.dtype.kind in "if" and load.dtype.itemsize >= 4:
            axis = load.strides.index(1)
            if min(hint(shape[axis]), hint(shape[-1])) >= emitter.target.lanes(load.dtype.itemsize):
                return _emit_transposing(store, load, axis, emitter)
    emit_pointwise(kernel, emitter)


def _transposed(rows: list[Value]) -> list[Value]:
    """Each round interleaves the first half of the rows with the second."""
    count = len(rows)
    halves = [[lane // 2 + start + lane % 2 * count for lane in range(count)] for start in (0, count // 2)]
    for _ in range(count.bit_length() - 1):
        rows = [a.pick(half, b) for a, b in zip(rows[: count // 2], rows[count // 2 :], strict=True) for half in halves]
    return rows


def _emit_transposing(store: Store, load: Load, axis: int, emitter: CpuEmitter) -> None:
    assert isinstance(load.source, Address)
    builder, shape, lanes = emitter.builder, store.view.shape, emitter.target.lanes(load.dtype.itemsize)
    order = [*(other for other in range(len(shape) - 1) if other != axis), axis, len(shape) - 1]
    epilogue = store.epilogue.replacing(load, Formula(shape, (EpilogueInput(load.dtype),)))
    store = Store(epilogue.transposed(order), store.view.transposed(order))
    source = View(load.source, shape, load.strides).transposed(order)
    *outer, rows, columns = source.shape
    span = min(columns, SPAN) if isinstance(columns, int) else SPAN
    transposed = emitter.scratch(load.dtype, lanes * SPAN)
    grid = (*outer, ceil_divide(columns, span), ceil_divide(rows, lanes))
    with emitter.each_unit(grid, span * (5 + formula_cost(epilogue))) as (*position, piece, band):
        top, left = band * lanes, piece * span
        height = builder.least(lanes, emitter.size(rows) - top)
        width = (
            span
            if isinstance(columns, int) and columns % span == 0
            else builder.least(span, emitter.size(columns) - left)
        )

        def read(row: Any, column: Any, count: int) -> Value:
            return emitter.at(source, [*position, top + row, left + column]).load(count)

        whole = builder.select(builder.value(height).equals(lanes), width // lanes * lanes, 0)
        with builder.loop(0, whole, lanes) as start:
            for row, vector in enumerate(_transposed([read(0, start + lane, lanes) for lane in range(lanes)])):
                transposed[start + row * SPAN] = vector
        with builder.loop(whole, width) as column, builder.loop(0, height) as row:
            transposed[row * SPAN + column] = read(row, column, 1)
        with builder.loop(0, height) as row:
            EpilogueWriter(emitter, store, [*position, top + row]).copy(transposed + row * SPAN, left, width)
