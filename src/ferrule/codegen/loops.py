"""Shaping loop nests: merging axes, ordering them as memory is, and cutting an axis into blocks."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from ferrule.codegen.emitter import Emitter
from ferrule.ir import Shape, Size
from ferrule.lower.formula import Formula
from ferrule.lower.steps import Store
from ferrule.lower.views import View, coalesced, memory_order

# Elements in a unit of work.
CHUNK = 2048


def regroup(lengths: Sequence[int], store: Store, *others: Formula) -> tuple[list[Shape], Store, list[Formula]]:
    """Merge axes within each group of `lengths` axes wherever every load allows it. Returns the groups' shapes."""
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
    """With the fewest axes, the fastest of the destination last."""
    view = store.view
    order = sorted(memory_order(view.shape, view.strides), key=lambda axis: view.shape[axis] != 1)
    return regroup([len(order)], Store(store.epilogue.transposed(order), view.transposed(order)))[1]


def each_width(emitter: Emitter, chunk: Any, span: int, columns: Size, finish: Any) -> None:
    """Call `finish(width)` for this chunk of columns, with the width as a constant wherever it can be."""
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
