"""The steps of a plan that are no kernels: checks, control flow, and the points at which sizes become known.

A plan is a flat list, in which these nest like brackets:

    If ... Else ... EndIf
    Repeat ... Trip ... Next
"""

from __future__ import annotations

from dataclasses import dataclass, field
from typing import Any

from ferrule.ir import Size, Type
from ferrule.ir.constraints import Check
from ferrule.ir.sizes import Symbol
from ferrule.lower.views import Address


@dataclass(frozen=True, eq=False)
class Register:
    """A value that Python holds: an input, an output, or a host call's result. An array has an address too."""

    type: Type
    address: Address | None = None


@dataclass(frozen=True)
class Marker:
    @property
    def reveals(self) -> tuple[Symbol, ...]:
        """The symbols that have values from here to the end of the enclosing body."""
        return ()


@dataclass(frozen=True)
class Require(Marker):
    """The checks of the enclosing body. Each is made as soon as its symbols have values."""

    checks: list[Check]


@dataclass(frozen=True)
class Read(Marker):
    """Gives each symbol the next int64 from `source`."""

    source: Address
    symbols: tuple[Symbol, ...]

    @property
    def reveals(self) -> tuple[Symbol, ...]:
        return self.symbols


@dataclass(frozen=True)
class CallHost(Marker):
    """Has Python run a graph. The shapes of its results give values to `symbols`."""

    kind: str
    label: str
    graph: Any = field(repr=False)
    arguments: tuple[Register, ...]
    results: tuple[Register, ...]
    symbols: tuple[Symbol, ...]

    @property
    def reveals(self) -> tuple[Symbol, ...]:
        return self.symbols


@dataclass(frozen=True)
class If(Marker):
    condition: Size


@dataclass(frozen=True)
class Assign(Marker):
    """Ends a branch. It says what the symbols of the `EndIf` are, and which of its buffers each alias is."""

    sizes: tuple[tuple[Symbol, Size], ...]
    aliases: tuple[tuple[Address, Address], ...]


@dataclass(frozen=True)
class Else(Marker):
    pass


@dataclass(frozen=True)
class EndIf(Marker):
    symbols: tuple[Symbol, ...]

    @property
    def reveals(self) -> tuple[Symbol, ...]:
        return self.symbols


@dataclass(frozen=True)
class Repeat(Marker):
    """Skips the loop unless `trips` is positive. What comes before its `Trip` runs once. It fills `results`."""

    trips: Size
    results: tuple[Address, ...]


@dataclass(frozen=True)
class Trip(Marker):
    """`number` counts from 0."""

    number: Symbol

    @property
    def reveals(self) -> tuple[Symbol, ...]:
        return (self.number,)


@dataclass(frozen=True)
class Grow(Marker):
    """Makes room for `count` elements in a buffer whose final size is not known, and keeps those that it has."""

    address: Address
    count: Size


@dataclass(frozen=True)
class Next(Marker):
    """Goes back to the `Trip` if trips remain and `again` is not 0. `done` is then the number of trips made."""

    again: Size = 1
    done: Symbol | None = None

    @property
    def reveals(self) -> tuple[Symbol, ...]:
        return () if self.done is None else (self.done,)
