"""Reshapes that strides cannot express, put off until a kernel needs their result.

Models partition windows and patches by chains of reshapes and transposes. A copy at each reshape would also fix a
layout that the next step does not want. So a formula keeps the axes apart that a reshape merges, as factors of the
merged one, and the whole chain costs one copy or none.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass

from ferrule.ir import Shape
from ferrule.ir.sizes import exact_quotient
from ferrule.lower.formula import Formula
from ferrule.lower.views import coalesced, permuted


@dataclass(frozen=True)
class Factored:
    """A tensor of `shape`. Its axis `n` is the next `counts[n]` axes of `formula`, in row-major order."""

    formula: Formula
    shape: Shape
    counts: tuple[int, ...]

    def transposed(self, order: Sequence[int]) -> Factored:
        starts = [sum(self.counts[:axis]) for axis in order]
        counts = tuple(self.counts[axis] for axis in order)
        factors = [start + n for start, count in zip(starts, counts, strict=True) for n in range(count)]
        return Factored(self.formula.transposed(factors), permuted(self.shape, order), counts)


def factored(formula: Formula, shape: Shape) -> Factored | None:
    """The formula in another shape. None if some axis of that would have to cut a factor unevenly."""
    sizes, strides = coalesced(formula.shape, [load.strides for load in formula.loads])
    formula, counts, done = formula.with_strides(sizes, strides), [], 0
    for wanted in shape:
        first = done
        while wanted != 1:
            if done == len(formula.shape):
                return None
            if (rest := exact_quotient(wanted, formula.shape[done])) is None:
                if (inner := exact_quotient(formula.shape[done], wanted)) is None:
                    return None
                formula, rest = formula.split(done, wanted, inner), 1
            wanted, done = rest, done + 1
        counts.append(done - first)
    return Factored(formula, shape, tuple(counts)) if done == len(formula.shape) else None
