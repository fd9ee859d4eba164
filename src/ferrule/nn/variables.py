"""Weights, and the trace that collects them while a model's function builds its graph."""

from __future__ import annotations

import zlib
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass, field
from typing import Protocol

import numpy as np
from numpy.typing import ArrayLike

from ferrule.errors import ShapeError
from ferrule.ir import Array, Output, Parameter, parameter
from ferrule.ir.types import type_of
from ferrule.ops.sources import Constant

Initializer = Callable[[tuple[int, ...], int, int, np.random.Generator], Array]


class Keeper(Protocol):
    """A training step, whose program holds newer values than its variables do."""

    def _hand_back(self) -> None: ...

    def _release(self) -> None: ...


class Variable:
    """An array that training may change. Call it inside a model for its graph value."""

    def __init__(self, value: ArrayLike, trainable: bool = True, name: str = "variable") -> None:
        self.trainable, self.name = trainable, name
        self._value = read_only(np.array(value, np.float32, order="C"))
        self._keeper: Keeper | None = None

    @property
    def value(self) -> Array:
        """Read-only, since a compiled step would miss an edit. Assign a whole array instead."""
        if self._keeper is not None:
            self._keeper._hand_back()
        return self._value

    @value.setter
    def value(self, value: ArrayLike) -> None:
        array = np.array(value, self._value.dtype, order="C")
        if array.shape != self._value.shape:
            raise ShapeError(f"{self!r} cannot take a value of the shape {list(array.shape)}; reshape or transpose it")
        if self._keeper is not None:
            self._keeper._release()
        self._value = read_only(array)

    def __call__(self) -> Output:
        return current_trace().read(self)

    def __getstate__(self) -> dict[str, object]:
        return vars(self) | {"_value": self.value, "_keeper": None}

    def __repr__(self) -> str:
        return f"<Variable {self.name}: {type_of(self._value)}>"


def read_only(array: Array) -> Array:
    array.flags.writeable = False
    return array


@dataclass
class Trace:
    """What one call of a model's function has used."""

    training: bool = False
    seed: int | None = None
    # The input that stands for each variable, given its name. Without it variables become constants.
    label: Callable[[Variable], str] | None = None
    values: dict[Variable, Output] = field(default_factory=dict)
    # New values that do not come from a gradient: running statistics.
    updates: dict[Variable, Output] = field(default_factory=dict)
    # Whether any code that does not know about padded graph batches has seen their vertices or edges.
    exact: bool = False
    fixed_batch: int | None = None
    key: Output = field(default_factory=lambda: parameter("step.key", np.uint64, ()))
    keys_drawn: int = 0

    def read(self, variable: Variable) -> Output:
        if variable not in self.values:
            array = variable.value
            op = Constant(array) if self.label is None else Parameter(self.label(variable), type_of(array), array)
            self.values[variable] = op()
        return self.values[variable]

    def generator(self, name: str) -> np.random.Generator:
        """For the first value of the next variable."""
        place = [len(self.values), zlib.crc32(name.encode())]
        return np.random.default_rng(None if self.seed is None else [self.seed, *place])

    def new_key(self) -> Output:
        self.keys_drawn += 1
        return self.key ^ np.random.SeedSequence(self.keys_drawn).generate_state(1, np.uint64)[0]


_trace: ContextVar[Trace | None] = ContextVar("trace", default=None)


def current_trace() -> Trace:
    return _trace.get() or Trace()


@contextmanager
def tracing(trace: Trace) -> Iterator[Trace]:
    token = _trace.set(trace)
    try:
        yield trace
    finally:
        _trace.reset(token)


def is_training() -> bool:
    """Whether the graph being built is a training step's."""
    return current_trace().training
