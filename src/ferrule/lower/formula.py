"""Formulas: fused elementwise expressions, which say how to compute any one element of a tensor from buffers.

An elementwise op adds a term to a formula. A transpose, slice, broadcast or gather only changes where its loads read.
So a chain of such ops becomes one loop body with no buffers in between. It runs as a kernel of its own, as the input of
a reduction, or as the epilogue of another kernel.
"""

from __future__ import annotations

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, replace
from typing import Any, TypeAlias

import numpy as np

from ferrule.ir import DType, Shape, Size
from ferrule.ir.sizes import hint, product
from ferrule.ir.types import FLOAT32, INT64, SHORT_FLOATS
from ferrule.lower.views import (
    Address,
    View,
    broadcast_strides,
    memory_order,
    permuted,
    reshaped_strides,
    split_strides,
    without_unit_strides,
)


@dataclass(frozen=True)
class ErrorSite:
    """Where in the user's model a check belongs, for the message if it fails."""

    label: str
    axis: int = 0


@dataclass(frozen=True)
class Load:
    """The element at `source + sum(position * strides) + sum(term * stride for each of indexed)`.

    If `source` is a size and not an address, the value is that sum itself, which is how counting is written.
    """

    source: Address | Size
    strides: Shape
    indexed: tuple[tuple[int, Size], ...] = ()

    @property
    def dtype(self) -> DType:
        return getattr(self.source, "dtype", INT64)


@dataclass(frozen=True)
class Literal:
    """A number that is written into the code. As bytes, a NaN equals itself and -0 differs from 0."""

    dtype: DType
    bits: bytes

    @property
    def value(self) -> Any:
        return np.frombuffer(self.bits, self.dtype)[0]


@dataclass(frozen=True)
class Apply:
    """An elementwise function, "cast" or "bitcast" of earlier terms. Integer division has a site."""

    function: str
    dtype: DType
    operands: tuple[int, ...]
    site: ErrorSite | None = None


@dataclass(frozen=True)
class BoundsCheck:
    """An earlier term as an index below `extent`, counted from the end if negative. Any other stops the run."""

    operand: int
    extent: Size
    site: ErrorSite
    dtype: DType = INT64


@dataclass(frozen=True)
class EpilogueInput:
    """In an epilogue, what the kernel itself has just computed."""

    dtype: DType


Term: TypeAlias = Load | Literal | Apply | BoundsCheck | EpilogueInput


class Terms:
    """Collects terms, each once, so that what two formulas share is computed once."""

    def __init__(self) -> None:
        self.numbers: dict[Term, int] = {}

    def add(self, term: Term) -> int:
        return self.numbers.setdefault(term, len(self.numbers))

    def extend(self, terms: Iterable[Term], change: Callable[[Term], int] | None = None) -> int:
        """Add a formula's terms, through `change` if given. Returns the new number of its result."""
        moved: list[int] = []
        for term in terms:
            if isinstance(term, Apply):
                term = Apply(term.function, term.dtype, tuple([moved[i] for i in term.operands]), term.site)
            elif isinstance(term, BoundsCheck):
                term = BoundsCheck(moved[term.operand], term.extent, term.site)
            elif isinstance(term, Load) and term.indexed:
                term = Load(term.source, term.strides, tuple([(moved[i], stride) for i, stride in term.indexed]))
            moved.append((change or self.add)(term))
        return moved[-1]

    def formula(self, shape: Shape, result: int) -> Formula:
        return Formula(shape, tuple(self.numbers)[: result + 1])


