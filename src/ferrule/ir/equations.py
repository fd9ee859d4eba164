"""Writing sizes without some of their symbols, from equations and from the names that a model gives its axes."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Sequence

from ferrule.errors import ShapeError
from ferrule.ir.sizes import (
    Atom,
    Call,
    Expression,
    Monomial,
    Size,
    Symbol,
    as_symbol,
    exact_quotient,
    fresh_symbol,
    from_atom,
    product,
    substitute,
    symbol,
    symbols_in,
)

Equation = tuple[Size, Size]


class Nominal:
    """Sizes as a model's author thinks of them: axes of one name are equal, and none is empty or stretched from 1."""

    def __init__(self) -> None:
        self._calls: dict[Call, Size] = {}

    def __call__(self, size: Size) -> Size:
        if not isinstance(size, Expression):
            return size
        return sum(coefficient * _expanded(monomial, self._atom) for monomial, coefficient in size.terms)

    def name(self, size: Size) -> str | None:
        """The name of the axis that is this size, if there is one."""
        found = as_symbol(self(size))
        return None if found is None or found.name == "?" else found.name

    def _atom(self, atom: Atom) -> Size:
        if isinstance(atom, Symbol):
            return from_atom(atom) if atom.name == "?" else symbol(atom.name)
        if atom not in self._calls:
            self._calls[atom] = self._call(atom.function, [self(argument) for argument in atom.arguments])
        return self._calls[atom]

    def _call(self, function: str, arguments: list[Size]) -> Size:
        if function == "if_zero" and isinstance(arguments[0], Expression):
            return arguments[2]
        if function == "broadcast":
            # A table of positions cut to an axis, min(n, 512), only broadcasts with that axis if it is as long.
            arguments = [size for size in arguments if set(_arguments_of(size, "min")).isdisjoint(arguments)]
        try:
            return _applied(function, arguments)
        except ShapeError:  # Here axes of one name cannot be equal.
            return fresh_symbol()


