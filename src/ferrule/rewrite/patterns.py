"""Patterns: small trees that are matched from a value towards the inputs of a graph."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import TypeAlias

from ferrule.errors import GraphError
from ferrule.ir import Op, Output
from ferrule.ops.elementwise import FUNCTIONS, Elementwise
from ferrule.ops.known import constant_scalar
from ferrule.ops.sources import Constant

Bindings: TypeAlias = dict[str, Output]
# A class of op, or the name of an elementwise function.
Kind: TypeAlias = type[Op] | str


def is_kind(op: Op, kind: Kind) -> bool:
    return isinstance(op, Elementwise) and op.function == kind if isinstance(kind, str) else isinstance(op, kind)


def _operator(function: str, swapped: bool = False) -> Callable[[Pattern, Pattern | float], Pattern]:
    return lambda self, other: of(function, other, self) if swapped else of(function, self, other)


class Pattern:
    """Fits some values. `+`, `-`, `*`, `/` and `**` combine patterns, and a number fits a constant of that value."""

    def matches(self, value: Output, bound: Bindings) -> Iterator[Bindings]:
        """Each way in which `value` fits, as `bound` with this pattern's names added."""
        yield bound

    def may_match(self, op: Op) -> bool:
        """Judged by the kind of `op` alone, so that rules can be indexed by it."""
        return True

    def names(self) -> set[str]:
        return set()

    def named(self, name: str) -> Pattern:
        """Bind the value to `name`. A name that is used twice must be the same value both times."""
        return _Named(self, name)

    def where(self, condition: Callable[[Output], object]) -> Pattern:
        """Fit only values for which `condition` is true."""
        return _Conditional(self, condition)

    __add__, __radd__ = _operator("add"), _operator("add", True)
    __sub__, __rsub__ = _operator("subtract"), _operator("subtract", True)
    __mul__, __rmul__ = _operator("multiply"), _operator("multiply", True)
    __truediv__, __rtruediv__ = _operator("divide"), _operator("divide", True)
    __pow__ = _operator("power")


@dataclass(frozen=True)
class _Wrapper(Pattern):
    inner: Pattern

    def may_match(self, op: Op) -> bool:
        return self.inner.may_match(op)

    def names(self) -> set[str]:
        return self.inner.names()


@dataclass(frozen=True)
class _Named(_Wrapper):
    name: str

    def matches(self, value: Output, bound: Bindings) -> Iterator[Bindings]:
        if self.name not in bound:
            return self.inner.matches(value, {**bound, self.name: value})
        return self.inner.matches(value, bound) if bound[self.name] == value else iter(())

    def names(self) -> set[str]:
        return {self.name} | self.inner.names()


@dataclass(frozen=True)
class _Conditional(_Wrapper):
    condition: Callable[[Output], object]

    def matches(self, value: Output, bound: Bindings) -> Iterator[Bindings]:
        return (found for found in self.inner.matches(value, bound) if self.condition(value))


@dataclass(frozen=True)
class _Applied(Pattern):
    kind: Kind
    inputs: tuple[Pattern, ...]

    def matches(self, value: Output, bound: Bindings) -> Iterator[Bindings]:
        node = value.node
        if not is_kind(node.op, self.kind):
            return
        if not self.inputs:
            yield bound
        elif len(node.sources) == len(self.inputs):
            yield from self._match_inputs(node.sources, 0, bound)
            if node.op.commutative and node.sources[0] != node.sources[1]:
                yield from self._match_inputs(node.sources[::-1], 0, bound)

    def _match_inputs(self, values: Sequence[Output], index: int, bound: Bindings) -> Iterator[Bindings]:
        for found in self.inputs[index].matches(values[index], bound):
            if index + 1 == len(values):
                yield found
            else:
                yield from self._match_inputs(values, index + 1, found)

    def may_match(self, op: Op) -> bool:
        return is_kind(op, self.kind)

    def names(self) -> set[str]:
        return {name for pattern in self.inputs for name in pattern.names()}


@dataclass(frozen=True)
class _Either(Pattern):
    options: tuple[Pattern, ...]

    def matches(self, value: Output, bound: Bindings) -> Iterator[Bindings]:
        for option in self.options:
            yield from option.matches(value, bound)

    def may_match(self, op: Op) -> bool:
        return any(option.may_match(op) for option in self.options)

    def names(self) -> set[str]:
        return {name for option in self.options for name in option.names()}


def as_pattern(given: Pattern | float) -> Pattern:
    if isinstance(given, Pattern):
        return given
    if not isinstance(given, int | float):
        raise GraphError(f"{given!r} is not a pattern; make one with anything(), constant(), of() or either()")
    return constant().where(lambda value: constant_scalar(value) == given)


def anything(name: str | None = None) -> Pattern:
    """Any value."""
    return Pattern() if name is None else Pattern().named(name)


def constant(name: str | None = None) -> Pattern:
    """A stored tensor. Its array is `value.op.value`."""
    return of(Constant) if name is None else of(Constant).named(name)


def of(kind: Kind, *inputs: Pattern | float) -> Pattern:
    """A result of an op of this class, or of the elementwise function of this name.

    With no `inputs` it may have any. The inputs of a commutative op are tried in both orders.
    """
    if not (kind in FUNCTIONS if isinstance(kind, str) else isinstance(kind, type) and issubclass(kind, Op)):
        raise GraphError(f"{kind!r} is neither a class of op nor one of the functions {', '.join(sorted(FUNCTIONS))}")
    return _Applied(kind, tuple(map(as_pattern, inputs)))


def either(*options: Pattern | float) -> Pattern:
    """Whatever one of `options` fits. They are tried in order."""
    return _Either(tuple(map(as_pattern, options)))
