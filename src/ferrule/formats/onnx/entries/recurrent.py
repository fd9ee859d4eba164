"""RNN, GRU and LSTM: one product for the inputs of all steps, then a compiled loop over a cell."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from typing import ClassVar

from ferrule import ops
from ferrule.formats.onnx.entries.common.named_activations import PARAMETERS, activate, activation_name
from ferrule.formats.onnx.entries.common.operands import MICROSOFT, unwrapped
from ferrule.formats.onnx.entries.quantized import dynamic_quantize_linear
from ferrule.formats.onnx.registry import onnx_op
from ferrule.ir import Output, Size
from ferrule.ir.types import INT32, INT64
from ferrule.ops.builders.arguments import one_of, require_rank, shaped
from ferrule.ops.checks import require
from ferrule.ops.elementwise import at_least_float32, relaxed_cast
from ferrule.ops.recurrence import recur


@dataclass(frozen=True)
class Activation:
    name: str
    parameters: tuple[tuple[str, float], ...]

    def __call__(self, x: Output) -> Output:
        return activate(x, self.name, **dict(self.parameters))


@dataclass(frozen=True)
class Cell:
    """One step of one direction. It is called with the states, the step's projected input, and its weights."""

    functions: tuple[Activation, ...]
    limit: float | None
    gates: ClassVar[int]

    def __call__(self, *values: Output) -> list[Output]:
        raise NotImplementedError

    def activate(self, which: int, x: Output) -> Output:
        return self.functions[which](x if self.limit is None else ops.clip(x, -self.limit, self.limit))

    def arrange(self, weights: Output, input_bias: Output, state_bias: Output) -> tuple[Output, list[Output]]:
        """The bias to add to the projected inputs, and the weights that each step takes."""
        return input_bias + state_bias, [weights]


def _product(x: Output, weights: Output, scale: Output | None = None) -> Output:
    """With a scale the weights are integers, and `x` is rounded to bytes."""
    if scale is None:
        return x @ weights
    codes, step, zero = dynamic_quantize_linear(x)
    return ops.cast((ops.cast(codes, INT32) - ops.cast(zero, INT32)) @ weights, x.dtype) * (scale * step)


