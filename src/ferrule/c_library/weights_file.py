"""The file of packed weights: a header of 64 bytes, then each weight as its kernels read it."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any

import numpy as np

from ferrule.cache import digest

MAGIC = b"ferrule weights\n"
HEADER_BYTES = ALIGNMENT = 64
_WORDS_AT_ONCE = 1 << 17


class WeightsFile:
    """Its checksum is the sum, modulo 2**64, of each word after the header times twice its index plus one.

    Pieces can be summed in any order, and since the factors are odd no change of one word goes unseen.
    """

    def __init__(self) -> None:
        self.offsets: dict[str, int] = {}
        self.contents: list[Any] = []
        self.size, self.checksum = HEADER_BYTES, 0

    def add(self, content: Any) -> int:
        """Where these bytes lie in the file. Equal ones are stored once."""
        if (key := digest(content.data)) not in self.offsets:
            self.offsets[key] = self.size
            self.contents.append(content)
            for start in range(0, len(content), 8 * _WORDS_AT_ONCE):
                piece = content[start : start + 8 * _WORDS_AT_ONCE].tobytes()
                words, first = np.frombuffer(piece + bytes(-len(piece) % 8), "<u8"), (self.size + start) // 8
                factors = 2 * np.arange(first, first + len(words), dtype=np.uint64) + np.uint64(1)
                self.checksum = (self.checksum + int((words * factors).sum())) % (1 << 64)
            self.size += len(content) + -len(content) % ALIGNMENT
        return self.offsets[key]

    def header(self, *code: Any) -> bytes:
        """It names the weights and the code that reads them."""
        return (MAGIC + digest(*self.offsets, *code).encode())[:HEADER_BYTES]

    def body(self) -> Iterator[Any]:
        for content in self.contents:
            yield content.data
            yield bytes(-len(content) % ALIGNMENT)
