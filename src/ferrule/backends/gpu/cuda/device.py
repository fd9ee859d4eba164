"""The cuda device: the shared GPU pipeline on NVIDIA's driver, with tensor cores for short floats."""

from __future__ import annotations

import threading
from functools import cache

from ferrule.backends.gpu.cuda.card import Card, list_cards
from ferrule.backends.gpu.cuda.driver import CudaDriver
from ferrule.backends.gpu.cuda.ptx import LEAST_CAPABILITY
from ferrule.backends.gpu.cuda.tensor_cores.attention import TensorAttention, emit_tensor_attention
from ferrule.backends.gpu.cuda.tensor_cores.gemm import TensorCoreGemm, emit_tensor_core_gemm
from ferrule.backends.gpu.cuda.tensor_cores.known_results import verify
from ferrule.backends.gpu.cuda.tensor_cores.rules import RULES
from ferrule.backends.gpu.device import Gpu
from ferrule.backends.gpu.executable import GpuExecutable
from ferrule.errors import UnsupportedError
from ferrule.forking import no_fork
from ferrule.ir.types import BFLOAT16, FLOAT16
from ferrule.runtime.artifact import Artifact


class Unverified(Gpu):
    driver: CudaDriver

    def __init__(self, driver: CudaDriver, half: bool) -> None:
        super().__init__(driver, half)
        self.rounds_each_op = half  # Tensor cores round their operands anyway.
        self.rules.update(RULES)
        self.templates.update({TensorCoreGemm: emit_tensor_core_gemm, TensorAttention: emit_tensor_attention})


class Cuda(Unverified):
    def load(self, artifact: Artifact) -> GpuExecutable:
        """An artifact from the cache passes here too."""
        for dtype, operands in ((FLOAT16, ".f32.f16.f16.f32"), (BFLOAT16, ".f32.bf16.bf16.f32")):
            if dtype not in self.driver.verified and any(operands in text for text, _ in artifact.sources):
                verify(Unverified(self.driver, half=False), dtype)
                self.driver.verified.add(dtype)
        return super().load(artifact)


_opening = threading.Lock()


@cache
def _driver(card: Card) -> CudaDriver:
    return CudaDriver(card)


def open_driver(device: str) -> CudaDriver:
    """For "cuda" or "cuda:N". A process has one for each card, so that all its programs share a stream."""
    with no_fork(), _opening:
        cards, number = list_cards(), device.partition(":")[2] or "0"
        if not number.isdecimal() or int(number) >= len(cards):
            choices = ", ".join(f"cuda:{card.number} ({card.name})" for card in cards)
            raise UnsupportedError(f"there is no device {device!r}; NVIDIA's driver has {choices or 'none'}")
        if (card := cards[int(number)]).capability < LEAST_CAPABILITY:
            found = ".".join(map(str, card.capability))
            raise UnsupportedError(
                f"{card.name} has compute capability {found}, and 7.5 is needed; try device='opencl'"
            )
        return _driver(card)
