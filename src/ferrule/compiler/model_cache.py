"""Models that were loaded before, known by their content.

Loading one again reads only a summary. Its graph is opened when somebody looks at it or a variant has to be compiled,
and let go of afterwards, so that weights are held once: packed. The graph comes from a copy in the cache, because the
user's file may have been replaced by then. A .ferrule file is read whole, and so needs no copy.
"""

from __future__ import annotations

import copy
import os
import pickle
import sys
import time
import weakref
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from functools import cache, partial
from importlib.util import find_spec
from itertools import accumulate
from pathlib import Path
from typing import TYPE_CHECKING, Any, BinaryIO

import numpy as np

from ferrule.backends.device import compiling
from ferrule.cache import MODELS, capacity, digest, open_entry, read, read_through, remove, write, write_entry
from ferrule.compiler.source import Change, Source
from ferrule.errors import ModelError
from ferrule.formats.summary import Summary
from ferrule.ir import Graph

if TYPE_CHECKING:
    from ferrule.formats.native.reader import File

# A smaller model is quick to compile anyway.
LEAST_BYTES = 1 << 20
# Up to this size the weights of a .ferrule file are checked by `load`, and not only when they are first needed.
MOST_BYTES_CHECKED_AT_ONCE = 64 << 20
_ALIGNMENT = 64
# File times come from a clock that ticks this seldom, in nanoseconds.
_CLOCK_TICK = 20_000_000
_CANNOT_PICKLE = (pickle.PicklingError, AttributeError, TypeError, RecursionError)

# Reads a model, and adds to the list each other file that it read, as it was named and as that name resolved.
Reader = Callable[[Any, list[tuple[Path, Path]]], Graph]


@dataclass(frozen=True)
class _Entry:
    summary: Summary
    # The other files that the model was read from: as named, as resolved, and their digests.
    companions: list[tuple[Path, Path, str | None]]
    # The stored graph: its digest, and the sizes of its pickle and of the arrays after that.
    graph: str
    sizes: list[int]


class CachedSource(Source):
    def __init__(self, key: str | None, summary: Summary, build: Callable[[], Graph], at_hand: Graph | None) -> None:
        self.key, self.summary, self.build = key, summary, build
        self.at_hand = [] if at_hand is None else [at_hand]
        self.inputs = {op.label: op() for op in summary.parameters}
        self.output_names, self.metadata = summary.output_names, summary.metadata

    def open(self) -> Graph:
        """A graph of the caller's own."""
        with suppress(IndexError):
            return self.at_hand.pop()
        return self.build()

    def close(self) -> None:
        self.at_hand.clear()

    def derived(self, description: str, change: Change) -> Source:
        if self.key is None:
            return Source(change(self.open()))
        key, at_hand = digest(self.key, description), None
        if (stored := read(MODELS, key)) is None:
            at_hand = change(self.open())
            write(MODELS, key, stored := pickle.dumps(Summary.of(at_hand)))
        self.close()
        return CachedSource(key, pickle.loads(stored), lambda: change(self.open()), at_hand)


class CachedGraph(Graph):
    """A graph whose nodes are built when they are first asked for. Until then it cannot have been edited."""

    def __init__(self, source: CachedSource) -> None:
        self._source = source
        self.name, self.metadata = source.summary.name, copy.deepcopy(source.summary.metadata)

    def __getattr__(self, name: str) -> Any:
        if name not in ("inputs", "results"):
            raise AttributeError(f"'Graph' object has no attribute {name!r}")
        graph = self._source.open()
        # In one step, so that two threads cannot each contribute a half.
        opened = vars(self).setdefault("_opened", graph)
        vars(self).setdefault("inputs", opened.inputs)
        vars(self).setdefault("results", opened.results)
        return vars(self)[name]

    @property
    def output_names(self) -> list[str]:
        return list(self._source.output_names) if _is_untouched(self) else super().output_names


def _is_untouched(graph: Graph) -> bool:
    return isinstance(graph, CachedGraph) and vars(graph).keys().isdisjoint(("inputs", "results"))


def source_of(graph: Graph) -> Source:
    """What later edits of `graph` do not reach."""
    return vars(graph)["_source"] if _is_untouched(graph) else Source(graph.copy())


def inputs_of(graph: Graph) -> Graph:
    """A graph with the same inputs, for callers that would open a cached one only to read those."""
    return Graph(source_of(graph).inputs.values(), {}) if _is_untouched(graph) else graph


def graph_in_file(file: File) -> Graph:
    """The graph of a .ferrule file. Its digest covers the weights too, so it can name the plans."""
    size = len(file.header) + len(file.weights)
    if size < LEAST_BYTES:
        return file.graph()
    if size <= MOST_BYTES_CHECKED_AT_ONCE:
        file.check_weights()
    key = digest(_generator_digest(), file.digest) if size <= capacity(MODELS) // 3 else None
    return CachedGraph(CachedSource(key, file.summary(), file.graph, None))


