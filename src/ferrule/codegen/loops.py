"""Shaping loop nests: merging axes, ordering them as memory is, and cutting an axis into blocks."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from ferrule.codegen.emitter import Emitter
from ferrule.ir import Shape, Size
from ferrule.lower.formula import Formula
from ferrule.lower.steps import Store
from ferrule.lower.views import View, coalesced, memory_order

# Elements in one unit of work of an elementwise kernel.
CHUNK = 2048


def regroup(lengths: Sequence[int], store: Store, *others: Formula) -> tuple[list[Shape], Store, list[Formula]]:
    """Loop coalescing. The axes form groups of `lengths`, and those in a group merge where all strides allow it.

    Returns each group's shape, and the store and the other formulas over the merged axes.
    """
    formulas = [store.epilogue, Formula.of(store.view), *others]
    strides = [load.strides for formula in formulas for load in formula.loads]
    groups: list[Shape] = []
    merged: list[Shape] = [() for _ in strides]
    start = 0
    for length in lengths:
        part = slice(start, start := start + length)
        shape, parts = coalesced(store.view.shape[part], [each[part] for each in strides])
        groups.append(shape)
        merged = [old + new for old, new in zip(merged, parts, strict=True)]
    whole, remaining = tuple(size for group in groups for size in group), iter(merged)
    epilogue, target, *rest = [formula.with_strides(whole, remaining) for formula in formulas]
    return groups, Store(epilogue, View(store.view.address, whole, target.loads[0].strides)), rest


def in_memory_order(store: Store) -> Store:
    """The same store with the fewest axes, ordered as its destination lies in memory."""
    view = store.view
    order = sorted(memory_order(view.shape, view.strides), key=lambda axis: view.shape[axis] != 1)
    return regroup([len(order)], Store(store.epilogue.transposed(order), view.transposed(order)))[1]


def each_width(emitter: Emitter, chunk: Any, span: int, columns: Size, finish: Any) -> None:
    """Call `finish(width)` for block number `chunk` of an axis that is cut into blocks of `span` columns.

    The last block may be narrower. It gets code of its own, so that the width is a constant whenever `columns` is.
    """
    builder = emitter.builder
    if not isinstance(columns, int):
        finish(builder.least(span, emitter.size(columns) - chunk * span))
    elif columns <= span or columns % span == 0:
        finish(min(span, columns))
    else:
        with builder.when(chunk < columns // span):
            finish(span)
        with builder.when(chunk >= columns // span):
            finish(columns % span)
