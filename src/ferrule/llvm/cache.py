"""Files that save work for the next process. The cache may be missing, read-only, damaged or shared: all are misses."""

from __future__ import annotations

import hashlib
import os
import sys
from contextlib import suppress
from pathlib import Path

from ferrule.files import atomic_write

MAX_OBJECT_BYTES = 256 << 20
_DIGEST_BYTES = 32


def cache_folder() -> Path | None:
    if chosen := os.environ.get("FERRULE_CACHE_DIR"):
        return Path(chosen)
    try:
        usual = {"win32": "~/AppData/Local", "darwin": "~/Library/Caches"}.get(sys.platform, "~/.cache")
        return Path(os.environ.get("XDG_CACHE_HOME") or usual).expanduser() / "ferrule"
    except RuntimeError:  # There is no home folder.
        return None


def _seal(key: str, content: bytes) -> bytes:
    return hashlib.sha256(key.encode() + content).digest()


def read_object(key: str) -> bytes | None:
    if (folder := cache_folder()) is None:
        return None
    try:
        stored = (folder / "objects" / key).read_bytes()
    except OSError:
        return None
    content = stored[_DIGEST_BYTES:]
    return content if stored[:_DIGEST_BYTES] == _seal(key, content) else None


def write_object(key: str, content: bytes) -> None:
    if (folder := cache_folder()) is None:
        return
    with suppress(OSError):
        folder.mkdir(0o700, parents=True, exist_ok=True)
        (folder / "objects").mkdir(0o700, exist_ok=True)
        with atomic_write(folder / "objects" / key) as file:
            file.write(_seal(key, content) + content)
        if key.startswith("00"):  # Keys are hashes, so this is one write in 256.
            trim(folder / "objects", MAX_OBJECT_BYTES)


def trim(folder: Path, limit: int) -> None:
    """Remove the oldest files until the rest fit in `limit` bytes."""
    files = sorted(((path.stat(), path) for path in folder.iterdir()), key=lambda pair: -pair[0].st_mtime)
    for status, path in files:
        limit -= status.st_size
        if limit < 0:
            path.unlink(missing_ok=True)
