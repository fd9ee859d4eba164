"""What the compiler learns of open sizes from a graph's type rules, and the checks that each run must then pass.

Two sizes that must be equal are *unified*: from then on one is written as the other, so that rewrites and fusion can
compare shapes as they are written.
"""

from __future__ import annotations

import math
from collections.abc import Collection, Container, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Any, Literal

from ferrule.ir.conditions import Condition, Open, any_of, at_least, equal_sizes, message_parts, negation, require
from ferrule.ir.sizes import (
    Atom,
    Call,
    Expression,
    Facts,
    Size,
    Symbol,
    UnknownSize,
    as_symbol,
    bounds,
    exact_quotient,
    from_atom,
    knowing,
    product,
    substitute,
    symbols_in,
)

DEFAULT_HINT = 128
# How often hints are quadrupled in search of sizes that a model accepts.
_HINT_ATTEMPTS = 6


@dataclass(frozen=True)
class Check:
    """It passes where `violation` is zero. If it fails, then by its kind:

    "required": the inputs do not fit the model.
    "assumed": they do, but need code that takes nothing for granted, such as that two open sizes which meet are equal.
    "guarded": they need code that was compiled with their own value of some size.
    "limit": they are more than the device can take.
    "room": an input that is appended to in place is too small. The message ends with the size that it needs.
    """

    violation: Size
    kind: Literal["required", "assumed", "guarded", "limit", "room"]
    message: tuple[str | Size, ...]


@dataclass
class Symbols:
    """The symbols of one compilation."""

    # A symbol's value is learnt after those of a lower stage. The inputs' sizes are stage 0.
    stages: dict[Symbol, int] = field(default_factory=dict)
    hints: dict[Symbol, int] = field(default_factory=dict)
    # The sizes that the inputs give directly, with their values if a run is waiting for this code.
    examples: dict[Symbol, int | None] = field(default_factory=dict)
    # The first size of each input, in order. It is usually the batch, of which a mask may have just one.
    leading: list[Symbol] = field(default_factory=list)
    # Whether to assume nothing that the model does not require.
    is_general: bool = False
    # Counts unifications, so that what was worked out before one is worked out again.
    version: int = 0
    # Set once types are final. No more is unified then.
    is_settled: bool = False
    # Set once rewrites are over. A question has to be answered from then on, if need be from the examples.
    is_lowered: bool = False
    hinted: dict[Size, int] = field(default_factory=dict)
    hinted_calls: dict[Call, Size] = field(default_factory=dict)

    def reveal(self, symbols: Collection[Symbol]) -> None:
        self.stages.update(dict.fromkeys(symbols, len(self.stages) + 1))

    def stage(self, size: Size) -> int:
        return max((self.stages.get(s, 0) for s in size.symbols), default=0) if isinstance(size, Expression) else 0

    def has(self, *sizes: Size) -> bool:
        """False for the stand-ins of an expansion that is still to be rebuilt, which no run gives a value."""
        return all(symbol in self.stages for symbol in symbols_in(sizes))

    def set_hint(self, symbol: Symbol, value: int) -> None:
        self.hints[symbol] = value
        self.hinted.clear()
        self.hinted_calls.clear()


