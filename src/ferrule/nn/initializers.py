"""First values of weights. An initializer is `function(shape, fan_in, fan_out, generator)`."""

from __future__ import annotations

import math
from dataclasses import dataclass
from typing import Any

import numpy as np

from ferrule.errors import ShapeError, UnsupportedError
from ferrule.ir import Array
from ferrule.nn.variables import Initializer

InitializerLike = str | Initializer | Array


@dataclass(frozen=True)
class VarianceScaling:
    """Numbers with mean 0 and variance `scale / fan`. `fan` is "in", "out" or "mean"."""

    scale: float = 1.0
    fan: str = "in"
    uniform: bool = True

    def __call__(self, shape: tuple[int, ...], fan_in: int, fan_out: int, generator: np.random.Generator) -> Array:
        fans = {"in": fan_in, "out": fan_out, "mean": (fan_in + fan_out) / 2}
        if self.fan not in fans:
            raise UnsupportedError(f"there is no fan {self.fan!r}; choose 'in', 'out' or 'mean'")
        deviation = math.sqrt(self.scale / max(fans[self.fan], 1))
        if self.uniform:
            return generator.uniform(-1, 1, shape) * (math.sqrt(3) * deviation)
        return generator.normal(0, deviation, shape)


@dataclass(frozen=True)
class Normal:
    """Normally distributed numbers."""

    mean: float = 0.0
    deviation: float = 1.0

    def __call__(self, shape: tuple[int, ...], fan_in: int, fan_out: int, generator: np.random.Generator) -> Array:
        return generator.normal(self.mean, self.deviation, shape)


def _identity(shape: tuple[int, ...], *_: object) -> Array:
    """Along the first two axes, at the center of any others."""
    if len(shape) < 2:
        return np.ones(shape)
    array = np.zeros(shape)
    center: Any = (slice(None), slice(None), *(size // 2 for size in shape[2:]))
    array[center] = np.eye(shape[0], shape[1])
    return array


_FAMILIES = {"glorot": (1.0, "mean"), "he": (2.0, "in"), "lecun": (1.0, "in")}
NAMED: dict[str, Initializer] = {
    **{
        f"{family}_{kind}": VarianceScaling(scale, fan, kind == "uniform")
        for family, (scale, fan) in _FAMILIES.items()
        for kind in ("uniform", "normal")
    },
    "zeros": lambda shape, *_: np.zeros(shape),
    "ones": lambda shape, *_: np.ones(shape),
    "identity": _identity,
    "gaussian": Normal(1.0, 0.01),
}


def first_value(
    initializer: InitializerLike, shape: tuple[int, ...], fans: tuple[int, int], generator: np.random.Generator
) -> Array:
    if isinstance(initializer, str):
        if initializer not in NAMED:
            raise UnsupportedError(f"there is no initializer {initializer!r}; choose from {', '.join(NAMED)}")
        initializer = NAMED[initializer]
    array = np.asarray(initializer(shape, *fans, generator) if callable(initializer) else initializer, np.float32)
    if array.shape != shape:
        raise ShapeError(f"the initializer gives the shape {list(array.shape)}, but the weight needs {list(shape)}")
    return array
