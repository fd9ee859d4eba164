"""The constants that a plan's kernels read, gathered as an artifact's weights."""

from __future__ import annotations

import numpy as np
from numpy.lib.array_utils import byte_bounds
from numpy.lib.stride_tricks import as_strided

from ferrule.codegen.slots import Scope, Slot, Slots
from ferrule.ir import Array
from ferrule.lower.memory import ALIGNMENT
from ferrule.runtime.weights import Weight, WeightSpace

# Smaller ones share a weight, so that the cache has few files and a GPU few allocations.
LEAST_OWN_BYTES = 32 << 10


class Constants:
    def __init__(self, slots: Slots, root: Scope, are_apart: bool) -> None:
        self.slots, self.root, self.least_own = slots, root, 0 if are_apart else LEAST_OWN_BYTES
        self.spans: dict[tuple[int, int], tuple[Slot, int]] = {}
        self.large: list[tuple[int, Weight]] = []
        self.small: list[tuple[int, Array]] = []
        self.shared, self.shared_bytes = slots.new_address(root), 0

    def place(self, array: Array) -> tuple[Slot, int]:
        """A base, and the bytes from there to the array's first element."""
        low, high = span = byte_bounds(array)
        if span not in self.spans:
            corner = array[tuple(slice(-1, None) if step < 0 else slice(1) for step in array.strides)]
            first = np.reshape(corner, -1).view(np.uint8)
            content = as_strided(first, (high - low,), (1,))
            if array.flags.c_contiguous:  # This view shows whose memory it is.
                content = array.reshape(-1).view(np.uint8)
            if len(content) >= self.least_own:
                self.spans[span] = (slot := self.slots.new_address(self.root)), 0
                self.large.append((slot.number, Weight(content)))
            else:
                self.spans[span] = self.shared, self.shared_bytes
                self.small.append((self.shared_bytes, content))
                self.shared_bytes += len(content) + -len(content) % ALIGNMENT
        base, start = self.spans[span]
        return base, start + array.ctypes.data - low

    def weights(self) -> list[tuple[int, Weight]]:
        if not self.small:
            return self.large
        together = WeightSpace().bytes(self.shared_bytes)
        for start, content in self.small:
            together[start : start + len(content)] = content
        return [(self.shared.number, Weight(together)), *self.large]
