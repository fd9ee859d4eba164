"""A loop whose trip count and shapes are known beforehand, so that it runs without leaving machine code."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass

import numpy as np

from ferrule.ir import Array, Graph, Node, Op, Output, Parameter, Result, Size, TensorType
from ferrule.ir.graph import bind_symbols
from ferrule.ir.sizes import Symbol, fresh_symbol
from ferrule.ops.checks import common_size, require
from ferrule.ops.composite import traced

Cell = Callable[..., Sequence[Output]]


@dataclass(frozen=True)
class Recurrence(Op):
    """Inputs: `states` first states, `sequences` tensors with an entry for each trip, then unchanging values.

    `cell(*states, *entries, *unchanging)` builds the next states from primitive ops. It must be hashable and pickle,
    and no pass sees what it builds. Each result is one state's history, [trips + 1, ...], first state included.
    """

    cell: Cell
    states: int
    sequences: int

    def infer(self, *types: TensorType) -> tuple[TensorType, ...]:
        states, sequences = types[: self.states], types[self.states : self.states + self.sequences]
        require(len(sequences) > 0 and all(x.rank for x in sequences), "it needs a sequence to count trips by")
        trips = sequences[0].shape[0]
        for other in sequences:
            trips = common_size(trips, other.shape[0], "the sequences differ in length")
        entries = [TensorType(x.dtype, x.shape[1:]) for x in sequences]
        inputs = [Parameter("", type)() for type in (*states, *entries, *types[self.states + self.sequences :])]
        for old, new in zip(states, self.cell(*inputs), strict=True):
            require((old.dtype, old.rank) == (new.dtype, new.rank), f"the state {old} becomes {new.type}")
            for before, after in zip(old.shape, new.shape, strict=True):
                common_size(before, after, "a state changes size between trips")
        return tuple(TensorType(x.dtype, (trips + 1, *x.shape)) for x in states)

    def evaluate(self, *arrays: Array) -> tuple[Array, ...]:
        history = [list(arrays[: self.states])]
        step = None
        for trip in range(len(arrays[self.states])):
            entries = [x[trip, ...] for x in arrays[self.states : self.states + self.sequences]]
            arguments = [*history[-1], *entries, *arrays[self.states + self.sequences :]]
            step = step or traced(self.cell, arguments)
            history.append(step(*arguments))
        return tuple(map(np.stack, zip(*history, strict=True)))


@dataclass(frozen=True)
class GraphCell:
    """A cell that builds a copy of a graph on its arguments."""

    graph: Graph

    def __call__(self, *arguments: Output) -> list[Output]:
        values = dict(zip(self.graph.inputs.values(), arguments, strict=True))
        sizes: dict[Symbol, Size] = {}
        for parameter, argument in values.items():
            bind_symbols(parameter.type, argument.type, sizes)
        for node in self.graph.nodes():
            if not isinstance(node.op, Parameter | Result):
                copy = Node(node.op.with_sizes(sizes), [values[source] for source in node.sources])
                values.update(zip(node.outputs, copy.outputs, strict=True))
        return [values[value] for value in self.graph.output_values]


def cell_parameters(types: Iterable[TensorType]) -> list[Output]:
    """Inputs for a `GraphCell`. Their sizes are plain symbols, shared wherever the given sizes are written alike."""
    symbols: dict[Size, Size] = {}
    parameters = []
    for number, type in enumerate(types):
        shape = [size if isinstance(size, int) else symbols.setdefault(size, fresh_symbol()) for size in type.shape]
        parameters.append(Parameter(str(number), TensorType(type.dtype, tuple(shape)))())
    return parameters


def recur(
    cell: Cell, states: Sequence[Output], sequences: Sequence[Output], unchanging: Sequence[Output] = ()
) -> list[Output]:
    return Node(Recurrence(cell, len(states), len(sequences)), [*states, *sequences, *unchanging]).outputs
