"""Symbolic sizes: integer polynomials over symbols and a few irreducible functions of other sizes.

`==` compares how two sizes are written. `same`, `<`, `<=`, `>` and `>=` ask about their values, and raise `Undecided`
if the answer depends on a symbol. `conditions.py` has the explicit forms, which never raise that.
"""

from __future__ import annotations

import math
import os
import weakref
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import AbstractContextManager, contextmanager, nullcontext
from contextvars import ContextVar
from dataclasses import dataclass, field
from functools import cached_property, lru_cache
from typing import Any, TypeAlias, overload

from ferrule.errors import ShapeError


class Undecided(Exception):
    """A question about a size, rank or value has no answer until more is known about the inputs."""


class UnknownSize(Undecided):
    def __init__(self, size: Expression) -> None:
        self.size = size

    def __str__(self) -> str:  # Most are caught unread, so the size is only written out on demand.
        return f"the size {self.size} is not known yet"


@dataclass(frozen=True)
class Symbol:
    """An unknown whole number, zero or more unless `signed`. `serial` keeps apart those that share a name."""

    name: str
    serial: int = 0
    signed: bool = field(default=False, compare=False)
    # The node whose result reveals this size, so that ops which mention it are ordered after that node.
    definers: list[Any] = field(default_factory=list, compare=False, repr=False)

    def __str__(self) -> str:
        return self.name

    def __reduce__(self) -> tuple[Any, ...]:
        return Symbol, (self.name, self.serial, self.signed)


@dataclass(frozen=True, eq=False, init=False, repr=False)
class Call:
    """A function of sizes that the algebra cannot expand.

    Each layer of a network nests the sizes of the last one, several times over. So that comparing and printing do not
    take exponential time, equal calls are one object, and deep ones are printed in part.
    """

    function: str
    arguments: tuple[Size, ...]
    _hash: int

    def __new__(cls, function: str, arguments: tuple[Size, ...]) -> Call:
        key = function, arguments
        call = super().__new__(cls)
        vars(call).update(function=function, arguments=arguments, _hash=hash(key))
        return _calls.setdefault(key, call)

    def __hash__(self) -> int:
        return self._hash

    def __reduce__(self) -> tuple[Any, ...]:
        return Call, (self.function, self.arguments)

    @cached_property
    def symbols(self) -> frozenset[Symbol]:
        return symbols_in(self.arguments)

    @cached_property
    def bounds(self) -> tuple[float, float]:
        return _call_bounds(self)

    @cached_property
    def _text(self) -> str:
        inside = ", ".join(map(str, self.arguments))
        return f"{self.function}({inside if len(inside) <= 120 else '...'})"

    def __repr__(self) -> str:
        return self._text


_calls: weakref.WeakValueDictionary[tuple[str, tuple[Size, ...]], Call] = weakref.WeakValueDictionary()


Atom: TypeAlias = Symbol | Call
Monomial: TypeAlias = frozenset[tuple[Atom, int]]
Terms: TypeAlias = dict[Monomial, int]
_ONE: Monomial = frozenset()


