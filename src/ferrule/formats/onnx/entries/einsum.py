"""Einsum, as diagonals, sums, transposes and matrix products."""

from __future__ import annotations

import re
from collections.abc import Collection, Sequence
from dataclasses import dataclass

from ferrule import ops
from ferrule.errors import ShapeError
from ferrule.formats.onnx.registry import onnx_op
from ferrule.ir import Output, Size
from ferrule.ir.sizes import broadcast_size, product
from ferrule.ops.builders.arguments import widen
from ferrule.ops.checks import common_size, require
from ferrule.ops.elementwise import relaxed_cast

_TERM = re.compile(r"([a-zA-Z]*)(\.\.\.)?([a-zA-Z]*)")


@dataclass(frozen=True)
class Labeled:
    """A tensor with a label for each axis. The axes of an ellipsis are numbered from its right: ..., "1", "0"."""

    value: Output
    labels: Sequence[str]

    def size(self, label: str) -> Size:
        return self.value.shape[self.labels.index(label)] if label in self.labels else 1

    def arranged(self, labels: Sequence[str]) -> Output:
        """With its axes in this order, and an axis of size 1 for each label that it lacks."""
        order = [self.labels.index(label) for label in labels if label in self.labels]
        return ops.reshape(ops.transpose(self.value, order), map(self.size, labels))

    def without_repeats(self) -> Labeled:
        for label in self.labels:
            if (count := self.labels.count(label)) > 1:
                order = sorted(range(len(self.labels)), key=lambda axis: self.labels[axis] == label)
                value = ops.transpose(self.value, order)
                for size in value.shape[-count:]:
                    common_size(size, value.shape[-1], f"the axes labelled {label!r} differ in size")
                value = ops.gather(value, [ops.iota(value.shape[-1])] * count, -count)
                return Labeled(value, [*(other for other in self.labels if other != label), label]).without_repeats()
        return self

    def summed_to(self, wanted: Collection[str]) -> Labeled:
        axes = [axis for axis, label in enumerate(self.labels) if label not in wanted]
        return Labeled(ops.reduce_sum(self.value, axes), [label for label in self.labels if label in wanted])


def _contract(a: Labeled, b: Labeled, wanted: Collection[str]) -> Labeled:
    a, b = a.summed_to({*wanted, *b.labels}), b.summed_to({*wanted, *a.labels})
    shared = [label for label in a.labels if label in b.labels]
    batch, inner = [label for label in shared if label in wanted], [label for label in shared if label not in wanted]
    rows, columns = ([label for label in x.labels if label not in shared] for x in (a, b))
    labels = [*batch, *rows, *columns]
    if not inner:
        return Labeled(a.arranged(labels) * b.arranged(labels), labels)
    depth = [broadcast_size(a.size(label), b.size(label)) for label in inner]
    height, width = list(map(a.size, rows)), list(map(b.size, columns))

    def matrices(x: Labeled, order: list[str], first: list[Size], second: list[Size]) -> Output:
        leading = list(map(x.size, batch))
        whole = ops.broadcast_to(x.arranged([*batch, *order]), [*leading, *first, *second])
        return ops.reshape(whole, [*leading, product(first), product(second)])

    result = matrices(a, [*rows, *inner], height, depth) @ matrices(b, [*inner, *columns], depth, width)
    return Labeled(ops.reshape(result, [*result.shape[:-2], *height, *width]), labels)


def _parse(term: str) -> tuple[str, bool, str]:
    match = _TERM.fullmatch(term)
    if match is None:
        raise ShapeError(f"the term {term!r} may hold only letters and one ellipsis")
    return match[1], bool(match[2]), match[3]


def _label(term: str, x: Output) -> Labeled:
    before, ellipsis, after = _parse(term)
    extra = x.rank - len(before + after)
    require(extra >= 0 if ellipsis else extra == 0, f"the term {term!r} does not fit an input of type {x.type}")
    return Labeled(x, [*before, *map(str, reversed(range(extra))), *after])


def _result_labels(term: str | None, used: list[str]) -> list[str]:
    dots = sorted({label for label in used if label.isdigit()}, key=int, reverse=True)
    if term is None:
        return [*dots, *sorted(label for label in used if label.isalpha() and used.count(label) == 1)]
    before, ellipsis, after = _parse(term)
    labels = [*before, *(dots if ellipsis else []), *after]
    require(len(set(labels)) == len(labels), f"the result {term!r} repeats a label")
    require(set(labels) <= set(used), f"the result {term!r} has a label that no input has")
    return labels


@onnx_op("Einsum", since=12)
def einsum(*inputs: Output, equation: str) -> Output:
    sources, arrow, target = "".join(equation.split()).partition("->")
    terms = sources.split(",")
    require(len(terms) == len(inputs), f"the equation {equation!r} has {len(terms)} terms for {len(inputs)} inputs")
    dtype = inputs[0].dtype
    if len(inputs) > 2:  # Short floats are rounded once, and not after each product.
        inputs = tuple(map(widen, inputs))
    operands = list(map(_label, terms, inputs))
    labels = _result_labels(target if arrow else None, [label for x in operands for label in x.labels])
    total, *waiting = (x.without_repeats() for x in operands)
    while waiting:
        # The operand with most labels in common goes next, which keeps clear of needless outer products.
        shared = [len(set(total.labels) & set(x.labels)) for x in waiting]
        other = waiting.pop(shared.index(max(shared)))
        total = _contract(total, other, {*labels, *(label for x in waiting for label in x.labels)})
    return relaxed_cast(total.summed_to(labels).arranged(labels), dtype)
