"""Files that save work for the next process. The cache may be missing, read-only, damaged or shared: all are misses."""

from __future__ import annotations

import os
import sys
import threading
from collections.abc import Callable, Iterable
from contextlib import suppress
from pathlib import Path
from queue import SimpleQueue
from typing import Any, BinaryIO

from blake3 import blake3

from ferrule.errors import UnsupportedError
from ferrule.files import atomic_write
from ferrule.forking import no_fork
from ferrule.threads import start_thread

# The two shelves: machine code, and everything that is kept for whole models.
OBJECTS, MODELS = "objects", "models"
MAX_OBJECT_BYTES = 256 << 20
DEFAULT_MODEL_MEGABYTES = 8192
_DIGEST_BYTES = 32
_CHUNK_BYTES = 256 << 10


# In a thread that writes later: the folder as it was when the work was asked for.
_settled = threading.local()


def cache_folder() -> Path | None:
    if hasattr(_settled, "folder"):
        return _settled.folder
    if chosen := os.environ.get("FERRULE_CACHE_DIR"):
        return Path(chosen)
    try:
        usual = {"win32": "~/AppData/Local", "darwin": "~/Library/Caches"}.get(sys.platform, "~/.cache")
        return Path(os.environ.get("XDG_CACHE_HOME") or usual).expanduser() / "ferrule"
    except RuntimeError:  # There is no home folder.
        return None


def capacity(shelf: str) -> int:
    if shelf == OBJECTS:
        return MAX_OBJECT_BYTES
    megabytes = os.environ.get("FERRULE_CACHE_MB") or str(DEFAULT_MODEL_MEGABYTES)
    if not megabytes.isdecimal():
        raise UnsupportedError(f"FERRULE_CACHE_MB={megabytes!r} is not a size; give whole megabytes, or 0 for no cache")
    return int(megabytes) << 20


def digest(*parts: Any) -> str:
    """Of texts and buffers, one after the other."""
    state = blake3()
    for part in parts:
        state.update(part.encode(errors="backslashreplace") + b"\0" if isinstance(part, str) else part)
    return state.hexdigest()


def read_through(file: BinaryIO, destination: memoryview | None = None) -> str:
    """The digest of the rest of a file, which also fills `destination`. Each piece is hashed while it is in cache."""
    state, spare, start = blake3(), memoryview(bytearray(_CHUNK_BYTES)), 0
    while True:
        room = spare if destination is None else destination[start : start + _CHUNK_BYTES]
        if not (count := file.readinto(room)):  # type: ignore[attr-defined]
            return state.hexdigest()
        state.update(room[:count])
        start += count


def open_entry(shelf: str, key: str) -> BinaryIO | None:
    """An entry as it was written, for the caller to check. Opening it keeps it from being trimmed soon."""
    if (folder := cache_folder()) is None or not os.path.isfile(path := folder / shelf / key):
        return None
    with suppress(OSError):
        os.utime(path)
    with suppress(OSError):
        return path.open("rb", buffering=0)
    return None


def write_entry(shelf: str, key: str, parts: Iterable[Any]) -> bool:
    if (folder := cache_folder()) is None:
        return False
    with suppress(OSError):
        folder.mkdir(0o700, parents=True, exist_ok=True)
        (folder / shelf).mkdir(0o700, exist_ok=True)
        with atomic_write(folder / shelf / key) as file:
            file.writelines(parts)
        return True
    return False


def remove(shelf: str, key: str) -> None:
    if (folder := cache_folder()) is not None:
        with suppress(OSError):
            (folder / shelf / key).unlink()


def read(shelf: str, key: str) -> bytes | None:
    """What `write` stored, if it is whole."""
    if (file := open_entry(shelf, key)) is None:
        return None
    with suppress(OSError), file:
        seal, content = file.read(_DIGEST_BYTES), file.read()
        return content if seal.hex() == digest(key, content) else None
    return None


def write(shelf: str, key: str, content: bytes) -> bool:
    written = write_entry(shelf, key, [bytes.fromhex(digest(key, content)), content])
    if key.startswith("00"):  # Keys are hashes, so this is one write in 256. Whoever writes much trims at once.
        trim(shelf)
    return written


def trim(shelf: str) -> None:
    """Remove the entries that were used longest ago until the rest fit."""
    if (folder := cache_folder()) is None:
        return
    room = capacity(shelf)
    with suppress(OSError):
        files = [(entry.stat(), entry.path) for entry in os.scandir(folder / shelf)]
        for status, path in sorted(files, key=lambda pair: -pair[0].st_mtime):
            if (room := room - status.st_size) < 0:
                with suppress(OSError):
                    os.unlink(path)


# By the key of what each writes.
_writers: dict[str, threading.Thread] = {}


def write_later(key: str, work: Callable[[], None]) -> None:
    """Do `work` on a thread that yields to all others. Neither a fork nor the end of the process cuts it short."""
    started, folder = SimpleQueue[None](), cache_folder()

    def run() -> None:
        with no_fork():
            started.put(None)
            _settled.folder = folder and folder.absolute()
            if sys.platform == "linux":  # There a priority belongs to one thread.
                with suppress(OSError):
                    os.nice(19)
            work()

    thread = threading.Thread(target=run, name="ferrule-cache", daemon=False)
    try:
        start_thread(thread)
    except RuntimeError:  # The interpreter is ending, or the system allows no more threads.
        return
    for old in [old for old, other in list(_writers.items()) if not other.is_alive()]:
        _writers.pop(old, None)
    _writers[key or str(thread.ident)] = thread
    started.get()


def finish_writing(key: str | None = None) -> None:
    """Wait for the work on one key, or for all."""
    for each, thread in list(_writers.items()):
        if key in (None, each):
            thread.join()
