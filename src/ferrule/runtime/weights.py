"""Lasting memory for weights. Equal ones are held once in a process, and once in the cache."""

from __future__ import annotations

import math
import mmap
import threading
import weakref
from collections import deque
from collections.abc import Sequence
from contextlib import suppress
from typing import TYPE_CHECKING, Any, NoReturn

import numpy as np

from ferrule.cache import MODELS, digest, open_entry, read_through, remove, write_entry
from ferrule.runtime.system import HUGE_PAGE, allocate, unpinned, usable_cores
from ferrule.threads import start_thread

if TYPE_CHECKING:
    from numpy.typing import NDArray

# Touching, filling and hashing memory is work for several cores.
BYTES_A_READER, MOST_READERS = 16 << 20, 8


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
        """`content`, or an aligned copy if it may be part of something larger, such as a model's file."""
        owner: Any = content
        while (base := getattr(owner, "base", getattr(owner, "obj", None))) is not None:
            owner = base
        is_whole = getattr(owner, "nbytes", None) == len(content) or isinstance(owner, mmap.mmap)
        if is_whole and content.ctypes.data % 64 == 0:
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


def stored_weights(wanted: Sequence[tuple[str, int]]) -> list[Weight]:
    """Given each one's digest and size. They are read and not mapped, since somebody else can change the files."""
    space, found = WeightSpace(), {key: _in_memory.get(key) for key, _ in wanted}
    missing = deque((key, space.bytes(size)) for key, size in dict(wanted).items() if found[key] is None)

    def read_all() -> None:
        with suppress(IndexError):
            while True:
                key, content = missing.popleft()
                found[key] = _read(key, content)

    count = min(sum(len(content) for _, content in missing) // BYTES_A_READER, usable_cores() - 1, MOST_READERS)
    helpers = [threading.Thread(target=read_all, name="ferrule-reader") for _ in range(count)]
    with unpinned():
        for helper in helpers:
            start_thread(helper)
    read_all()
    for helper in helpers:
        helper.join()
    return [found[key] or _refuse() for key, _ in wanted]


def _read(key: str, content: NDArray[np.uint8]) -> Weight | None:
    if file := open_entry(MODELS, key):
        with suppress(OSError), file:
            if read_through(file, content.data) == key:
                return _in_memory.setdefault(key, Weight(content, key))
        remove(MODELS, key)
    return None


def _refuse() -> NoReturn:
    raise MissingWeight
