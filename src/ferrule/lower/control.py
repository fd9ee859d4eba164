"""The ops with which the compiler spells a whole model, control flow and all. No file holds them."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any, ClassVar, Literal

import numpy as np

from ferrule.ir import Graph, Op, Output, Size, TensorType, Type
from ferrule.ir.constraints import Constraints
from ferrule.ir.sizes import Symbol

# The result of a node that is there only for the sizes that it reveals.
NOTHING = TensorType(np.dtype(np.uint8), (0,))


@dataclass(eq=False)
class Region:
    """A graph that is ready for a device, with what must be checked of its sizes. It may mention outer symbols."""

    # Its outputs are `count` results, then one of each node that reveals a size, in the order in which they must run.
    graph: Graph
    count: int
    constraints: Constraints

    @property
    def results(self) -> list[Output]:
        return self.graph.output_values[: self.count]

    def nested(self) -> list[Region]:
        """This region and all inside it."""
        inner = [region for node in self.graph.nodes() for region in getattr(node.op, "bodies", ())]
        return [self, *(each for region in inner for each in region.nested())]


@dataclass(frozen=True, eq=False)
class Boundary(Op):
    """No rewrite looks across it. It needs values for the symbols `mentions`, and gives some to `reveals`."""

    types: tuple[Type, ...] = field(repr=False)
    reveals: tuple[Symbol, ...] = field(repr=False)
    mentions: frozenset[Symbol] = field(repr=False)
    opaque: ClassVar[bool] = True
    pure: ClassVar[bool] = False
    __eq__, __hash__ = object.__eq__, object.__hash__

    def infer(self, *inputs: Type) -> tuple[Type, ...]:
        return self.types

    def revealed(self, types: Sequence[Type]) -> frozenset[Symbol]:
        return frozenset(self.reveals)

    @property
    def symbols(self) -> frozenset[Symbol]:
        return self.mentions


@dataclass(frozen=True, eq=False)
class ReadSizes(Boundary):
    """Reveals the elements of a small int64 tensor."""


@dataclass(frozen=True, eq=False)
class Branch(Boundary):
    """An `If` in native code. Inputs: the condition, then what both bodies take."""

    bodies: tuple[Region, Region] = field(repr=False)


@dataclass(frozen=True, eq=False)
class Iterate(Boundary):
    """A `Loop` in native code. Inputs: a condition, `carried` first values, then values that stay the same.

    The body takes all but the condition, and returns the next condition, the next carried values and values to
    collect. If nothing is revealed, the condition is always true. Else the number of trips that were made is.
    """

    bodies: tuple[Region] = field(repr=False)
    carried: int
    most_trips: Size
    trip: Symbol


@dataclass(frozen=True, eq=False)
class HostCall(Boundary):
    """Leaves native code to run a closed graph.

    By `kind`, NumPy computes its one op; that op has no input, like a source of random keys; Python drives the
    regions of its one op; or the graph is compiled once it is reached.
    """

    graph: Any = field(repr=False)
    kind: Literal["numpy", "source", "control", "late"]
    label: str

    @property
    def name(self) -> str:
        return self.label