class Elimination:
    """Rewrites sizes so that they mention only the `known` symbols.

    In each equation the first size is solved for, and the second gives its value. Earlier equations win.
    """

    def __init__(self, known: Iterable[Symbol], equations: Sequence[Equation]) -> None:
        self._known = frozenset(known)
        # Each key is a product of unknown atoms.
        self._solved: dict[Monomial, Size] = {}
        # Equations that were solved by dividing. Their multiples need no division, which could round.
        self._divided: list[Equation] = []
        # Sums of several unknown terms, whose values are known only together.
        self._sums: dict[Size, Size] = {}
        self._atoms: dict[Atom, Size | None] = {}
        self._waiting: list[Equation] = []
        self.add(equations)

    def add(self, equations: Iterable[Equation]) -> None:
        self._waiting += equations
        while len(left := [pair for pair in self._waiting if not self._solve(*pair)]) < len(self._waiting):
            self._waiting = left

    def __call__(self, size: Size) -> Size | None:
        """`size` in known symbols, or None if the equations do not give it."""
        rest, unknown = self._split(size)
        for whole, meaning in self._sums.items() if unknown else ():
            if (times := exact_quotient(_total(unknown), whole)) is not None and (times := self(times)) is not None:
                return rest + times * meaning
        return None if unknown else rest

    def _solve(self, size: Size, other: Size) -> bool:
        """Learn from one equation, and tell whether it is used up."""
        rest, unknown = self._split(size)
        if len(unknown) == 1 and (value := self(other)) is not None:
            ((monomial, factor),) = unknown.items()
            self._solved[monomial] = (value - rest) // factor
            self._divided += [(size, value)] if factor != 1 else []
            self._atoms.clear()
            return True
        if len(unknown) > 1 and (value := self(other)) is not None:
            self._sums.setdefault(_total(unknown), value - rest)
            self._atoms.clear()
        return not unknown

    def _split(self, size: Size) -> tuple[Size, dict[Monomial, Size]]:
        """The known part of `size`, and the known factor of each product of unknown atoms in it."""
        if not isinstance(size, Expression) or size.symbols <= self._known:
            return size, {}
        for whole, meaning in self._divided:
            if (times := exact_quotient(size, whole)) is not None and (times := self(times)) is not None:
                return times * meaning, {}
        parts: dict[Monomial, Size] = {}
        for monomial, coefficient in size.terms:
            factor: Size = coefficient
            unknown = {}
            for atom, power in monomial:
                if (value := self._atom(atom)) is None:
                    unknown[atom] = power
                else:
                    factor *= product([value] * power)
            for solved, value in self._solved.items() if unknown else ():
                while all(unknown.get(atom, 0) >= power for atom, power in solved):
                    unknown.update({atom: unknown[atom] - power for atom, power in solved})
                    factor *= value
            key = frozenset((atom, power) for atom, power in unknown.items() if power)
            parts[key] = parts.get(key, 0) + factor
        rest = parts.pop(frozenset(), 0)
        return rest, {monomial: factor for monomial, factor in parts.items() if factor != 0}

    def _atom(self, atom: Atom) -> Size | None:
        if atom not in self._atoms:
            size = from_atom(atom)
            value = size if size.symbols <= self._known else self._solved.get(frozenset({(atom, 1)}))
            self._atoms[atom] = self._call(atom) if value is None and isinstance(atom, Call) else value
        return self._atoms[atom]

    def _call(self, call: Call) -> Size | None:
        if (value := self._applied(call.function, call.arguments)) is not None:
            return value
        # The algebra merges nested calls of one function, so a solved call may be hidden in this one.
        solved = [
            (inner.arguments, value)
            for monomial, value in self._solved.items()
            if isinstance(inner := _only_atom(monomial), Call) and inner.function == call.function
        ]
        if call.function == "floor_divide":
            for (numerator, divisor), value in solved:
                offset = exact_quotient(call.arguments[0] - numerator, divisor)
                ratio = exact_quotient(call.arguments[1], divisor)
                if offset is not None and isinstance(ratio, int) and ratio > 0 and (more := self(offset)) is not None:
                    return (value + more) // ratio
        elif call.function in ("min", "max", "broadcast"):
            inside = [(arguments, value) for arguments, value in solved if set(arguments) <= set(call.arguments)]
            covered = {argument for arguments, _ in inside for argument in arguments}
            others = [argument for argument in call.arguments if argument not in covered]
            return self._applied(call.function, [*(value for _, value in inside), *others])
        return None

    def _applied(self, function: str, arguments: Sequence[Size]) -> Size | None:
        values = [value for argument in arguments if (value := self(argument)) is not None]
        return _applied(function, values) if len(values) == len(arguments) else None


def equations_by_name(
    equations: Sequence[Equation], given: Iterable[Symbol], wanted: Iterable[Symbol]
) -> list[Equation]:
    """What names add to `equations`. Files reuse a name for unrelated sizes, so a shared name alone is not enough."""
    nominal = Nominal()
    found: list[Equation] = []
    for size, value in equations:  # Axes of one name that were merged into one size are that size.
        if (name := nominal.name(size)) is not None:
            found += [(from_atom(each), value) for each in symbols_in([size]) if each.name == name]
    # A name that the user gave to an axis is the model's size of that name, unless an equation says what it is.
    chosen = set(given) - symbols_in(value for _, value in equations)
    return found + [(from_atom(each), symbol(each.name)) for each in wanted if Symbol(each.name) in chosen]


def _expanded(monomial: Monomial, value_of: Callable[[Atom], Size]) -> Size:
    return product(value_of(atom) for atom, power in monomial for _ in range(power))


def _total(terms: dict[Monomial, Size]) -> Size:
    return sum(factor * _expanded(monomial, from_atom) for monomial, factor in terms.items())


def _only_atom(monomial: Monomial) -> Atom | None:
    (atom, power), *others = monomial
    return atom if power == 1 and not others else None


def _arguments_of(size: Size, function: str) -> tuple[Size, ...]:
    atom = size.atom if isinstance(size, Expression) else None
    return atom.arguments if isinstance(atom, Call) and atom.function == function else ()


def _applied(function: str, arguments: Sequence[Size]) -> Size:
    """A call of `function`, simplified as far as the algebra can."""
    places = {Symbol("argument", number): argument for number, argument in enumerate(arguments)}
    return substitute(from_atom(Call(function, tuple(map(from_atom, places)))), places)
