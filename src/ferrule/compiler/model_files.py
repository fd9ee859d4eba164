"""Models that were loaded before, known by their content.

Loading one again reads only its interface. Its graph is built when somebody looks at it or code has to be compiled.
The user's files may have been replaced by then, so the cache has a copy of each. A .ferrule file needs none, since it
is held whole.
"""

from __future__ import annotations

import io
import json
import os
import time
import weakref
from collections.abc import Callable, Iterator
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any, BinaryIO

from blake3 import blake3

from ferrule.cache import MODELS, capacity, digest, open_entry, read, read_through, remove, write, write_entry
from ferrule.compiler.interface import Interface, input_types
from ferrule.compiler.source import Source, version_digest
from ferrule.errors import ModelError

if TYPE_CHECKING:
    from ferrule.formats.native.reader import File
    from ferrule.ir import Graph

# Up to these sizes a .ferrule file's graph and weights are checked by `load`, and not only when first needed.
MOST_BYTES_BUILT_AT_ONCE, MOST_BYTES_CHECKED_AT_ONCE = 1 << 20, 64 << 20
# File times come from a clock that ticks this seldom, in nanoseconds.
_CLOCK_TICK = 20_000_000
# Some file systems keep whole pairs of seconds.
_COARSEST_TICK = 3_000_000_000
LEAST_REMEMBERED_BYTES = 16 << 20
_CHUNK_BYTES = 1 << 20

# Reads a model, and adds to the list each other file that it read, as it was named and as that name resolved.
Reader = Callable[[Any, list[tuple[Path, Path]]], "Graph"]
Place = Path | bytes


def source_in_file(file: File) -> Source:
    """A .ferrule file's digest covers its weights too, so it can name what is compiled from it."""
    size = len(file.header) + len(file.weights)
    graph = file.graph() if size <= MOST_BYTES_BUILT_AT_ONCE else None
    if graph is None and size <= MOST_BYTES_CHECKED_AT_ONCE:
        file.check_weights()
    summary = file.summary()
    interface = Interface(summary.name, summary.metadata, input_types(summary.parameters), summary.output_names)
    return Source(interface, digest(file.digest) if _fits(size) else None, graph, file.graph)


def source_through_cache(model: Any, reader: Reader) -> Source:
    place = Path(model).absolute() if isinstance(model, str | os.PathLike) else model
    start = time.time_ns() - _CLOCK_TICK
    if (content := _content_digest(place)) is None:
        return Source.of(reader(model, []))
    if (stored := read(MODELS, digest(version_digest(), content))) is not None:
        companions, _, text = stored.partition(b"\n")
        files = _Files(place, content, json.loads(companions), reader)
        if files.companions_are_current() and files.hold_copies():
            return Source(Interface.parse(text), files.key, None, files.graph)

    others: list[tuple[Path, Path]] = []
    graph = reader(model, others)
    with suppress(OSError, ValueError):
        names = {str(named.relative_to(place.parent)): _content_digest(named) for named, _ in others}
        files, interface = _Files(place, content, names, reader), Interface.of(graph).dump()
        # What was hashed must be what was read.
        is_same = isinstance(place, bytes) or place.stat().st_ctime_ns < start or _content_digest(place) == content
        is_same &= all(resolved.stat().st_ctime_ns < start for _, resolved in others) and all(names.values())
        if is_same and interface and _fits(sum(_size(each) for each, _ in files.all())):
            return Source(Interface.of(graph), files.key, graph, files.graph, partial(files.store, interface))
    return Source.of(graph)