@dataclass(frozen=True)
class Formula:
    """A loop body in SSA form. A term names earlier ones by their positions in `terms`, and the last is the result."""

    shape: Shape
    terms: tuple[Term, ...]

    @staticmethod
    def of(view: View) -> Formula:
        return Formula(view.shape, (Load(view.address, view.strides),))

    @staticmethod
    def filled(shape: Shape, value: Any, dtype: DType) -> Formula:
        return Formula(shape, (Literal(dtype, np.array(value, dtype).tobytes()),))

    @property
    def dtype(self) -> DType:
        return self.terms[-1].dtype

    @property
    def loads(self) -> list[Load]:
        return [term for term in self.terms if isinstance(term, Load)]

    @property
    def computes(self) -> bool:
        return any(isinstance(term, Apply) for term in self.terms)

    @property
    def looks_up_rows(self) -> bool:
        """Whether it only loads whole rows of a constant, which costs about what loading a copy of them would."""
        if self.computes or not self.shape or not isinstance(last := self.terms[-1], Load):
            return False
        is_constant = isinstance(last.source, Address) and last.source.buffer.kind == "constant"
        return is_constant and last.strides[-1] == 1 and all(load.strides[-1] == 0 for load in self.loads[:-1])

    def as_view(self) -> View | None:
        """The memory that it reads, if it is only a strided load."""
        load = self.terms[-1]
        if isinstance(load, Load) and isinstance(load.source, Address) and not load.indexed:
            return View(load.source, self.shape, load.strides)
        return None

    def as_number(self) -> Any:
        """The number that fills it, if it is written into the code. Else None."""
        return term.value if isinstance(term := self.terms[-1], Literal) else None

    def natural_order(self) -> tuple[int, ...]:
        """The memory order of the largest tensor that is read: storing in that order needs no transposing."""

        def steps(load: Load) -> Shape:
            # An axis that only an index walks along moves by that index's stride, so it keeps its place in the order.
            strides = list(load.strides)
            for number, stride in load.indexed:
                for axis in self._axes_of(number):
                    strides[axis] = stride if strides[axis] == 0 else strides[axis]
            return tuple(strides)

        def weight(strides: Shape) -> int:
            return hint(product(size for size, stride in zip(self.shape, strides, strict=True) if stride != 0))

        candidates = [steps(load) for load in reversed(self.loads) if isinstance(load.source, Address)]
        return memory_order(self.shape, max(candidates, key=weight, default=(0,) * len(self.shape)))

    def order_ending_in(self, axis: int) -> tuple[int, ...]:
        """The natural order, with one axis moved to be the fastest."""
        return tuple(sorted(self.natural_order(), key=lambda other: other == axis % len(self.shape)))

    def _axes_of(self, number: int) -> set[int]:
        axes: set[int] = set()
        wanted = {number}
        for current in range(number, -1, -1):
            term = self.terms[current]
            if current not in wanted:
                continue
            if isinstance(term, Load):
                axes.update(axis for axis, stride in enumerate(term.strides) if stride != 0)
                wanted.update(index for index, _ in term.indexed)
            elif isinstance(term, Apply | BoundsCheck):
                wanted.update(term.operands if isinstance(term, Apply) else [term.operand])
        return axes

    def with_strides(self, shape: Shape, all_strides: Iterable[Shape]) -> Formula:
        """The same computation over another shape, given new strides for each of `loads`."""
        strides = iter(all_strides)
        terms = [Load(t.source, next(strides), t.indexed) if isinstance(t, Load) else t for t in self.terms]
        return Formula(shape, tuple(terms))

    def transposed(self, order: Sequence[int]) -> Formula:
        return self.with_strides(permuted(self.shape, order), (permuted(load.strides, order) for load in self.loads))

    def broadcast(self, shape: Shape) -> Formula:
        if shape == self.shape:
            return self
        return self.with_strides(shape, (broadcast_strides(self.shape, load.strides, shape) for load in self.loads))

    def reshaped(self, shape: Shape) -> Formula | None:
        """None if some load cannot be expressed by strides in the new shape, so that a copy is needed."""
        all_strides = [reshaped_strides(self.shape, load.strides, shape) for load in self.loads]
        return None if None in all_strides else self.with_strides(shape, [s for s in all_strides if s is not None])

    def sliced(self, axis: int, start: Size, count: Size, step: int = 1) -> Formula:
        shape = (*self.shape[:axis], count, *self.shape[axis + 1 :])

        def move(load: Load) -> Load:
            strides = (*load.strides[:axis], load.strides[axis] * step, *load.strides[axis + 1 :])
            return Load(load.source + start * load.strides[axis], without_unit_strides(shape, strides), load.indexed)

        return Formula(shape, tuple(move(term) if isinstance(term, Load) else term for term in self.terms))

    def split(self, axis: int, outer: Size, inner: Size) -> Formula:
        """The first `outer * inner` elements of one axis as two axes."""
        shape = (*self.shape[:axis], outer, inner, *self.shape[axis + 1 :])
        return self.with_strides(shape, (split_strides(load.strides, axis, shape) for load in self.loads))

    def gathered(self, axis: int, indices: Sequence[Formula], shape: Shape, label: str) -> Formula:
        """Index `axis` and those after it, one index for each, with bounds checks.

        The indices all have one shape, which takes those axes' place in `shape`. `label` names the node in errors.
        """
        end, width = axis + len(indices), len(indices[0].shape)
        before, after = (0,) * axis, (0,) * (len(self.shape) - end)
        terms, numbers = Terms(), []
        for selected, index in enumerate(indices, axis):
            spread = index.with_strides(shape, ((*before, *load.strides, *after) for load in index.loads))
            numbers.append(
                terms.add(BoundsCheck(terms.extend(spread.terms), self.shape[selected], ErrorSite(label, selected)))
            )

        def select(term: Term) -> int:
            if isinstance(term, Load):
                steps = [(n, stride) for n, stride in zip(numbers, term.strides[axis:end], strict=True) if stride != 0]
                strides = (*term.strides[:axis], *(0,) * width, *term.strides[end:])
                term = Load(term.source, strides, (*term.indexed, *steps))
            return terms.add(term)

        result = terms.extend(self.terms, select)
        if result < max(numbers):  # The data was among the indices' own terms, and the checks must still be made.
            result = terms.add(Apply("cast", self.dtype, (result,)))
        return terms.formula(shape, result)

    def cast(self, dtype: DType) -> Formula:
        if dtype == self.dtype:
            return self
        return narrow if (narrow := self.unwidened()).dtype == dtype else apply("cast", dtype, [self])

    def unwidened(self) -> Formula:
        """The same numbers without a last cast from float16 or bfloat16 to float32."""
        match self.terms:
            case (*_, short, Apply("cast", dtype, (operand,))) if dtype == FLOAT32 and short.dtype in SHORT_FLOATS:
                return Formula(self.shape, self.terms[:-1]) if operand == len(self.terms) - 2 else self
        return self

    def replacing(self, old: Term, other: Formula) -> Formula:
        """With `other` computed in place of one term."""
        terms = Terms()
        result = terms.extend(self.terms, lambda term: terms.extend(other.terms) if term == old else terms.add(term))
        return terms.formula(self.shape, result)


def apply(function: str, dtype: DType, operands: Sequence[Formula], site: ErrorSite | None = None) -> Formula:
    """An elementwise function of formulas that all have one shape."""
    if len(operands) == 1:
        return Formula(
            operands[0].shape, (*operands[0].terms, Apply(function, dtype, (len(operands[0].terms) - 1,), site))
        )
    terms = Terms()
    terms.numbers = {term: number for number, term in enumerate(operands[0].terms)}
    if len(terms.numbers) == len(operands[0].terms):
        numbers = (len(terms.numbers) - 1, *[terms.extend(operand.terms) for operand in operands[1:]])
    else:  # Moving its loads has made some of them equal.
        terms = Terms()
        numbers = tuple([terms.extend(operand.terms) for operand in operands])
    return terms.formula(operands[0].shape, terms.add(Apply(function, dtype, numbers, site)))


def counting(view: View) -> Formula:
    """The offset of each element of `view` from its start."""
    return replace(Formula.of(view), terms=(Load(0, view.strides),))
