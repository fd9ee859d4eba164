"""Device memory, and the pinned host memory through which it is filled and read. Callers are inside the context."""

from __future__ import annotations

import ctypes
from collections import deque
from collections.abc import Callable
from contextlib import suppress
from typing import Any

from ferrule.backends.gpu.cuda.card import Context
from ferrule.errors import LimitError
from ferrule.ir import Array

# More unused memory than this goes back to the driver before any new is asked for.
MAX_SPARE_BYTES = 1 << 30
# Blocks that were lent out are freed this many at a time, or when they hold this much.
MAX_RETURNED, MAX_RETURNED_BYTES = 64, 256 << 20
PINNED_BYTES = 32 << 20


def size_class(size: int) -> int:
    """Rounded up by at most an eighth, so that sizes that creep upward still find blocks to reuse."""
    step = max(1 << max(size.bit_length() - 4, 0), 512)
    return max(-(-size // step), 1) * step


class Block:
    """`release` only takes note, since the collector may call it on any thread and in the middle of anything."""

    __slots__ = ("address", "is_lent", "release", "size")

    def __init__(self, address: int, size: int, release: Callable[[tuple[int, int, bool]], None]) -> None:
        self.address, self.size, self.release, self.is_lent = address, size, release, False

    def __del__(self) -> None:
        self.release((self.address, self.size, self.is_lent))


class Pool:
    """Freeing waits for the whole card, so blocks are reused. That needs no wait, since our stream runs in order."""

    def __init__(self, context: Context) -> None:
        self.context, self.cuda = context, context.cuda
        self.released: deque[tuple[int, int, bool]] = deque()
        self.spare: dict[int, list[int]] = {}
        # Released by another library, whose own streams may still be using them.
        self.returned: list[tuple[int, int]] = []
        # What keeps another library's tensors alive: newly dropped by us, and then waiting for an event.
        self.dropped: deque[Any] = deque()
        self.owners: deque[tuple[int, list[Any]]] = deque()
        self.events: list[int] = []

    def allocate(self, size: int) -> Block:
        if size > self.context.card.memory:
            raise self._too_much(size)
        size = size_class(size)
        self.collect()
        addresses = self.spare.get(size)
        return Block(addresses.pop() if addresses else self._new(size), size, self.released.append)

    def borrow(self, address: int, size: int, owner: Any) -> Block:
        """Another library's memory. `owner` lives until the stream has finished with it."""
        block = Block(address, size, lambda _: self.dropped.append(owner))
        block.is_lent = True
        return block

    def collect(self) -> None:
        while self.released:
            address, size, is_lent = self.released.popleft()
            if not is_lent:
                self.spare.setdefault(size, []).append(address)
                continue
            self.returned.append((address, size))
            if len(self.returned) >= MAX_RETURNED or sum(size for _, size in self.returned) >= MAX_RETURNED_BYTES:
                self._free_returned()
        if self.dropped:
            event = self.events.pop() if self.events else self.context.new_event()
            self.owners.append((event, [self.dropped.popleft() for _ in range(len(self.dropped))]))
            self.cuda.cuEventRecord(event, self.context.stream)
        while self.owners and not self.cuda.cuEventQuery(self.owners[0][0]):
            self.events.append(self.owners.popleft()[0])

    def _free_returned(self) -> None:
        """To reuse them we would have to synchronise the context, which spoils a capture in any mode."""
        while self.returned:
            self.cuda.cuMemFree_v2(self.returned.pop()[0])

    def _new(self, size: int) -> int:
        if sum(each * len(addresses) for each, addresses in self.spare.items()) <= MAX_SPARE_BYTES:
            with suppress(LimitError):
                return self.cuda.made("cuMemAlloc_v2", size)
        self._free_returned()
        while self.spare:
            for address in self.spare.popitem()[1]:
                self.cuda.cuMemFree_v2(address)
        try:
            return self.cuda.made("cuMemAlloc_v2", size)
        except LimitError:
            raise self._too_much(size) from None

    def _too_much(self, size: int) -> LimitError:
        card = self.context.card
        return LimitError(
            f"{card.name} is out of memory: it has {card.memory >> 20} MB, and {size >> 20} MB more cannot be had; "
            "use a smaller batch, or stop what else uses the card"
        )


class Transfers:
    """Copies go through one ring of pinned memory, so an upload waits only when the ring is full."""

    def __init__(self, context: Context) -> None:
        self.cuda, self.stream, self.size = context.cuda, context.stream, PINNED_BYTES
        self.start: int = self.cuda.made("cuMemHostAlloc", self.size, 0)
        self.used = 0

    def wait(self) -> None:
        self.cuda.cuStreamSynchronize(self.stream)
        self.used = 0

    def _pieces(self, array: Array) -> list[tuple[int, int]]:
        # An eighth of the ring each, so that the card takes one piece while the next is copied.
        step = self.size // 8
        return [(offset, min(step, array.nbytes - offset)) for offset in range(0, array.nbytes, step)]

    def _room(self, count: int) -> int:
        if self.used + count > self.size:
            self.wait()
        place = self.start + self.used
        self.used += -(-count // 256) * 256
        return place

    def write(self, address: int, array: Array) -> None:
        for offset, count in self._pieces(array):
            ctypes.memmove(place := self._room(count), array.ctypes.data + offset, count)
            self.cuda.cuMemcpyHtoDAsync_v2(address + offset, place, count, self.stream)

    def read(self, address: int, array: Array) -> None:
        for offset, count in self._pieces(array):
            self.cuda.cuMemcpyDtoHAsync_v2(place := self._room(count), address + offset, count, self.stream)
            self.wait()
            ctypes.memmove(array.ctypes.data + offset, place, count)