class _Files:
    """A model's file, and those beside it that it was read from: their names, and their digests."""

    def __init__(self, place: Place, content: str, companions: dict[str, Any], reader: Reader) -> None:
        self.place, self.content, self.companions, self.reader = place, content, companions, reader
        self.key = digest(content, *map(str, companions.values()))
        self.copies: list[BinaryIO] = []
        weakref.finalize(self, _close, self.copies)

    def all(self) -> list[tuple[Place, str]]:
        folder = self.place.parent if isinstance(self.place, Path) else Path()
        return [(self.place, self.content), *((folder / name, content) for name, content in self.companions.items())]

    def companions_are_current(self) -> bool:
        """A link might lead out of the folder, which only the reader can judge. Equal content is harmless."""
        if self.companions and isinstance(self.place, bytes):
            return False
        return all(_content_digest(place) == content for place, content in self.all()[1:])

    def hold_copies(self) -> bool:
        """While they are open, trimming the cache cannot take them away."""
        _close(self.copies)
        self.copies[:] = filter(None, (open_entry(MODELS, content) for _, content in self.all()))
        if is_whole := len(self.copies) == len(self.all()):
            self.place = self.place if isinstance(self.place, Path) else b""
        return is_whole

    def store(self, interface: bytes) -> bool:
        for place, content in self.all():
            with suppress(OSError), _opened(place) as file:
                write_entry(MODELS, content, _checked(file, content))
        entry = json.dumps(self.companions).encode() + b"\n" + interface
        return self.hold_copies() and write(MODELS, digest(version_digest(), self.content), entry)

    def graph(self) -> Graph:
        with suppress(ModelError):
            if isinstance(self.place, Path) and self._is_current():
                graph = self.reader(self.place, [])
                if self._is_current():
                    return graph
        with suppress(OSError):
            return self._from_copies()
        for _, content in self.all():
            remove(MODELS, content)  # So that the next load stores it afresh.
        name = "the model" if isinstance(self.place, bytes) else f"{self.place!s:.300}"
        raise ModelError(f"{name} has changed since it was loaded, and its copy in the cache is damaged; load it again")

    def _is_current(self) -> bool:
        return all(_content_digest(place) == content for place, content in self.all())

    def _from_copies(self) -> Graph:
        import tempfile

        with tempfile.TemporaryDirectory() as folder:
            names = [self.place.name if isinstance(self.place, Path) else "model", *self.companions]
            for name, copy, (_, content) in zip(names, self.copies, self.all(), strict=True):
                (path := Path(folder, name)).parent.mkdir(parents=True, exist_ok=True)
                with path.open("xb") as file:
                    file.writelines(_checked(_Positioned(copy), content))
            return self.reader(Path(folder, names[0]), [])


class _Positioned:
    """Reads a file from its start, without moving the position that threads and forked processes share."""

    def __init__(self, file: BinaryIO) -> None:
        self.file, self.position = file, 0

    def read(self, size: int) -> bytes:
        if hasattr(os, "pread"):
            content = os.pread(self.file.fileno(), size, self.position)
        else:
            self.file.seek(self.position)
            content = self.file.read(size)
        self.position += len(content)
        return content


def _close(files: list[BinaryIO]) -> None:
    for file in files:
        file.close()


def _checked(file: Any, content: str) -> Iterator[bytes]:
    """The pieces of a file, and then an error if they do not have this digest."""
    state = blake3()
    while piece := file.read(_CHUNK_BYTES):
        state.update(piece)
        yield piece
    if state.hexdigest() != content:
        raise OSError("the file has changed")


def _opened(place: Place) -> BinaryIO:
    return io.BytesIO(place) if isinstance(place, bytes) else place.open("rb", buffering=0)


def _fits(size: int) -> bool:
    return 0 < size <= capacity(MODELS) // 3


def _size(place: Place) -> int:
    return len(place) if isinstance(place, bytes) else place.stat().st_size


def _content_digest(place: Any) -> str | None:
    with suppress(OSError, ValueError):
        if (isinstance(place, bytes) or (isinstance(place, Path) and place.is_file())) and _fits(_size(place)):
            return _digest_of_file(place) if isinstance(place, Path) else digest(place)
    return None


def _digest_of_file(path: Path) -> str:
    """A large file is hashed once. Any write moves its time of change, which no program can set."""

    def identity() -> tuple[int, ...]:
        status = os.fstat(file.fileno())
        return status.st_dev, status.st_ino, status.st_mtime_ns, status.st_size, status.st_ctime_ns

    with path.open("rb", buffering=0) as file:
        *_, size, changed = before = identity()
        # On Windows that time is the file's creation, and a write within the same tick would not move it anywhere.
        is_known = size >= LEAST_REMEMBERED_BYTES and os.name == "posix" and changed < time.time_ns() - _COARSEST_TICK
        if is_known and (known := read(MODELS, digest(str(path), repr(before)))) is not None:
            return known.decode()
        content = read_through(file)
        if is_known and identity() == before:
            write(MODELS, digest(str(path), repr(before)), content.encode())
        return content