class Constraints(Facts):
    """The facts and checks of one graph. Those of a branch or a loop's body have a `parent`, and hold only inside."""

    def __init__(self, symbols: Symbols, parent: Constraints | None = None) -> None:
        self.symbols, self.parent = symbols, parent
        # Symbols of a later stage than this are the graph's own, and the others come from outside it.
        self.first_stage = len(symbols.stages) if parent else 0
        self.checks: list[Check] = []
        self.checked: set[Size] = set()
        self.replacements: dict[Atom, Size] = {}
        self._version = -1
        self._normal: dict[Size, Size] = {}
        self._calls: dict[Call, Size] = {}
        # The node whose conditions are being recorded. With none, conditions are taken on trust.
        self.label: str | None = None
        # Whether two open sizes that are broadcast together are assumed equal. An input's first size may
        # yet be 1, unless it is among those that are `rigid`.
        self.unifies = False
        self.rigid: Container[Size] = ()
        # Whether questions are answered from the examples, at the price of a guard.
        self.decides = False

    @contextmanager
    def recording(self, label: str, decides: bool = False) -> Iterator[None]:
        before = self.label, self.decides
        self.label, self.decides = label, decides
        try:
            yield
        finally:
            self.label, self.decides = before

    # Questions

    def normalized(self, size: Size) -> Size:
        if not isinstance(size, Expression):
            return size
        if self._version != self.symbols.version:
            self._version, self._normal = self.symbols.version, {}
            self._calls = {atom: new for atom, new in self.replacements.items() if isinstance(atom, Call)}
        if (found := self._normal.get(size)) is None:
            found = size if self.parent is None else self.parent.normalized(size)
            with knowing():
                # A call may turn into a replaced one only once its arguments are replaced.
                for _ in range(4 if self.replacements else 0):
                    found, before = substitute(found, self.replacements, self._calls), found  # type: ignore[arg-type]
                    if found == before:
                        break
            self._normal[size] = found
        return found

    def _is_checked(self, condition: Condition) -> bool:
        if not isinstance(condition, Open):
            return condition
        return condition.violation in self.checked or (self.parent is not None and self.parent._is_checked(condition))

    def answer(self, size: Expression, is_equality: bool) -> bool:
        condition = equal_sizes(size, 0) if is_equality else at_least(size)
        for answer, fact in ((True, condition), (False, negation(condition))):
            if self._is_checked(fact):
                return answer
        if not self.decides and not self.symbols.is_lowered:
            raise UnknownSize(size)
        value = self._example(size)
        answer = value == 0 if is_equality else value >= 0
        self.record(condition if answer else negation(condition), "guarded", (f"a choice depends on the size {size}",))
        return answer

    def fixed(self, size: Expression) -> int:
        if not isinstance(known := self.normalized(size), Expression):
            return known
        if not self.decides and not self.symbols.is_lowered:
            raise UnknownSize(known)
        value = self._example(known)
        self.record(equal_sizes(known, value), "guarded", (f"the code is for one value of the size {known}",))
        return value

    def _example(self, size: Expression) -> int:
        values = {symbol: self.symbols.examples.get(symbol) for symbol in size.symbols}
        if None in values.values():
            raise UnknownSize(size)
        with knowing():
            return substitute(size, values)  # type: ignore[arg-type, return-value]

    def hint(self, size: Expression) -> int:
        symbols = self.symbols
        if (value := symbols.hinted.get(size)) is None:
            hints = {symbol: symbols.hints.get(symbol, DEFAULT_HINT) for symbol in size.symbols}
            value = symbols.hinted[size] = _estimate(size, hints, symbols.hinted_calls)
        return value

    def broadcast(self, a: Size, b: Size) -> Size:
        either = self.normalized(super().broadcast(a, b))
        a, b = self.normalized(a), self.normalized(b)
        if self.label is None or a == b or not self.symbols.has(a, b):
            return either
        require(
            any_of(equal_sizes(a, b), equal_sizes(a, 1), equal_sizes(b, 1)),
            "sizes ",
            a,
            " and ",
            b,
            " do not broadcast",
        )
        if not self.unifies or 1 in (a, b):
            return either
        order: list[Any] = self.symbols.leading
        stretched = [size for size in (a, b) if self._may_be_one(size)]
        if not stretched or not (isinstance(a, Expression) and isinstance(b, Expression)):
            self.assume_equal(a, b)
            return self.normalized(either)
        lesser = max(stretched, key=lambda size: order.index(as_symbol(size)))
        result = b if lesser == a else a
        if isinstance(either, Expression) and isinstance(either.atom, Call) and either != result:
            self.record(
                any_of(equal_sizes(lesser, result), equal_sizes(lesser, 1)),
                "assumed",
                (result, " is broadcast to ", lesser),
            )
            self._replace(either.atom, result)
        return self.normalized(either)

    def stretch(self, size: Size, target: Size) -> None:
        if self.label is not None and self.unifies and not self._may_be_one(size):
            self.assume_equal(size, target)

    def _may_be_one(self, size: Size) -> bool:
        return as_symbol(size) in self.symbols.leading and size not in self.rigid

    # Conditions

    def require(self, condition: Open, message: tuple[Any, ...]) -> bool:
        if self.label is None or not self.symbols.has(condition.violation):
            return False
        self.record(condition, "required", message)
        if (size := condition.natural) is not None:
            self._raise_hints(size)
        elif self.unifies and condition.zero is not None:
            left = self.normalized(condition.zero)
            # Products are equal if their factors are, and else only if one is zero.
            if isinstance(left, Expression):
                self.assume_equal(_without_common_factor(left), 0)
        return True

    def assume(self, condition: Open, message: tuple[Any, ...]) -> bool:
        if self._is_checked(condition):
            return True
        if not self.symbols.has(condition.violation):
            raise UnknownSize(condition.violation)
        if self.label is not None and not self.symbols.is_general:
            self.record(condition, "assumed", message)
        return self._is_checked(condition)

    def require_divisor(self, size: Expression) -> None:
        if self.label is not None:
            require(negation(equal_sizes(size, 0)), "a size is divided by zero")

    def assume_equal(self, a: Size, b: Size) -> None:
        """Only if that lets one be written as the other."""
        condition = equal_sizes(a, b)
        if isinstance(condition, Open) and self.symbols.has(a, b) and self._solution(condition.violation) is not None:
            self.record(condition, "assumed", ("sizes ", a, " and ", b, " meet and are not equal"))

    def record(self, condition: Condition, kind: Any, message: tuple[Any, ...]) -> None:
        if self._is_checked(condition):
            return
        violation = condition.violation if isinstance(condition, Open) else 1
        self.checked.add(violation)
        self.checks.append(Check(violation, kind, (f"{self.label}: " if self.label else "", *message_parts(message))))
        is_solvable = isinstance(condition, Open) and condition.zero is not None and not self.symbols.is_settled
        if is_solvable and isinstance(violation, Expression) and (solution := self._solution(violation)):
            self._replace(*solution)

    def _solution(self, zero: Expression) -> tuple[Atom, Size] | None:
        """An atom of an expression that is zero, and what it equals in terms of sizes that are known no later."""
        best: tuple[tuple[Any, ...], Atom, Size] | None = None
        common, symbols = math.gcd(*(coefficient for _, coefficient in zero.terms)), self.symbols
        for monomial, coefficient in zero.terms:
            if abs(coefficient) != common or [power for _, power in monomial] != [1]:
                continue
            ((atom, _),) = monomial
            own = from_atom(atom)
            value = exact_quotient(own * coefficient - zero, coefficient)
            if value is None or symbols.stage(value) > symbols.stage(own):
                continue
            if _mentions(value, atom) and not _is_multiple(value, own):
                continue
            is_natural = bounds(value)[0] >= 0
            if isinstance(atom, Symbol) and not (is_natural or atom.signed):
                continue  # Or the algebra would forget that it is not negative.
            place = list(symbols.hints).index(atom) if atom in symbols.hints else len(str(atom))
            rank = (symbols.stage(own), is_natural, isinstance(atom, Call), place)
            if best is None or rank > best[0]:
                best = rank, atom, value
        return best and best[1:]

    def _replace(self, atom: Atom, value: Size) -> None:
        new = {atom: value}
        calls = {atom: value} if isinstance(atom, Call) else {}
        with knowing():
            for old, known in list(self.replacements.items()):
                self.replacements[old] = known = substitute(known, new, calls)  # type: ignore[arg-type]
                # A call that was replaced stays so when its arguments are written anew.
                moved = substitute(from_atom(old), new, calls) if isinstance(old, Call) else 0  # type: ignore[arg-type]
                if isinstance(moved, Expression) and isinstance(moved.atom, Call) and not _mentions(known, moved.atom):
                    self.replacements.setdefault(moved.atom, known)
        self.replacements[atom] = value
        self.symbols.version += 1

    def _raise_hints(self, size: Expression) -> None:
        """A deep stack of strides needs a long input, or its hinted sizes would be empty."""
        symbols = self.symbols
        for _ in range(_HINT_ATTEMPTS):
            before, old = self.hint(size), {s: symbols.hints.get(s, DEFAULT_HINT) for s in size.symbols}
            if before > 0 or any(symbols.examples.get(symbol) is not None for symbol in old):
                return
            if _estimate(size, {symbol: value << 12 for symbol, value in old.items()}, {}) <= max(before, 0):
                return
            for symbol, value in old.items():
                symbols.set_hint(symbol, 4 * value)


