"""Linked machine code, and the executable memory that it runs from."""

from __future__ import annotations

import ctypes
import mmap
import struct
import sys
from typing import NamedTuple

from ferrule.errors import UnsupportedError


class Image(NamedTuple):
    """Position-independent code and constants. The last bytes are one address slot for each of `imports`."""

    content: bytes
    # Where each function starts.
    entries: tuple[int, ...]
    # Functions of the C library.
    imports: tuple[str, ...]


class LoadedImage:
    """An image in one mapping of its own, which is unmapped when this object goes."""

    def __init__(self, image: Image) -> None:
        library = ctypes.CDLL("ucrtbase" if sys.platform == "win32" else None)
        slots = b"".join(struct.pack("P", ctypes.cast(library[name], ctypes.c_void_p).value) for name in image.imports)
        content = image.content[: len(image.content) - len(slots)] + slots
        self.memory = mmap.mmap(-1, max(len(content), 1), access=mmap.ACCESS_COPY)
        self.memory.write(content)
        self.address = ctypes.addressof(ctypes.c_char.from_buffer(self.memory))
        _make_executable(ctypes.c_void_p(self.address), ctypes.c_size_t(len(self.memory)))
        self.entries = [self.address + entry for entry in image.entries]


def _make_executable(start: ctypes.c_void_p, size: ctypes.c_size_t) -> None:
    """The memory is never writable and executable at once. Linux clears Arm's instruction cache by itself."""
    if sys.platform == "win32":
        system, execute_read = ctypes.windll.kernel32, 0x20
        is_done = system.VirtualProtect(start, size, execute_read, ctypes.byref(ctypes.c_ulong()))
        system.FlushInstructionCache(ctypes.c_void_p(-1), start, size)
    else:
        is_done = ctypes.CDLL(None).mprotect(start, size, mmap.PROT_READ | mmap.PROT_EXEC) == 0
        if sys.platform == "darwin":
            ctypes.CDLL(None).sys_icache_invalidate(start, size)
    if not is_done:
        raise UnsupportedError(
            "this process may not make memory executable, which generated code needs; "
            "lift that policy (such as systemd's MemoryDenyWriteExecute) or use device='reference'"
        )