@dataclass(frozen=True, repr=False)
class Expression:
    """A size that is not a plain integer. Arithmetic gives an `int` again whenever the symbols cancel."""

    terms: frozenset[tuple[Monomial, int]]

    @cached_property
    def symbols(self) -> frozenset[Symbol]:
        atoms = [atom for monomial, _ in self.terms for atom, _ in monomial]
        if len(atoms) == 1 and isinstance(atoms[0], Call):
            return atoms[0].symbols
        return frozenset().union(*([a] if isinstance(a, Symbol) else a.symbols for a in atoms))

    @cached_property
    def atom(self) -> Atom | None:
        """The one symbol or call that this is, if it is no more than that."""
        if len(self.terms) == 1:
            ((monomial, coefficient),) = self.terms
            if coefficient == 1 and len(monomial) == 1:
                ((atom, power),) = monomial
                return atom if power == 1 else None
        return None

    @cached_property
    def bounds(self) -> tuple[float, float]:
        low, high = 0.0, 0.0
        for monomial, coefficient in self.terms:
            term: tuple[float, float] = (coefficient, coefficient)
            for atom, power in monomial:
                ends = atom.bounds if isinstance(atom, Call) else (-math.inf if atom.signed else 0, math.inf)
                for _ in range(power):
                    corners = [a * b if a and b else 0 for a in term for b in ends]
                    term = min(corners), max(corners)
            low, high = low + term[0], high + term[1]
        return low, high

    def _remembered(self, function: Callable[[Any, Any], Any], other: Size) -> Any:
        """The layers of a network do the same sums on the same few sizes, thousands of times."""
        if not _is_size(other):
            return NotImplemented
        results, key = (
            vars(self).setdefault("_results", {}),
            (function, other if isinstance(other, Expression) else other.__index__()),
        )
        if key not in results:
            results[key] = function(self, key[1])
        return results[key]

    def __add__(self, other: Size) -> Size:
        return self if other.__class__ is int and not other else self._remembered(Expression._sum, other)

    def __mul__(self, other: Size) -> Size:
        return self if other.__class__ is int and other == 1 else self._remembered(Expression._product, other)

    def _sum(self, other: Size) -> Size:
        terms = dict(self.terms)
        for monomial, coefficient in _terms(other).items():
            terms[monomial] = terms.get(monomial, 0) + coefficient
        return _size(terms)

    def _product(self, other: Size) -> Size:
        terms: Terms = {}
        for right, b in _terms(other).items():
            for left, a in self.terms:
                powers = dict(left)
                for atom, power in right:
                    powers[atom] = powers.get(atom, 0) + power
                monomial = frozenset(powers.items())
                terms[monomial] = terms.get(monomial, 0) + a * b
        return _size(terms)

    __radd__, __rmul__ = __add__, __mul__

    def __neg__(self) -> Size:
        return self * -1

    def __sub__(self, other: Size) -> Size:
        return self + -other if _is_size(other) else NotImplemented

    def __rsub__(self, other: Size) -> Size:
        return -self + other

    def __floordiv__(self, other: Size) -> Size:
        return floor_divide(self, other) if _is_size(other) else NotImplemented

    def __rfloordiv__(self, other: Size) -> Size:
        return floor_divide(other, self)

    def __mod__(self, other: Size) -> Size:
        return self - self // other * other if _is_size(other) else NotImplemented

    def __rmod__(self, other: Size) -> Size:
        return other - other // self * self

    def __ge__(self, other: Size) -> bool:
        return _is_natural(self - other)

    def __le__(self, other: Size) -> bool:
        return _is_natural(other - self)

    def __gt__(self, other: Size) -> bool:
        return not self <= other

    def __lt__(self, other: Size) -> bool:
        return not self >= other

    def __bool__(self) -> bool:
        return not same(self, 0)

    def __reduce__(self) -> tuple[Any, ...]:
        return Expression, (self.terms,)

    def __repr__(self) -> str:
        parts = []
        for monomial, coefficient in self.terms:
            factors = sorted(str(atom) for atom, power in monomial for _ in range(power))
            scale = [str(abs(coefficient))] * (abs(coefficient) != 1 or not factors)
            parts.append((not factors, coefficient < 0, "*".join(scale + factors)))
        return "".join("+-"[negative] + text for _, negative, text in sorted(parts)).removeprefix("+")


Size: TypeAlias = int | Expression
Shape: TypeAlias = tuple[Size, ...]


def _is_size(value: object) -> bool:
    return isinstance(value, Expression) or hasattr(value, "__index__")


def _terms(size: Size) -> Terms:
    return dict(size.terms) if isinstance(size, Expression) else {_ONE: size.__index__()}