def _estimate(size: Size, values: dict[Symbol, int], memo: dict[Call, Any]) -> int:
    """Like `substitute`, but it never fails: hints need not fit each other."""
    if not isinstance(size, Expression):
        return size
    total = 0
    for monomial, term in size.terms:
        for atom, power in monomial:
            if isinstance(atom, Call) and atom not in memo:
                a, *rest = numbers = [_estimate(argument, values, memo) for argument in atom.arguments]
                match atom.function:
                    case "floor_divide":
                        memo[atom] = a // (rest[0] or 1)
                    case "if_zero":
                        memo[atom] = rest[1] if a else rest[0]
                    case function:
                        memo[atom] = min(numbers) if function == "min" else max(numbers)
            term *= (memo[atom] if isinstance(atom, Call) else values[atom]) ** power
        total += term
    return total


def _mentions(size: Size, atom: Atom) -> bool:
    if not isinstance(size, Expression):
        return False
    if isinstance(atom, Symbol):
        return atom in size.symbols
    seen: set[Call] = set()
    stack = [size]
    while stack:
        for call in {
            each for monomial, _ in stack.pop().terms for each, _ in monomial if isinstance(each, Call)
        } - seen:
            seen.add(call)
            stack += [argument for argument in call.arguments if isinstance(argument, Expression)]
    return atom in seen


def _is_multiple(value: Size, size: Expression) -> bool:
    """Whether `value` is `size // k * k`. Written so, it divides by `k` exactly."""
    if not isinstance(value, Expression) or len(value.terms) != 1:
        return False
    ((_, factor),) = value.terms
    return factor > 1 and value == size // factor * factor


def _without_common_factor(size: Expression) -> Size:
    powers = [dict(monomial) for monomial, _ in size.terms]
    shared = [from_atom(atom) for atom in powers[0] for _ in range(min(each.get(atom, 0) for each in powers))]
    return size if len(powers) == 1 else exact_quotient(size, product(shared))  # type: ignore[return-value]
