"""The keys and values of one batch of sequences, in buffers with room to spare."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from ferrule.backends.device import Accelerator
from ferrule.compiler.decoder_layout import PADDING, CacheGroup
from ferrule.runtime.system import allocate
from ferrule.runtime.values import dtype_named, on_host

LEAST_SPARE_TOKENS = 128


class Cache:
    """`buffers` is all that a step is fed besides its tokens and `length`. Lowering `length` forgets tokens."""

    def __init__(self, groups: Sequence[CacheGroup], padding: Any, accelerator: Accelerator | None) -> None:
        self.groups, self.accelerator = {group.name: group for group in groups}, accelerator
        self.growing = [group for group in groups if group.grows]
        self.buffers: dict[str, Any] = {PADDING: padding}
        self.length = self.capacity = 0
        # What a single row holds, where a later prompt may start from it. The last may not have been read yet.
        self.tokens: list[int] = []

    def reserve(self, length: int) -> None:
        if length <= self.capacity:
            return
        capacity = length + max(length // 2, LEAST_SPARE_TOKENS)
        sizes = {"batch": len(self.buffers[PADDING]), "length": capacity}
        grown = {}
        for group in self.growing:
            shape = (len(group.links), *(sizes[size] if isinstance(size, str) else size for size in group.shape))
            dtype = dtype_named(group.dtype_name)
            buffer = allocate(math.prod(shape) * dtype.itemsize).view(dtype).reshape(shape)
            if self.length:
                _part(buffer, group, 0, self.length)[...] = _part(
                    on_host(self.buffers[group.name]), group, 0, self.length
                )
            grown[group.name] = self._placed(buffer)
        self.buffers, self.capacity = self.buffers | grown, capacity

    def write(self, group: CacheGroup, start: int, entries: Any) -> None:
        buffer, axis = self.buffers[group.name], group.axis("length")
        if self.accelerator is None:
            _part(buffer, group, start, start + entries.shape[axis])[...] = entries
        else:
            buffer.write_part(axis, start, entries)

    def repeat(self, count: int) -> None:
        """Make `count` rows of a single one."""
        for name, buffer in self.buffers.items():
            axis = self.groups[name].axis("batch") if name in self.groups else 0
            repeated = np.repeat(on_host(buffer), count, axis)
            self.buffers[name] = repeated if name == PADDING else self._placed(repeated)

    def reorder(self, parents: Any, start: int) -> None:
        """Each row continues its parent. They are known to agree before `start`."""
        moved = np.flatnonzero(parents != np.arange(len(parents)))
        for group in self.growing if len(moved) and start < self.length else ():
            recent = _part(on_host(self.buffers[group.name]), group, start, self.length)
            rows = np.moveaxis(recent, group.axis("batch"), 0)
            rows[moved] = rows[parents[moved]]
            if self.accelerator is not None:
                self.write(group, start, np.ascontiguousarray(recent))

    def _placed(self, array: Any) -> Any:
        return array if self.accelerator is None else self.accelerator.upload(array)


def _part(buffer: Any, group: CacheGroup, start: int, end: int) -> Any:
    return buffer[(slice(None),) * group.axis("length") + (slice(start, end),)]
