"""Lasting memory for weights. Equal ones are held once in a process, and once in the cache."""

from __future__ import annotations

import math
import mmap
import weakref
from contextlib import suppress
from typing import TYPE_CHECKING, Any

import numpy as np

from ferrule.cache import MODELS, digest, open_entry, read_through, remove, write_entry
from ferrule.runtime.system import HUGE_PAGE, allocate

if TYPE_CHECKING:
    from numpy.typing import NDArray


class WeightSpace:
    """Hands out aligned arrays from large blocks, so that weights lie on huge pages in the order they are read.

    Nothing writes to them afterwards, so processes that are forked later share them.
    """

    def __init__(self) -> None:
        self.rest = np.empty(0, np.uint8)
        self.block_size = HUGE_PAGE // 8

    def zeros(self, shape: tuple[int, ...], dtype: np.dtype[Any]) -> NDArray[Any]:
        size = math.prod(shape) * dtype.itemsize
        if size > len(self.rest):
            self.block_size = min(4 * self.block_size, 32 * HUGE_PAGE)
            self.rest = allocate(max(size, self.block_size))
        taken, self.rest = self.rest[:size], self.rest[size + -size % 64 :]
        return taken.view(dtype).reshape(shape)

    def bytes(self, size: int) -> NDArray[np.uint8]:
        return self.zeros((size,), np.dtype(np.uint8))

    def owned(self, content: NDArray[np.uint8]) -> NDArray[np.uint8]:
        """`content`, or a copy if it may be part of something larger, such as a model's file."""
        owner: Any = content
        while isinstance(owner, np.ndarray):
            owner = owner.base
        if isinstance(getattr(owner, "obj", owner), mmap.mmap) and content.flags.writeable:
            return content
        (copy := self.bytes(len(content)))[:] = content
        return copy


class MissingWeight(Exception):
    pass


class Weight:
    """Bytes that kernels read. Only those of a model that may be cached have a digest."""

    def __init__(self, content: NDArray[np.uint8], digest: str = "") -> None:
        self.content, self.digest = content, digest

    def __reduce__(self) -> tuple[Any, ...]:
        return _unpickled, (self.content,)

    def store(self) -> None:
        if file := open_entry(MODELS, self.digest):
            file.close()
        else:
            write_entry(MODELS, self.digest, [self.content.data])


_in_memory: weakref.WeakValueDictionary[str, Weight] = weakref.WeakValueDictionary()


def shared_weight(space: WeightSpace, content: NDArray[np.uint8]) -> Weight:
    """The process's one copy of these bytes."""
    key = digest(content.data)
    return _in_memory.get(key) or _in_memory.setdefault(key, Weight(space.owned(content), key))


def _unpickled(content: NDArray[np.uint8]) -> Weight:
    return shared_weight(WeightSpace(), content)


def stored_weight(space: WeightSpace, key: str, size: int) -> Weight:
    """It is read and not mapped, since somebody else can change the file."""
    if (weight := _in_memory.get(key)) is not None:
        return weight
    if file := open_entry(MODELS, key):
        content = space.bytes(size)
        with suppress(OSError), file:
            if read_through(file, content.data) == key:
                return _in_memory.setdefault(key, Weight(content, key))
        remove(MODELS, key)
    raise MissingWeight