def _size(terms: Terms) -> Size:
    kept = {monomial: coefficient for monomial, coefficient in terms.items() if coefficient}
    return Expression(frozenset(kept.items())) if kept.keys() - {_ONE} else kept.get(_ONE, 0)


def from_atom(atom: Atom) -> Expression:
    return Expression(frozenset({(frozenset({(atom, 1)}), 1)}))


def symbol(name: str) -> Expression:
    """The size called `name`. Every use of one name means one size."""
    return from_atom(Symbol(name))


def fresh_symbol(name: str = "?", signed: bool = False) -> Expression:
    """A size unrelated to any other, in this process or one that unpickles it."""
    return from_atom(Symbol(name, int.from_bytes(os.urandom(8)) | 1, signed))


def as_symbol(size: Size) -> Symbol | None:
    return size.atom if isinstance(size, Expression) and isinstance(size.atom, Symbol) else None


def symbols_in(sizes: Iterable[Size]) -> frozenset[Symbol]:
    return frozenset().union(*(size.symbols for size in sizes if isinstance(size, Expression)))


@overload
def product(sizes: Iterable[int]) -> int: ...
@overload
def product(sizes: Iterable[Size]) -> Size: ...
def product(sizes: Iterable[Size]) -> Size:
    total: Size = 1
    for size in sizes:
        total = total * size
    return total


def bounds(size: Size) -> tuple[float, float]:
    """An interval that holds the size whatever its symbols are."""
    return size.bounds if isinstance(size, Expression) else (size, size)


