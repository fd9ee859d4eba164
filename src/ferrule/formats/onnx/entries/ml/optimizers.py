"""The optimiser steps of ai.onnx.preview.training."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from functools import partial

from ferrule import ops
from ferrule.formats.onnx.registry import onnx_op
from ferrule.ir import Output
from ferrule.ops.checks import require

training_op = partial(onnx_op, domain="ai.onnx.preview.training")


def _for_each_weight(
    update: Callable[..., Sequence[Output]], rate: Output, steps: Output, inputs: Sequence[Output], kinds: int
) -> list[Output]:
    """Inputs and results list every weight, then every gradient, then each kind of state."""
    count = len(inputs) // kinds
    require(count > 0 and len(inputs) == count * kinds, f"it needs {kinds} inputs for each weight")
    rows = [update(*(ops.cast(x, inputs[n].dtype) for x in (rate, steps)), *inputs[n::count]) for n in range(count)]
    return [value for column in zip(*rows, strict=True) for value in column]


@training_op("Adagrad")
def adagrad(
    rate: Output,
    steps: Output,
    *inputs: Output,
    decay_factor: float = 0.0,
    epsilon: float = 1e-6,
    norm_coefficient: float = 0.0,
) -> Sequence[Output]:
    def update(rate: Output, steps: Output, x: Output, gradient: Output, squares: Output) -> Sequence[Output]:
        gradient = x * norm_coefficient + gradient
        squares = squares + gradient * gradient
        return x - rate / (steps * decay_factor + 1) * gradient / (ops.sqrt(squares) + epsilon), squares

    return _for_each_weight(update, rate, steps, inputs, 3)


@training_op("Momentum")
def momentum(
    rate: Output, steps: Output, *inputs: Output, alpha: float, beta: float, mode: str, norm_coefficient: float
) -> Sequence[Output]:
    require(mode in ("standard", "nesterov"), f"{mode!r} is not standard or nesterov")

    def update(rate: Output, steps: Output, x: Output, gradient: Output, speed: Output) -> Sequence[Output]:
        gradient = x * norm_coefficient + gradient
        speed = speed * alpha + ops.where(ops.greater(steps, 0), gradient * beta, gradient)
        return x - rate * (speed if mode == "standard" else gradient + speed * alpha), speed

    return _for_each_weight(update, rate, steps, inputs, 3)


@training_op("Adam")
def adam(
    rate: Output,
    steps: Output,
    *inputs: Output,
    alpha: float = 0.9,
    beta: float = 0.999,
    epsilon: float = 1e-6,
    norm_coefficient: float = 0.0,
    norm_coefficient_post: float = 0.0,
) -> Sequence[Output]:
    def update(rate: Output, steps: Output, x: Output, gradient: Output, mean: Output, squares: Output) -> list[Output]:
        gradient = x * norm_coefficient + gradient
        mean, squares = mean * alpha + gradient * (1 - alpha), squares * beta + gradient * gradient * (1 - beta)
        rate = ops.where(ops.greater(steps, 0), rate * ops.sqrt(1 - beta**steps) / (1 - alpha**steps), rate)
        return [(x - rate * mean / (ops.sqrt(squares) + epsilon)) * (1 - norm_coefficient_post), mean, squares]

    return _for_each_weight(update, rate, steps, inputs, 4)
