"""NVIDIA GPUs, with nothing but the driver: LLVM writes PTX, and the driver compiles and runs it."""

from ferrule.backends.gpu.cuda.card import Card, list_cards
from ferrule.backends.gpu.cuda.device import open_cuda

__all__ = ["Card", "list_cards", "open_cuda"]
