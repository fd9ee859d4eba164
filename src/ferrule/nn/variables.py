"""Weights, and the trace that collects them while a model's function builds its graph."""

from __future__ import annotations

import zlib
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass, field
from typing import Protocol

import numpy as np
from numpy.typing import ArrayLike

from ferrule.errors import ShapeError
from ferrule.ir import Array, Output, Parameter, Size, parameter
from ferrule.ir.sizes import Expression, Symbol, substitute, symbols_in
from ferrule.ir.types import type_of
from ferrule.ops.sources import Constant

Initializer = Callable[[tuple[int, ...], int, int, np.random.Generator], Array]


class Keeper(Protocol):
    """A training step, whose program holds newer values than its variables do."""

    def hand_back(self) -> None: ...

    def release(self) -> None: ...


class Variable:
    """An array that training may change. Call it inside a model for its graph value.

    If it is `sparse`, a step leaves alone each row whose gradient is zero, and that row's optimizer state.
    """

    sparse = False

    def __init__(self, value: ArrayLike, trainable: bool = True, name: str = "variable", *, copy: bool = True) -> None:
        self.trainable, self.name = trainable, name
        self._value = read_only((np.array if copy else np.asarray)(value, np.float32, order="C").view())
        self.keeper: Keeper | None = None

    @property
    def value(self) -> Array:
        """Read-only, since a compiled step would miss an edit. Assign a whole array instead."""
        if self.keeper is not None:
            self.keeper.hand_back()
        return self._value

    @value.setter
    def value(self, value: ArrayLike) -> None:
        array = np.array(value, self._value.dtype, order="C")
        if array.shape != self._value.shape:
            raise ShapeError(f"{self!r} cannot take a value of the shape {list(array.shape)}; reshape or transpose it")
        if self.keeper is not None:
            self.keeper.release()
        self._value = read_only(array)

    @property
    def shape(self) -> tuple[int, ...]:
        return self._value.shape

    def receive(self, array: Array) -> None:
        """For its keeper: take the newest value, which nobody else holds."""
        self._value = read_only(array)

    def __call__(self) -> Output:
        return current_trace().read(self)

    def __getstate__(self) -> dict[str, object]:
        return vars(self) | {"_value": self.value, "keeper": None}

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
    # Whether variables become inputs, and not constants.
    as_inputs: bool = False
    values: dict[Variable, Output] = field(default_factory=dict)
    # New values that do not come from a gradient: running statistics.
    updates: dict[Variable, Output] = field(default_factory=dict)
    # Whether any code that does not know about padded graph batches has seen their vertices or edges.
    exact: bool = False
    fixed_batch: int | None = None
    key: Output = field(default_factory=lambda: parameter("step.key", np.uint64, ()))
    keys_drawn: int = 0
    # Under MPI: the sum of a value over all ranks, to which a rank without samples adds nothing.
    total: Callable[[Output], Output] | None = None
    # The first batch's value of each size that is tried as open, and those of them that must not vary.
    examples: Mapping[Symbol, int] = field(default_factory=dict)
    settled: set[Symbol] = field(default_factory=set)

    def again(self, examples: Mapping[Symbol, int] | None = None) -> Trace:
        """An empty trace with the same settings."""
        return Trace(self.training, self.seed, self.as_inputs, total=self.total, examples=examples or {})

    def settle(self, size: Size) -> Size:
        """A size that must be the same in every batch, as a number if the first batch gives it."""
        self.settled |= symbols_in([size])
        return substitute(size, self.examples) if isinstance(size, Expression) else size

    def read(self, variable: Variable) -> Output:
        if variable not in self.values:
            array = variable.value
            op = Parameter(f"variable {len(self.values)}", type_of(array), array) if self.as_inputs else Constant(array)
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
