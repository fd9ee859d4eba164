"""Update rules, as graphs. What changes from step to step is worked out in Python and fed as a few numbers."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from dataclasses import KW_ONLY, dataclass

from ferrule import ops
from ferrule.errors import UnsupportedError
from ferrule.ir import Output


def _require(name: str, value: float, below: float = math.inf) -> None:
    if not (hasattr(value, "__float__") and 0 <= value < below):
        raise UnsupportedError(f"{name}={value!r} is not possible; give a number from 0 up to but not {below}")


@dataclass
class Optimizer:
    """Settings only: a step holds the state. `learning_rate` is a number or a schedule, and is read at every step.

    Gradients are clamped to `clip_range`, then scaled together to a norm of at most `clip_norm`. Then they gain those
    of the penalties `l1 * sum(abs(w))` and `l2 * sum(w * w)`.
    """

    learning_rate: float | Callable[[int, int], float] = 0.01
    _: KW_ONLY
    clip_range: tuple[float, float] | None = None
    clip_norm: float | None = None
    l1: float = 0.0
    l2: float = 0.0

    def __post_init__(self) -> None:
        for name, value in vars(self).items():
            if name not in ("clip_range", "nesterov") and value is not None and not callable(value):
                _require(name, value, 1 if name.startswith(("momentum", "beta")) else math.inf)
        if self.clip_range is not None and not self.clip_range[0] < self.clip_range[1]:
            raise UnsupportedError(f"clip_range={self.clip_range!r} is empty; give the least and then the most")

    def slots(self) -> tuple[str, ...]:
        """What is kept for each weight. Each starts as zeros."""
        return ()

    def numbers(self, rate: float, step: int) -> tuple[float, ...]:
        return (rate,)

    def advanced(self, gradient: Output, slots: list[Output], rate: Output) -> list[Output]:
        """The new slots."""
        raise NotImplementedError

    def moved(self, weight: Output, gradient: Output, slots: list[Output], *numbers: Output) -> Output:
        """The new weight, given the new slots."""
        raise NotImplementedError

    def prepared(self, weights: Sequence[Output], gradients: Sequence[Output]) -> list[Output]:
        if self.clip_range is not None:
            gradients = [ops.clip(gradient, *self.clip_range) for gradient in gradients]
        if self.clip_norm is not None:
            # The last layer's come first, so that its activations are freed soonest.
            norm = ops.sqrt(
                ops.reduce_sum(ops.stack([ops.reduce_sum(gradient * gradient) for gradient in gradients[::-1]]))
            )
            factor = ops.where(ops.greater(norm, self.clip_norm), self.clip_norm / norm, 1)
            gradients = [gradient * factor for gradient in gradients]
        prepared = []
        for weight, gradient in zip(weights, gradients, strict=True):
            if self.l1:
                gradient = gradient + ops.where(ops.less(weight, 0), -self.l1, ops.constant(self.l1, weight.dtype))
            prepared.append(gradient + weight * (2 * self.l2) if self.l2 else gradient)
        return prepared


@dataclass
class SGD(Optimizer):
    """`v = momentum * v - rate * g`, then `w += v`; with `nesterov`, `w += momentum * v - rate * g`."""

    momentum: float = 0.0
    nesterov: bool = False

    def slots(self) -> tuple[str, ...]:
        return ("velocity",) if self.momentum else ()

    def advanced(self, gradient: Output, slots: list[Output], rate: Output) -> list[Output]:
        return [_flushed(velocity * self.momentum - gradient * rate) for velocity in slots]

    def moved(self, weight: Output, gradient: Output, slots: list[Output], *numbers: Output) -> Output:
        if not slots:
            return weight - gradient * numbers[0]
        return weight + (slots[0] * self.momentum - gradient * numbers[0] if self.nesterov else slots[0])


def _flushed(average: Output) -> Output:
    """An average of gradients that stay zero decays into the subnormal numbers, on which processors are slow."""
    return ops.where(ops.less(abs(average), 1e-36), 0, average)


@dataclass
class RMSprop(Optimizer):
    """`a = beta * a + (1 - beta) * g * g`, then `w -= rate * g / (sqrt(a) + epsilon)`."""

    beta: float = 0.9
    epsilon: float = 1e-8

    def slots(self) -> tuple[str, ...]:
        return ("square",)

    def advanced(self, gradient: Output, slots: list[Output], rate: Output) -> list[Output]:
        return [_flushed(slots[0] * self.beta + gradient * gradient * (1 - self.beta))]

    def moved(self, weight: Output, gradient: Output, slots: list[Output], *numbers: Output) -> Output:
        return weight - gradient * numbers[0] / (ops.sqrt(slots[0]) + self.epsilon)


@dataclass
class Adagrad(Optimizer):
    """`a += g * g`, then `w -= rate * g / sqrt(a + epsilon)`."""

    epsilon: float = 1e-8

    def slots(self) -> tuple[str, ...]:
        return ("square",)

    def advanced(self, gradient: Output, slots: list[Output], rate: Output) -> list[Output]:
        return [slots[0] + gradient * gradient]

    def moved(self, weight: Output, gradient: Output, slots: list[Output], *numbers: Output) -> Output:
        return weight - gradient * numbers[0] / ops.sqrt(slots[0] + self.epsilon)


@dataclass
class Adam(Optimizer):
    """`w -= rate * m / (sqrt(v) + epsilon)`, with bias-corrected running means of `g` and `g * g`."""

    beta1: float = 0.9
    beta2: float = 0.999
    epsilon: float = 1e-8

    def slots(self) -> tuple[str, ...]:
        return ("mean", "square")

    def numbers(self, rate: float, step: int) -> tuple[float, ...]:
        correction = math.sqrt(1 - self.beta2**step)
        return rate * correction / (1 - self.beta1**step), self.epsilon * correction

    def advanced(self, gradient: Output, slots: list[Output], rate: Output) -> list[Output]:
        return [
            _flushed(slots[0] * self.beta1 + gradient * (1 - self.beta1)),
            _flushed(slots[1] * self.beta2 + gradient * gradient * (1 - self.beta2)),
        ]

    def moved(self, weight: Output, gradient: Output, slots: list[Output], *numbers: Output) -> Output:
        return weight - slots[0] * numbers[0] / (ops.sqrt(slots[1]) + numbers[1])


@dataclass
class AdamW(Adam):
    """Adam after `w -= rate * weight_decay * w`."""

    weight_decay: float = 0.01

    def numbers(self, rate: float, step: int) -> tuple[float, ...]:
        return *super().numbers(rate, step), 1 - rate * self.weight_decay

    def moved(self, weight: Output, gradient: Output, slots: list[Output], *numbers: Output) -> Output:
        return super().moved(weight * numbers[2], gradient, slots, *numbers)
