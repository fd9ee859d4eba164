"""Reading FlatBuffers that may be damaged or hostile.

Every offset is checked before it is followed. Offsets may share a target, so a small buffer can describe a huge tree:
all that is read is therefore charged to a budget in proportion to the buffer's size.
"""

from __future__ import annotations

import struct
from typing import Any

import numpy as np
from numpy.typing import DTypeLike

from ferrule.errors import ModelError
from ferrule.ir import Array

# An honest buffer that is read once costs about its own size.
BUDGET_PER_BYTE = 8
BUDGET_FLOOR = 1 << 16
_TABLE_COST = 8


class _Buffer:
    def __init__(self, data: Any, label: str) -> None:
        self.view = memoryview(data).cast("B")
        self.label = label
        self.budget = BUDGET_FLOOR + BUDGET_PER_BYTE * len(self.view)

    def damaged(self, found: str) -> ModelError:
        return ModelError(f"{self.label} is damaged or cut short: {found}; copy or write it again")

    def require(self, start: int, size: int, what: str) -> None:
        if start < 0 or start + size > len(self.view):
            raise self.damaged(f"{what} of {size} bytes at byte {start} lies outside its {len(self.view)} bytes")

    def spend(self, cost: int) -> None:
        self.budget -= cost
        if self.budget < 0:
            raise self.damaged(f"its offsets lead to over {BUDGET_PER_BYTE} times as much data as it holds")

    def number(self, code: str, start: int) -> Any:
        self.require(start, struct.calcsize(code), "a number")
        return struct.unpack_from(code, self.view, start)[0]

    def follow(self, start: int) -> int:
        offset = self.number("<I", start)
        if offset == 0:  # All others lead forward, so there can be no cycle.
            raise self.damaged(f"the offset at byte {start} points to itself")
        return start + offset

    def vector(self, start: int, item_size: int) -> tuple[int, int]:
        """Where the items start, and how many there are."""
        count = self.number("<I", start)
        self.require(start + 4, count * item_size, "a vector")
        self.spend(count * item_size)
        return start + 4, count

    def string(self, start: int) -> str:
        first, count = self.vector(start, 1)
        try:
            return str(self.view[first : first + count], "utf-8")
        except UnicodeDecodeError:
            raise self.damaged(f"the string at byte {start} is not UTF-8") from None


class Table:
    """One table. Fields are asked for by slot, counted from 0, and each read is charged, so read a field once."""

    __slots__ = ("_buffer", "_slots", "_start", "_vtable")

    def __init__(self, buffer: _Buffer, start: int) -> None:
        buffer.spend(_TABLE_COST)
        self._buffer, self._start = buffer, start
        self._vtable = start - buffer.number("<i", start)
        size = buffer.number("<H", self._vtable)
        if size < 4 or size % 2:
            raise buffer.damaged(f"the table at byte {start} has a field list of {size} bytes")
        buffer.require(self._vtable, size, "a field list")
        self._slots = size // 2 - 2

    def _place(self, slot: int) -> int | None:
        offset = slot < self._slots and struct.unpack_from("<H", self._buffer.view, self._vtable + 4 + 2 * slot)[0]
        return self._start + offset if offset else None

    def _target(self, slot: int) -> int | None:
        place = self._place(slot)
        return None if place is None else self._buffer.follow(place)

    def _targets(self, slot: int) -> list[int]:
        if (start := self._target(slot)) is None:
            return []
        first, count = self._buffer.vector(start, 4)
        return [self._buffer.follow(first + 4 * index) for index in range(count)]

    def has(self, slot: int) -> bool:
        return self._place(slot) is not None

    def scalar(self, slot: int, code: str, default: Any = 0) -> Any:
        """A number whose type is a `struct` code, such as "i", "q", "d" or "?"."""
        place = self._place(slot)
        return default if place is None else self._buffer.number("<" + code, place)

    def string(self, slot: int) -> str:
        """Empty if it is absent."""
        start = self._target(slot)
        return "" if start is None else self._buffer.string(start)

    def table(self, slot: int) -> Table | None:
        start = self._target(slot)
        return None if start is None else Table(self._buffer, start)

    def array(self, slot: int, dtype: DTypeLike) -> Array:
        """A vector of numbers as a view of the buffer, which may be unaligned. Empty if it is absent."""
        element = np.dtype(dtype).newbyteorder("<")
        if (start := self._target(slot)) is None:
            return np.empty(0, element)
        first, count = self._buffer.vector(start, element.itemsize)
        return np.frombuffer(self._buffer.view, element, count, first)

    def strings(self, slot: int) -> list[str]:
        return [self._buffer.string(start) for start in self._targets(slot)]

    def length(self, slot: int) -> int:
        """How many items a vector of tables or strings has, without reading them."""
        if (start := self._target(slot)) is None:
            return 0
        count = self._buffer.number("<I", start)
        self._buffer.require(start + 4, 4 * count, "a vector")
        return count

    def table_at(self, slot: int, index: int) -> Table:
        """One item of a vector of tables."""
        start, count = self._target(slot), self.length(slot)
        if start is None or not 0 <= index < count:
            raise self._buffer.damaged(f"item {index} of a list of {count} is asked for")
        return Table(self._buffer, self._buffer.follow(start + 4 + 4 * index))

    def tables(self, slot: int) -> list[Table]:
        return [Table(self._buffer, start) for start in self._targets(slot)]


def root_table(data: Any, label: str) -> Table:
    """The root of `data`, any bytes-like object with no size prefix. Errors start with `label`."""
    buffer = _Buffer(data, label)
    return Table(buffer, buffer.follow(0))
