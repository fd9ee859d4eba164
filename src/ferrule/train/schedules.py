"""Learning rates that change. A schedule is `function(step, epoch)`; steps count from 1, and epochs from 0."""

from __future__ import annotations

import math
from dataclasses import dataclass


@dataclass(frozen=True)
class ExponentialDecay:
    """`initial * exp(-rate * step)`."""

    initial: float
    rate: float = 0.9

    def __call__(self, step: int, epoch: int) -> float:
        return self.initial * math.exp(-self.rate * step)


@dataclass(frozen=True)
class StepDecay:
    """`initial`, multiplied by `factor` after every `epochs` epochs."""

    initial: float
    factor: float = 0.1
    epochs: int = 100

    def __call__(self, step: int, epoch: int) -> float:
        return self.initial * self.factor ** (epoch // self.epochs)


@dataclass(frozen=True)
class InverseDecay:
    """`initial * (1 + rate * step) ** -power`."""

    initial: float
    rate: float = 0.001
    power: float = 1.0

    def __call__(self, step: int, epoch: int) -> float:
        return self.initial * (1 + self.rate * step) ** -self.power
