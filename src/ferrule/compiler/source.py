"""Where a program gets its graph when it has to compile."""

from __future__ import annotations

import gc
import weakref
from collections.abc import Callable
from functools import cache
from pathlib import Path
from typing import TYPE_CHECKING, Any

from ferrule.cache import MODELS, digest, read, write
from ferrule.compiler.interface import Interface

if TYPE_CHECKING:
    from ferrule.ir import Graph


class Source:
    """A graph that nobody edits. If it can be built again it is let go of, so that weights are held once: packed.

    `key` names its content, if what is compiled from it may be cached. `store` puts in the cache whatever `build`
    needs, and says whether that worked. Until then the graph `at_hand` is kept.
    """

    def __init__(
        self,
        interface: Interface,
        key: str | None,
        at_hand: Graph | None,
        build: Callable[[], Graph] | None = None,
        store: Callable[[], bool] | None = None,
    ) -> None:
        self.interface, self.key, self.at_hand, self.build, self.store = interface, key, at_hand, build, store
        self.parent: Source | None = None

    @staticmethod
    def of(graph: Graph, key: str | None = None) -> Source:
        return Source(Interface.of(graph), key, graph)

    def __reduce__(self) -> tuple[Any, ...]:
        return Source.of, (self.open(), self.key)

    def open(self) -> Graph:
        """The graph, which others may be reading too."""
        return self.at_hand or self.own_graph()

    def own_graph(self) -> Graph:
        if (graph := self.at_hand) is not None:
            return graph.copy()
        assert self.build is not None
        return self.build()

    @property
    def holds_graph(self) -> bool:
        return self.build is not None and self.at_hand is not None

    def close(self) -> bool:
        """Let go of the graph if it can be built again, and say whether it can. This may have to copy a file."""
        if self.parent is not None and not self.parent.close():
            return False
        if (store := self.store) is not None and store():
            self.store = None
        if (can_build := self.build is not None and self.store is None) and self.at_hand is not None:
            inputs = [weakref.ref(value.node) for value in self.at_hand.inputs.values()]
            self.at_hand = None
            if any(
                node() for node in inputs
            ):  # A node that reveals a size is in a cycle. Collecting stalls all threads.
                gc.collect()
        return can_build

    def derived(self, edit: str, *details: Any) -> Source:
        """The graph after the function of this name in `edits.py`, called with `details`, which are plain data."""

        def build() -> Graph:
            from ferrule.compiler import edits

            return getattr(edits, edit)(self.own_graph(), *details)

        if self.key is None:
            return Source.of(build())
        key = digest(self.key, edit, repr(details))
        if (stored := read(MODELS, place := digest(version_digest(), key))) is not None:
            source = Source(Interface.parse(stored), key, None, build)
        else:
            source = Source(Interface.of(graph := build()), key, graph, build)
            if content := source.interface.dump():
                write(MODELS, place, content)
        source.parent = self
        return source


@cache
def version_digest() -> str:
    """Changes with any line of ferrule. All that the cache holds of a model is valid for one version."""
    root = Path(__file__).parent.parent
    return digest(*(part for path in sorted(map(str, root.rglob("*.py"))) for part in _named_content(root, path)))


def _named_content(root: Path, path: str) -> tuple[str, bytes]:
    with open(path, "rb", buffering=0) as file:
        return path.removeprefix(str(root)), file.read()
