"""Recurrent layers and attention, on [batch, steps, features] or on sequences of differing lengths."""

from __future__ import annotations

import math
from dataclasses import dataclass
from typing import Any

from ferrule import ops
from ferrule.ir import Output
from ferrule.nn import activations
from ferrule.nn.activations import Activation, activated
from ferrule.nn.graphs import Sequences, rows_of, with_rows
from ferrule.nn.initializers import InitializerLike
from ferrule.nn.layers import Dense, positive
from ferrule.nn.module import Module
from ferrule.ops.checks import require
from ferrule.ops.elementwise import at_least_float32
from ferrule.ops.recurrence import Cell, recur

# Far below any score, but finite, so that an empty sequence gives no NaN.
MASKED = -1e30


def _steps(x: Any, layer: Module) -> Output:
    rows = at_least_float32(rows_of(x))
    require(rows.rank == 3, f"{type(layer).__name__} takes [batch, steps, features], not {rows.type}")
    return rows


def _gates(x: Output, count: int) -> list[Output]:
    return ops.split(x, -1, [x.shape[-1] // count] * count)


@dataclass(frozen=True)
class _PlainCell:
    activation: Activation

    def __call__(self, hidden: Output, entry: Output, weight: Output) -> list[Output]:
        return [activated(self.activation, hidden @ weight + entry)]


def _memory_cell(hidden: Output, memory: Output, entry: Output, weight: Output) -> list[Output]:
    admit, forget, candidate, emit = _gates(hidden @ weight + entry, 4)
    memory = ops.sigmoid(forget) * memory + ops.sigmoid(admit) * ops.tanh(candidate)
    return [ops.sigmoid(emit) * ops.tanh(memory), memory]


def _gated_cell(hidden: Output, entry: Output, weight: Output, bias: Output) -> list[Output]:
    entries, recalled = _gates(entry, 3), _gates(hidden @ weight + bias, 3)
    reset, update = (ops.sigmoid(entries[gate] + recalled[gate]) for gate in range(2))
    return [(1 - update) * ops.tanh(entries[2] + reset * recalled[2]) + update * hidden]


class _Recurrent(Module):
    def __init__(self, width: int, *, last: bool = False, initializer: InitializerLike = "glorot_uniform") -> None:
        self.width, self.last = positive(width, f"the width of {type(self).__name__}"), last
        self.initializer = initializer

    def _sweep(self, x: Any, cell: Cell, gates: int, states: int, *unchanging: Output) -> Any:
        rows, wide = _steps(x, self), gates * self.width
        batch, steps, features = rows.shape
        inward = self.variable("weight", (features, wide), self.initializer, fans=(features, self.width))
        around = self.variable("recurrent_weight", (self.width, wide), self.initializer, fans=(self.width, self.width))
        entries = ops.move_axis(rows, 1, 0) @ inward + self.variable("bias", [wide], "zeros")
        first = [ops.full((batch, self.width), 0, rows.dtype)] * states
        history = recur(cell, first, [entries], [around, *unchanging])[0]
        if not self.last:
            return with_rows(x, ops.move_axis(ops.narrow(history, 0, 1, steps), 0, 1))
        if isinstance(x, Sequences):
            return ops.gather(history, [x.lengths, ops.iota(batch)])
        return ops.squeeze(ops.narrow(history, 0, steps, 1), 0)


class RNN(_Recurrent):
    """The hidden state after every step, or only the `last`. It starts at zero."""

    def __init__(
        self,
        width: int,
        activation: Activation = activations.tanh,
        *,
        last: bool = False,
        initializer: InitializerLike = "glorot_uniform",
    ) -> None:
        super().__init__(width, last=last, initializer=initializer)
        self.activation = activation

    def __call__(self, x: Any) -> Any:
        return self._sweep(x, _PlainCell(self.activation), 1, 1)


class LSTM(_Recurrent):
    """Like `RNN`. The gates lie in the order input, forget, candidate, output."""

    def __call__(self, x: Any) -> Any:
        return self._sweep(x, _memory_cell, 4, 2)


class GRU(_Recurrent):
    """Like `RNN`. The gates lie in the order reset, update, candidate, and the reset follows the product."""

    def __call__(self, x: Any) -> Any:
        return self._sweep(x, _gated_cell, 3, 1, self.variable("recurrent_bias", [3 * self.width], "zeros"))


class Attention(Module):
    """Multi-head attention of `x` to itself, or to a `context`. The padding of sequences is masked."""

    def __init__(self, width: int, heads: int = 1, *, causal: bool = False) -> None:
        self.query, self.key, self.value, self.output = (Dense(width) for _ in range(4))
        require(width % positive(heads, "heads") == 0, f"{heads} heads do not divide the width {width}")
        self.heads, self.causal = heads, causal

    def __call__(self, x: Any, context: Any = None) -> Any:
        context, width = x if context is None else context, self.output.width
        own, other, depth = _steps(x, self), _steps(context, self), width // self.heads
        queries, keys, values = (
            ops.move_axis(ops.reshape(layer(rows), (*rows.shape[:2], self.heads, depth)), 2, 1)
            for layer, rows in ((self.query, own), (self.key, other), (self.value, other))
        )
        places, allowed = ops.iota(other.shape[1]), None
        if self.causal:
            allowed = ops.less_equal(places, ops.iota(own.shape[1])[:, None])
        if isinstance(context, Sequences):
            inside = ops.less(places, context.lengths[:, None, None, None])
            allowed = inside if allowed is None else allowed & inside
        mask = None if allowed is None else ops.where(allowed, ops.constant(0, own.dtype), MASKED)
        mixed = ops.attention(queries, keys, values, 1 / math.sqrt(depth), mask)
        return with_rows(x, self.output(ops.reshape(ops.move_axis(mixed, 1, 2), (*own.shape[:2], width))))
