"""Low-rank adaptation: a stored weight stays fixed, and a product of two thin matrices that is added to it trains."""

from __future__ import annotations

import math
import zlib
from collections.abc import Sequence
from dataclasses import KW_ONLY, dataclass

import numpy as np

from ferrule import ops
from ferrule.ir import Array, Output
from ferrule.nn.layers import positive
from ferrule.nn.module import Module
from ferrule.nn.variables import Variable
from ferrule.ops.checks import require


@dataclass(frozen=True)
class LoRA:
    """Each matrix or filter that `targets` names gains `alpha / rank * A @ B`. By default `alpha` is the rank."""

    targets: str | Sequence[str]
    rank: int = 8
    _: KW_ONLY
    alpha: float | None = None
    seed: int = 0

    def __post_init__(self) -> None:
        positive(self.rank, "the rank of LoRA")
        require(self.alpha is None or 0 < self.alpha < math.inf, f"LoRA's alpha must be above 0, not {self.alpha}")


class Adapter(Module):
    """`lora_A` is [inputs, rank] and `lora_B` [rank, outputs], which starts at zero so that the model is unchanged."""

    def __init__(self, name: str, shape: tuple[int, ...], outputs_first: bool, settings: LoRA) -> None:
        self.shape, self.outputs_first = shape, outputs_first
        self.scale = (settings.alpha or settings.rank) / settings.rank
        inputs, outputs = (math.prod(shape[1:]), shape[0]) if outputs_first else (math.prod(shape[:-1]), shape[-1])
        random = np.random.default_rng([settings.seed, zlib.crc32(name.encode())])
        self.lora_A = Variable(
            random.uniform(-1, 1, (inputs, settings.rank)) / math.sqrt(inputs), name=f"{name}.lora_A"
        )
        self.lora_B = Variable(np.zeros((settings.rank, outputs)), name=f"{name}.lora_B")

    def product(self, x: Output, is_turned: bool) -> Output:
        """`x` times the change of a matrix, or times its transpose, without ever forming that change."""
        first, second = self.lora_A(), self.lora_B()
        if is_turned != self.outputs_first:
            first, second = ops.transpose(second), ops.transpose(first)
        return ops.cast((ops.cast(x, first.dtype) @ first * self.scale) @ second, x.dtype)

    def change(self) -> Output:
        change = self.lora_A() @ self.lora_B() * self.scale
        return ops.reshape(ops.transpose(change) if self.outputs_first else change, self.shape)

    def merged(self, weight: Array) -> Array:
        change = self.lora_A.value @ self.lora_B.value * self.scale
        return (weight + (change.T if self.outputs_first else change).reshape(self.shape)).astype(weight.dtype)