def _call_bounds(atom: Call) -> tuple[float, float]:
    lows, highs = zip(*map(bounds, atom.arguments), strict=True)
    match atom.function:
        case "min":
            return min(lows), min(highs)
        case "max":
            return max(lows), max(highs)
        case "if_zero":
            return min(lows[1:]), max(highs[1:])
        case "floor_divide" if isinstance(divisor := atom.arguments[1], int):
            low, high = (end if math.isinf(end) else end // divisor for end in (lows[0], highs[0]))
            return low, high
        case "floor_divide" if min(lows) < 0:
            return -math.inf, math.inf
    return 0, max(highs)


def substitute(size: Size, values: Mapping[Symbol, Size], memo: dict[Call, Size] | None = None) -> Size:
    """`size` with symbols replaced. Those missing from `values` stay. `memo` shares work between calls."""
    if not isinstance(size, Expression):
        return size
    if isinstance(size.atom, Symbol):
        return values.get(size.atom, size)
    memo = {} if memo is None else memo
    total: Size = 0
    for monomial, coefficient in size.terms:
        term: Size = coefficient
        for atom, power in monomial:
            if isinstance(atom, Symbol):
                value = values[atom] if atom in values else from_atom(atom)
            elif atom in memo:
                value = memo[atom]
            else:
                arguments = [substitute(argument, values, memo) for argument in atom.arguments]
                value = memo[atom] = _FUNCTIONS[atom.function](*arguments)
            for _ in range(power):
                term = term * value
        total = total + term
    return total


# Questions


class Facts:
    """What is known of sizes beyond their algebra. By default that is nothing; the compiler knows more."""

    def normalized(self, size: Size) -> Size:
        """One way of writing all sizes that are known to be equal."""
        return size

    def answer(self, size: Expression, is_equality: bool) -> bool:
        """Whether `size == 0`, or else whether `size >= 0`."""
        raise UnknownSize(size)

    def fixed(self, size: Expression) -> int:
        raise UnknownSize(size)

    def hint(self, size: Expression) -> int:
        raise UnknownSize(size)

    def broadcast(self, a: Size, b: Size) -> Size:
        """For two sizes of which either may turn out to be 1."""
        return a if isinstance(a, int) else b if isinstance(b, int) else _flat_call("broadcast", a, b)

    def recording(self, label: str) -> AbstractContextManager[None]:
        """In this block, conditions that cannot be decided are checked in each run, under this node's name."""
        return nullcontext()

    def stretch(self, size: Size, target: Size) -> None:
        """Take note that `size`, which is `target` or 1, is broadcast to it."""

    def require(self, condition: Any, message: tuple[Any, ...]) -> bool:
        """Have each run check a condition that cannot be decided yet. False if that is not possible now."""
        return False

    def assume(self, condition: Any, message: tuple[Any, ...]) -> bool:
        """Have each run check a condition that usually holds. False if the code must do without it."""
        raise UnknownSize(condition.violation)

    def require_divisor(self, size: Expression) -> None:
        """Take note that a size is divided by this one."""


_NO_FACTS = Facts()
_facts: ContextVar[Facts] = ContextVar("facts", default=_NO_FACTS)
known_facts = _facts.get


@contextmanager
def knowing(facts: Facts = _NO_FACTS) -> Iterator[None]:
    token = _facts.set(facts)
    try:
        yield
    finally:
        _facts.reset(token)


def hint(size: Size) -> int:
    """A typical value of `size`. A run may have any other, so it may steer speed but never meaning."""
    return _facts.get().hint(size) if isinstance(size, Expression) else size


def _is_natural(size: Size) -> bool:
    low, high = bounds(size)
    return low >= 0 or (high >= 0 and isinstance(size, Expression) and _facts.get().answer(size, is_equality=False))


def same(a: Size, b: Size) -> bool:
    """Whether two sizes have the same value."""
    if a == b:
        return True
    low, high = bounds(difference := a - b)
    return low <= 0 <= high and (not isinstance(difference, Expression) or _facts.get().answer(difference, True))


def may_be_same(a: Size, b: Size) -> bool:
    """For an importer's early complaints. Type rules use `require`, which also checks what cannot be decided yet."""
    low, high = bounds(a - b)
    return low <= 0 <= high


def may_be_natural(size: Size) -> bool:
    return bounds(size)[1] >= 0


def fixed(size: Size) -> int:
    """The size as an integer. For an open size, the code is then good for one value only."""
    return _facts.get().fixed(size) if isinstance(size, Expression) else size


# Functions


def floor_divide(a: Size, b: Size) -> Size:
    if b == 0:
        raise ShapeError(f"the size {a} is divided by zero")
    if not isinstance(a, Expression) and not isinstance(b, Expression):
        return a // b
    if isinstance(b, Expression):
        _facts.get().require_divisor(b)
        quotient = exact_quotient(a, b)
        return from_atom(Call("floor_divide", (a, b))) if quotient is None else quotient
    assert isinstance(a, Expression)
    return a._remembered(_divided_by_number, b)


def _divided_by_number(a: Size, b: int) -> Size:
    if b < 0:
        return floor_divide(-a, -b)
    # Whole multiples of b leave the call, so that equal sizes are more often written alike.
    whole = _size({monomial: coefficient // b for monomial, coefficient in _terms(a).items()})
    rest = a - whole * b
    if not isinstance(rest, Expression):
        return whole
    common = math.gcd(b, *(coefficient for monomial, coefficient in rest.terms if monomial))
    rest, b = _size({monomial: coefficient // common for monomial, coefficient in rest.terms}), b // common
    offset = _terms(rest).get(_ONE, 0)
    inner = rest - offset
    if isinstance(inner, Expression) and isinstance(inner.atom, Call) and inner.atom.function == "floor_divide":
        numerator, divisor = inner.atom.arguments
        if isinstance(divisor, int):
            return whole + floor_divide(numerator + offset * divisor, divisor * b)
    return whole + from_atom(Call("floor_divide", (rest, b)))


def exact_quotient(a: Size, b: Size) -> Size | None:
    """`a / b` if the algebra shows that it is whole."""
    if b == 0:
        return None
    if isinstance(a, Expression):
        return a._remembered(_long_division, b)
    if isinstance(b, Expression):
        return None if a else 0
    return None if a % b else a // b


def _long_division(a: Size, b: Size) -> Size | None:
    divisor = _terms(b)
    atoms = list({atom for monomial in (*divisor, *_terms(a)) for atom, _ in monomial})

    def order(monomial: Monomial) -> list[int]:
        powers = dict(monomial)
        return [powers.get(atom, 0) for atom in atoms]

    leading = max(divisor, key=order)
    quotient: Size = 0
    while a != 0:
        terms = _terms(a)
        top = max(terms, key=order)
        powers = [p - q for p, q in zip(order(top), order(leading), strict=True)]
        if min(powers, default=0) < 0 or terms[top] % divisor[leading]:
            return None
        monomial = frozenset((atom, power) for atom, power in zip(atoms, powers, strict=True) if power)
        step = _size({monomial: terms[top] // divisor[leading]})
        quotient, a = quotient + step, a - step * b
    return quotient


@overload
def ceil_divide(a: int, b: int) -> int: ...
@overload
def ceil_divide(a: Size, b: Size) -> Size: ...
def ceil_divide(a: Size, b: Size) -> Size:
    """For positive `b`."""
    return (a + b - 1) // b


@lru_cache(maxsize=256)
def _flat_call(function: str, *sizes: Size) -> Expression:
    """A call of a function that ignores order, repeats and nesting."""
    arguments: set[Size] = set()
    for size in sizes:
        atom = size.atom if isinstance(size, Expression) else None
        arguments.update(atom.arguments if isinstance(atom, Call) and atom.function == function else [size])
    return from_atom(Call(function, tuple(sorted(arguments, key=hash))))


# No real axis is this long: exporters write such numbers to mean "to the end".
_ENDLESS = 2**62


def smaller(a: Size, b: Size) -> Size:
    if isinstance(a, Expression) != isinstance(b, Expression):
        number, other = (b, a) if isinstance(a, Expression) else (a, b)
        if number >= _ENDLESS or number <= -_ENDLESS:
            return other if number > 0 else number
    low, high = bounds(b - a)
    return a if low >= 0 else b if high <= 0 else _flat_call("min", a, b)


def larger(a: Size, b: Size) -> Size:
    if isinstance(a, Expression) != isinstance(b, Expression):
        number, other = (b, a) if isinstance(a, Expression) else (a, b)
        if number >= _ENDLESS or number <= -_ENDLESS:
            return number if number > 0 else other
    low, high = bounds(b - a)
    return b if low >= 0 else a if high <= 0 else _flat_call("max", a, b)


def if_zero(test: Size, then: Size, otherwise: Size) -> Size:
    if then == otherwise or (then == 0 and otherwise == test):
        return otherwise
    low, high = bounds(test)
    if low > 0 or high < 0:
        return otherwise
    return then if low == high else from_atom(Call("if_zero", (test, then, otherwise)))


def broadcast_size(a: Size, b: Size) -> Size:
    """The size that NumPy's broadcasting makes of two."""
    if a == b or b == 1:
        return a
    if a == 1:
        return b
    for whole, part in ((a, b), (b, a)):
        atom = whole.atom if isinstance(whole, Expression) else None
        if isinstance(atom, Call) and atom.function == "broadcast" and part in atom.arguments:
            return whole
    if isinstance(a, Expression) or isinstance(b, Expression):
        return _facts.get().broadcast(a, b)
    raise ShapeError(f"sizes {a} and {b} do not broadcast")


def _folded(function: Callable[[Size, Size], Size]) -> Callable[..., Size]:
    def fold(first: Size, *others: Size) -> Size:
        for other in others:
            first = function(first, other)
        return first

    return fold


_FUNCTIONS: dict[str, Callable[..., Size]] = {
    "floor_divide": floor_divide,
    "min": _folded(smaller),
    "max": _folded(larger),
    "broadcast": _folded(broadcast_size),
    "if_zero": if_zero,
}
