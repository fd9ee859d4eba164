"""Ops whose result sizes are learnt by running them: deferred ops, host ops and control flow."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any, ClassVar

import numpy as np

from ferrule.errors import ShapeError
from ferrule.ir import Graph, Op, Output, TensorType, Type
from ferrule.ir.types import renew_symbols

# Runs one region of an op: given which, and its inputs in order, it returns its outputs in order.
RegionRunner = Callable[[int, Sequence[Any]], Sequence[Any]]


@dataclass(frozen=True)
class Opaque(Op):
    """`types` is what is promised of the results. Its fixed sizes must hold; its symbols stand for "any size"."""

    types: tuple[Type, ...] = field(repr=False)
    opaque: ClassVar[bool] = True

    def infer(self, *inputs: Type) -> tuple[Type, ...]:
        return tuple(map(renew_symbols, self.types))


@dataclass(frozen=True)
class Deferred(Opaque):
    """Ops that cannot be chosen until a rank, a size or the values of an input are known.

    The compiler calls `expand(*inputs)` again as it learns more; it raises `Undecided` until it has enough.
    `expand` must pickle. `deciding` lists the inputs whose values it is known to wait for.
    """

    label: str
    expand: Callable[..., Sequence[Output]] = field(repr=False)
    deciding: tuple[int, ...] = ()

    @property
    def name(self) -> str:
        return self.label

    def is_relevant_to_shapes(self, index: int) -> bool:
        return index in self.deciding


@dataclass(frozen=True)
class Host(Opaque):
    """Runs in Python between kernels. `function(*values)` returns a tuple of results, and must pickle."""

    label: str
    function: Callable[..., tuple[Any, ...]] = field(repr=False)

    @property
    def name(self) -> str:
        return self.label

    def evaluate(self, *values: Any) -> tuple[Any, ...]:
        return self.function(*values)


@dataclass(frozen=True)
class ImpureHost(Host):
    """A host op that gives another result each time, such as a source of random keys."""

    pure: ClassVar[bool] = False


@dataclass(frozen=True)
class Control(Opaque):
    """An op that owns graphs. A region is closed: all that it reads, sizes included, comes through its inputs."""

    regions: tuple[Graph, ...] = field(repr=False)
    pure: ClassVar[bool] = False

    def drive(self, run: RegionRunner, *values: Any) -> tuple[Any, ...]:
        raise NotImplementedError


def _scalar(value: Any, what: str) -> Any:
    if not isinstance(value, np.ndarray) or value.size != 1:
        raise ShapeError(f"{what} must hold one element, but has the shape {list(np.shape(value))}")
    return value.item()


@dataclass(frozen=True)
class If(Control):
    """Inputs: a condition, then what both regions take. Region 0 runs if it is true, else region 1."""

    def is_relevant_to_shapes(self, index: int) -> bool:
        return index == 0

    def drive(self, run: RegionRunner, condition: Any, *values: Any) -> tuple[Any, ...]:
        return tuple(run(0 if _scalar(condition, "the condition") else 1, values))


@dataclass(frozen=True)
class Loop(Control):
    """Inputs: the most trips, a condition, `carried` first values, then values that stay the same.

    The region takes the trip number, the condition, the carried values and the unchanging ones. It returns the next
    condition, the next carried values, and values to collect. The results are the last carried values, then each
    collected value stacked along a new first axis.
    """

    carried: int

    def is_relevant_to_shapes(self, index: int) -> bool:
        return index < 2

    def drive(self, run: RegionRunner, trips: Any, condition: Any, *values: Any) -> tuple[Any, ...]:
        state, unchanging = values[: self.carried], values[self.carried :]
        collected = []
        for trip in range(_scalar(trips, "the trip count")):
            if not _scalar(condition, "the condition"):
                break
            condition, *results = run(0, (np.array(trip, np.int64), condition, *state, *unchanging))
            state = tuple(results[: self.carried])
            collected.append(results[self.carried :])
        if not collected:
            return (*state, *map(_no_trips, self.types[self.carried :]))
        for column in zip(*collected, strict=True):
            if len(shapes := {value.shape for value in column}) > 1:
                raise ShapeError(f"a collected value changes shape between trips: {sorted(shapes)[:3]}")
        return (*state, *map(np.stack, zip(*collected, strict=True)))


def _no_trips(type: Type) -> Any:
    sizes = type.shape[1:] if isinstance(type, TensorType) else ()
    return np.zeros((0, *(size if isinstance(size, int) else 0 for size in sizes)), type.dtype or np.float32)