def _parts(x: Output, count: int) -> list[Output]:
    return ops.split(x, -1, [x.shape[-1] // count] * count)


@dataclass(frozen=True)
class PlainCell(Cell):
    gates: ClassVar[int] = 1

    def __call__(self, *values: Output) -> list[Output]:
        hidden, entry, weights = values
        return [self.activate(0, hidden @ weights + entry)]


@dataclass(frozen=True)
class GatedCell(Cell):
    linear_before_reset: bool
    gates: ClassVar[int] = 3

    def arrange(self, weights: Output, input_bias: Output, state_bias: Output) -> tuple[Output, list[Output]]:
        if self.linear_before_reset:
            return input_bias, [weights, state_bias]
        size = weights.shape[0]
        return input_bias + state_bias, ops.split(weights, 1, [2 * size, size])

    def __call__(self, *values: Output) -> list[Output]:
        hidden, entry, weights, other = values
        entries = _parts(entry, 3)
        recalled = _parts(hidden @ weights + other, 3) if self.linear_before_reset else _parts(hidden @ weights, 2)
        update, reset = (self.activate(0, entries[gate] + recalled[gate]) for gate in range(2))
        kept = reset * recalled[2] if self.linear_before_reset else (reset * hidden) @ other
        return [(1 - update) * self.activate(1, kept + entries[2]) + update * hidden]


@dataclass(frozen=True)
class MemoryCell(Cell):
    input_forget: bool
    gates: ClassVar[int] = 4

    def __call__(self, *values: Output) -> list[Output]:
        hidden, memory, entry, weights, *rest = values
        scales, peepholes = (rest[:1], rest[1:]) if weights.dtype == INT32 else ([], rest)
        admit, emit, forget, candidate = _parts(_product(hidden, weights, *scales) + entry, 4)
        if peepholes:
            admit, forget = admit + peepholes[0] * memory, forget + peepholes[2] * memory
        admit = self.activate(0, admit)
        forget = 1 - admit if self.input_forget else self.activate(0, forget)
        memory = forget * memory + admit * self.activate(1, candidate)
        if peepholes:
            emit = emit + peepholes[1] * memory
        return [self.activate(0, emit) * self.functions[2](memory), memory]


def _backwards(direction: str) -> list[bool]:
    choices = {"forward": [False], "reverse": [True], "bidirectional": [False, True]}
    return choices[one_of("direction", direction, choices)]


def _functions(
    direction: str, defaults: Sequence[str], names: Sequence[str], alphas: Sequence[float], betas: Sequence[float]
) -> list[tuple[Activation, ...]]:
    """Each direction's activations. Only those that take an alpha or a beta use one up."""
    count, directions = len(defaults), len(_backwards(direction))
    names = [activation_name(name) for name in names or [*defaults] * directions]
    require(
        len(names) in (count * directions, count * 2), f"it needs {count * directions} activations, not {len(names)}"
    )
    parameters: list[list[tuple[str, float]]] = [[] for _ in names]
    for label, values in (("alpha", alphas), ("beta", betas)):
        # A plain RNN may list a value for each direction, used or not.
        padded = count == 1 and len(values) == len(names)
        takers = [index for index, name in enumerate(names) if padded or label in PARAMETERS[name]]
        for index, value in zip(takers, values, strict=False):
            parameters[index] += [(label, value)] * (label in PARAMETERS[names[index]])
    functions = [Activation(name, tuple(pairs)) for name, pairs in zip(names, parameters, strict=True)]
    return [tuple(functions[start : start + count]) for start in range(0, count * directions, count)]


def _reverse(x: Output, lengths: Output | None) -> Output:
    """Reverse each sequence of [steps, batch, width] within its own length."""
    if lengths is None:
        return x if x.shape[0] == 1 else x[::-1]
    steps = ops.iota(x.shape[0])[:, None]
    return ops.gather(x, [ops.where(ops.less(steps, lengths), lengths - 1 - steps, steps), ops.iota(x.shape[1])])


def _sweep(
    cell: Cell, states: list[Output], entries: Output, weights: list[Output], lengths: Output | None
) -> list[Output]:
    """The hidden state after every step, then each last state."""
    steps, batch = entries.shape[:2]
    if steps == 1 and lengths is None:
        states = cell(*states, entries[0], *weights)
        return [states[0][None], *states]
    histories = recur(cell, states, [entries], weights)
    hidden = ops.narrow(histories[0], 0, 1, steps)
    if lengths is None:
        return [hidden, *(ops.squeeze(ops.narrow(history, 0, steps, 1), 0) for history in histories)]
    # Steps past a sequence's end are run and then ignored. As in ONNX Runtime, an empty sequence leaves zeros.
    inside, begun = ops.less(ops.iota(steps)[:, None], lengths), ops.less(0, lengths)
    last = [ops.where(begun[:, None], ops.gather(history, [lengths, ops.iota(batch)]), 0) for history in histories]
    return [ops.where(inside[..., None], hidden, 0), *last]


def _layer(
    cells: Sequence[Cell],
    x: Output,
    weights: Output,
    recurrent: Output,
    bias: Output | None,
    lengths: Output | None,
    starts: Sequence[Output | None],
    direction: str,
    hidden_size: int | None,
    layout: int,
    peepholes: Output | None = None,
    scales: Sequence[Output] = (),
) -> list[Output]:
    """With `scales`, one for the weights and one for `recurrent`, those are int32."""
    require_rank(x, "X", 3)
    require_rank(recurrent, "R", 3)
    dtype, x = x.dtype, at_least_float32(ops.move_axis(x, 1, 0) if layout else x)
    steps, batch, width = x.shape
    count, size = len(cells), recurrent.shape[2] if hidden_size is None else hidden_size
    rows = cells[0].gates * size
    shaped(weights, (count, rows, width), "W")
    shaped(recurrent, (count, rows, size), "R")

    def operand(value: Output | None, shape: tuple[Size, ...], name: str) -> Output:
        if value is None:
            return ops.full(shape, 0, x.dtype)
        shaped(value, shape, name)
        return ops.cast(value, x.dtype)

    bias = operand(bias, (count, 2 * rows), "B")
    state_shape = (batch, count, size) if layout else (count, batch, size)
    firsts = [ops.move_axis(operand(start, state_shape, "an initial state"), bool(layout), 0) for start in starts]
    if lengths is not None:
        shaped(lengths, (batch,), "sequence_lens")
        lengths = ops.take(ops.iota(steps + 1), unwrapped(ops.cast(lengths, INT64), steps + 1))  # Checks the range.
    sweeps = []
    for index, (cell, backwards) in enumerate(zip(cells, _backwards(direction), strict=True)):
        kind, factors = INT32 if scales else x.dtype, [scale[index] for scale in scales]
        inward, around = (ops.transpose(ops.cast(matrices[index], kind)) for matrices in (weights, recurrent))
        offset, unchanging = cell.arrange(around, *_parts(bias[index], 2))
        unchanging += factors[1:]
        if peepholes is not None:
            unchanging += _parts(operand(peepholes, (count, 3 * size), "P")[index], 3)
        entries = _product(_reverse(x, lengths) if backwards else x, inward, *factors[:1]) + offset
        hidden, *last = _sweep(cell, [first[index] for first in firsts], entries, unchanging, lengths)
        sweeps.append([_reverse(hidden, lengths) if backwards else hidden, *last])
    results = [relaxed_cast(ops.stack(column, -3), dtype) for column in zip(*sweeps, strict=True)]
    return [ops.move_axis(result, -2, 0) for result in results] if layout else results


@onnx_op("RNN", since=7)
def rnn(
    x: Output,
    weights: Output,
    recurrent: Output,
    bias: Output | None = None,
    lengths: Output | None = None,
    hidden: Output | None = None,
    *,
    activations: tuple[str, ...] = (),
    activation_alpha: tuple[float, ...] = (),
    activation_beta: tuple[float, ...] = (),
    clip: float | None = None,
    direction: str = "forward",
    hidden_size: int | None = None,
    layout: int = 0,
) -> list[Output]:
    chosen = _functions(direction, ["Tanh"], activations, activation_alpha, activation_beta)
    cells = [PlainCell(functions, clip) for functions in chosen]
    return _layer(cells, x, weights, recurrent, bias, lengths, [hidden], direction, hidden_size, layout)


@onnx_op("GRU", since=7)
def gru(
    x: Output,
    weights: Output,
    recurrent: Output,
    bias: Output | None = None,
    lengths: Output | None = None,
    hidden: Output | None = None,
    *,
    activations: tuple[str, ...] = (),
    activation_alpha: tuple[float, ...] = (),
    activation_beta: tuple[float, ...] = (),
    clip: float | None = None,
    direction: str = "forward",
    hidden_size: int | None = None,
    layout: int = 0,
    linear_before_reset: int = 0,
) -> list[Output]:
    chosen = _functions(direction, ["Sigmoid", "Tanh"], activations, activation_alpha, activation_beta)
    cells = [GatedCell(functions, clip, bool(linear_before_reset)) for functions in chosen]
    return _layer(cells, x, weights, recurrent, bias, lengths, [hidden], direction, hidden_size, layout)


@onnx_op("LSTM", since=7)
def lstm(
    x: Output,
    weights: Output,
    recurrent: Output,
    bias: Output | None = None,
    lengths: Output | None = None,
    hidden: Output | None = None,
    memory: Output | None = None,
    peepholes: Output | None = None,
    *,
    activations: tuple[str, ...] = (),
    activation_alpha: tuple[float, ...] = (),
    activation_beta: tuple[float, ...] = (),
    clip: float | None = None,
    direction: str = "forward",
    hidden_size: int | None = None,
    input_forget: int = 0,
    layout: int = 0,
) -> list[Output]:
    chosen = _functions(direction, ["Sigmoid", "Tanh", "Tanh"], activations, activation_alpha, activation_beta)
    cells = [MemoryCell(functions, clip, bool(input_forget)) for functions in chosen]
    starts = [hidden, memory]
    return _layer(cells, x, weights, recurrent, bias, lengths, starts, direction, hidden_size, layout, peepholes)


def _centered_weights(weights: Output, zero: Output) -> Output:
    """Stored as [directions, inputs, gates], with a zero point for each direction or for each of its columns."""
    require_rank(weights, "a quantised weight", 3)
    return ops.move_axis(ops.cast(weights, INT32) - ops.cast(ops.reshape(zero, (weights.shape[0], 1, -1)), INT32), 1, 2)


@onnx_op("DynamicQuantizeLSTM", domain=MICROSOFT)
def lstm_with_quantized_weights(
    x: Output,
    weights: Output,
    recurrent: Output,
    bias: Output | None,
    lengths: Output | None,
    hidden: Output | None,
    memory: Output | None,
    peepholes: Output | None,
    weight_scale: Output,
    weight_zero: Output,
    recurrent_scale: Output,
    recurrent_zero: Output,
    *,
    activations: tuple[str, ...] = (),
    activation_alpha: tuple[float, ...] = (),
    activation_beta: tuple[float, ...] = (),
    clip: float | None = None,
    direction: str = "forward",
    hidden_size: int | None = None,
    input_forget: int = 0,
) -> list[Output]:
    chosen = _functions(direction, ["Sigmoid", "Tanh", "Tanh"], activations, activation_alpha, activation_beta)
    cells = [MemoryCell(functions, clip, bool(input_forget)) for functions in chosen]
    matrices = _centered_weights(weights, weight_zero), _centered_weights(recurrent, recurrent_zero)
    scales = [ops.reshape(scale, (len(cells), -1)) for scale in (weight_scale, recurrent_scale)]
    return _layer(cells, x, *matrices, bias, lengths, [hidden, memory], direction, hidden_size, 0, peepholes, scales)