def load_through_cache(model: Any, reader: Reader) -> Graph:
    if isinstance(model, str | os.PathLike):
        place: Any = Path(model).absolute()
    else:
        place = model if isinstance(model, bytes) else None
    if (content := _content_digest(place)) is None:
        return reader(model, [])
    alone = digest(_generator_digest(), content)
    # Where a model has other files, the same bytes in another folder are another model.
    with_companions = digest(alone, str(place.parent)) if isinstance(place, Path) else ""
    for key in filter(None, (alone, with_companions)):
        entry = pickle.loads(stored) if (stored := read(MODELS, key)) else None
        if entry and _is_current(entry) and (file := open_entry(MODELS, entry.graph)):
            return _cached_graph(key, entry, file, partial(_read_again, place, content, entry, reader), None)

    start, others = time.time_ns() - _CLOCK_TICK, list[tuple[Path, Path]]()
    graph = reader(model, others)
    key = with_companions if others else alone
    with suppress(OSError, *_CANNOT_PICKLE):
        size = sum(_size(each) for each in (place, *(resolved for _, resolved in others)))
        if not LEAST_BYTES <= size <= capacity(MODELS) // 3 or _content_digest(place) != content:
            return graph
        companions = [(named, resolved, _content_digest(resolved)) for named, resolved in others]
        if any(resolved.stat().st_ctime_ns >= start for _, resolved in others):
            return graph  # What was hashed may not be what was read.
        entry = _Entry(Summary.of(graph), companions, *_store(graph))
        if (file := open_entry(MODELS, entry.graph)) is not None:
            write(MODELS, key, pickle.dumps(entry))
            return _cached_graph(key, entry, file, partial(_read_again, place, content, entry, reader), graph)
    return graph


def _cached_graph(
    key: str, entry: _Entry, file: BinaryIO, fallback: Callable[[], Graph], at_hand: Graph | None
) -> Graph:
    def build() -> Graph:
        return _restore(file, entry) or fallback()

    weakref.finalize(build, file.close)  # While it is open, trimming the cache cannot take it away.
    key = digest(key, *(str(content) for _, _, content in entry.companions))
    return CachedGraph(CachedSource(key, entry.summary, build, at_hand))


def _size(place: Path | bytes) -> int:
    return len(place) if isinstance(place, bytes) else place.stat().st_size


def _content_digest(place: Path | bytes | None) -> str | None:
    with suppress(OSError, ValueError):
        if isinstance(place, bytes) and LEAST_BYTES <= len(place) <= capacity(MODELS) // 3:
            return digest(place)
        if isinstance(place, Path) and place.is_file() and _size(place) <= capacity(MODELS) // 3:
            with place.open("rb", buffering=0) as file:
                return read_through(file)
    return None


def _is_current(entry: _Entry) -> bool:
    return all(
        Path(os.path.realpath(named)) == resolved and _content_digest(resolved) == content is not None
        for named, resolved, content in entry.companions
    )


def _read_again(place: Path | bytes, content: str, entry: _Entry, reader: Reader) -> Graph:
    with suppress(ModelError):
        graph = reader(place, [])
        if isinstance(place, bytes) or (_content_digest(place) == content and _is_current(entry)):
            remove(MODELS, entry.graph)  # So that the next load stores it afresh.
            return graph
    raise ModelError(
        f"{place!s:.300} has changed since it was loaded, and its copy in the cache is damaged; load it again"
    )


def _store(graph: Graph) -> tuple[str, list[int]]:
    arrays: list[pickle.PickleBuffer] = []
    parts = [memoryview(pickle.dumps(graph, 5, buffer_callback=arrays.append)), *(array.raw() for array in arrays)]
    padded = [piece for part in parts for piece in (part, bytes(-len(part) % _ALIGNMENT))]
    write_entry(MODELS, key := digest(*padded), padded)
    return key, [len(part) for part in parts]


def _restore(file: BinaryIO, entry: _Entry) -> Graph | None:
    try:
        with compiling():  # Threads share the file's position.
            file.seek(0)
            content = np.fromfile(file, np.uint8).data.toreadonly()
    except (OSError, ValueError):
        return None
    if digest(content) != entry.graph:
        return None
    starts = accumulate((size + -size % _ALIGNMENT for size in entry.sizes), initial=0)
    pickled, *arrays = (content[start : start + size] for start, size in zip(starts, entry.sizes, strict=False))
    return pickle.loads(pickled, buffers=arrays)


@cache
def _generator_digest() -> str:
    """Changes with any line of ferrule, and with the libraries whose objects or schemas end up in a graph."""
    parts = [sys.version, np.__version__]
    for folder, _, names in sorted(os.walk(os.path.dirname(os.path.dirname(__file__)))):
        for name in sorted(name for name in names if name.endswith(".py")):
            with open(os.path.join(folder, name), "rb", buffering=0) as file:
                parts += [name, digest(file.read())]
    if (onnx := find_spec("onnx")) is not None and onnx.origin:
        parts += sorted(name for name in os.listdir(Path(onnx.origin).parent.parent) if name.startswith("onnx-"))
    return digest(*parts)
