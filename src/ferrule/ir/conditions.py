"""Conditions on sizes, and the two things to do with one.

`require` is for type rules: what cannot be decided now is checked in every run, before any kernel relies on it.
`provably` and `possibly` are for rewrites, which must hold for every size.
"""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from typing import Any, TypeAlias

from ferrule.errors import ShapeError
from ferrule.ir.sizes import Expression, Size, UnknownSize, bounds, if_zero, known_facts, smaller
from ferrule.ir.types import TensorType


@dataclass(frozen=True)
class Open:
    """A condition that depends on symbols. It holds where `violation` is zero."""

    violation: Expression
    # Set if it says that two sizes are equal, or that one is not negative: to the difference, or to that size.
    zero: Expression | None = None
    natural: Expression | None = None

    def __bool__(self) -> bool:
        raise TypeError("a condition on open sizes has no truth; pass it to require, provably or possibly")


Condition: TypeAlias = bool | Open


def equal_sizes(a: Size, b: Size) -> Condition:
    if a == b:
        return True
    difference = known_facts().normalized(a - b)
    low, high = bounds(difference)
    if not isinstance(difference, Expression) or not low <= 0 <= high:
        return difference == 0
    return Open(difference, zero=difference)


def at_least(a: Size, b: Size = 0) -> Condition:
    low, high = bounds(difference := a - b)
    if low >= 0 or high < 0:
        return low >= 0
    violation = smaller(difference := known_facts().normalized(difference), 0)
    if isinstance(violation, Expression) and isinstance(difference, Expression):
        return Open(violation, natural=difference)
    return violation == 0


def _holds_where_zero(violation: Size) -> Condition:
    return Open(violation) if isinstance(violation, Expression) else violation == 0


def negation(condition: Condition) -> Condition:
    return _holds_where_zero(if_zero(condition.violation, 1, 0)) if isinstance(condition, Open) else not condition


def any_of(*conditions: Condition) -> Condition:
    return _combined(conditions, deciding=True)


def all_of(*conditions: Condition) -> Condition:
    return _combined(conditions, deciding=False)


def _combined(conditions: Iterable[Condition], deciding: bool) -> Condition:
    undecided: dict[Open, None] = {}
    for condition in conditions:
        if isinstance(condition, Open):
            undecided[condition] = None
        elif condition == deciding:
            return deciding
    if len(undecided) <= 1:
        return next(iter(undecided), not deciding)
    total: Size = int(deciding)
    for each in undecided:
        total = if_zero(each.violation, 0, total) if deciding else if_zero(each.violation, total, 1)
    return _holds_where_zero(total)


def provably(condition: Condition) -> bool:
    """Whether it holds for all sizes."""
    return not isinstance(condition, Open) and bool(condition)


def possibly(condition: Condition) -> bool:
    """Whether it may hold for some sizes."""
    return isinstance(condition, Open) or bool(condition)


def require(condition: Any, *message: Any) -> None:
    """The message is made of text, sizes, shapes and types. A run that fails the check fills in its own sizes."""
    if isinstance(condition, Open):
        known_facts().require(condition, message)
    elif not condition:
        raise ShapeError("".join(map(str, message_parts(message))))


def insist(condition: Condition, *message: Any) -> None:
    """`require` for an importer, where no op would check the same again. It waits until a run can be made to."""
    if isinstance(condition, Open) and not known_facts().require(condition, message):
        raise UnknownSize(condition.violation)
    require(possibly(condition), *message)


def assumed(condition: Condition, *message: Any) -> bool:
    """Whether an importer may build on what usually holds. A run that breaks it gets code that assumes nothing."""
    return known_facts().assume(condition, message) if isinstance(condition, Open) else condition


def message_parts(message: Iterable[Any]) -> Iterator[str | Size]:
    for part in message:
        if isinstance(part, TensorType):
            yield part.dtype.name
            part = part.shape
        if isinstance(part, tuple):
            yield "["
            for axis, size in enumerate(part):
                yield from (", ", size) if axis else (size,)
            yield "]"
        else:
            yield part if isinstance(part, Expression) else str(part)
