"""Working memory for runs, and lasting memory for packed weights."""

from __future__ import annotations

import math

import numpy as np

from ferrule.ir import Array, DType
from ferrule.runtime.system import HUGE_PAGE, allocate


class Arenas:
    """One arena for each call in progress. They grow to the largest need and are kept, so a run allocates nothing."""

    def __init__(self) -> None:
        self.idle: list[tuple[int, int, Array]] = []

    def take(self, size: int) -> tuple[int, int, Array]:
        """An address, a size and the memory itself. Append it to `idle` afterwards."""
        try:
            arena = self.idle.pop()
            if arena[1] >= size:
                return arena
            del arena
        except IndexError:
            pass
        memory = allocate(size + size // 8)
        return memory.ctypes.data, len(memory), memory


class WeightSpace:
    """Hands out aligned arrays from large blocks, so that weights lie on huge pages in the order they are read."""

    def __init__(self) -> None:
        self.rest = np.empty(0, np.uint8)
        self.block_size = HUGE_PAGE // 8

    def zeros(self, shape: tuple[int, ...], dtype: DType) -> Array:
        size = math.prod(shape) * dtype.itemsize
        if size > len(self.rest):
            self.block_size = min(4 * self.block_size, 32 * HUGE_PAGE)
            self.rest = allocate(max(size, self.block_size))
        taken, self.rest = self.rest[:size], self.rest[size + -size % 64 :]
        return taken.view(dtype).reshape(shape)
