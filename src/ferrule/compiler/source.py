"""Where a program gets its graph when it has to compile."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from typing import Any

from ferrule.ir import Graph, Output

# Edits a private copy of a graph, and returns it or another made of its nodes.
Change = Callable[[Graph], Graph]


class Source:
    """A graph that nobody edits. All that a run needs to know of it is known without opening it."""

    # Names the graph's content, if what is compiled from it may be cached.
    key: str | None = None
    inputs: Mapping[str, Output]
    output_names: list[str]
    metadata: Mapping[str, Any]

    def __init__(self, graph: Graph) -> None:
        self.graph = graph
        self.inputs, self.output_names, self.metadata = graph.inputs, graph.output_names, graph.metadata

    def __reduce__(self) -> tuple[Any, ...]:
        return Source, (self.open(),)

    def open(self) -> Graph:
        """Its inputs are like `inputs`, but may be other nodes with other symbols."""
        return self.graph

    def close(self) -> None:
        """Let go of the graph, if it can be opened again."""

    def derived(self, description: str, change: Change) -> Source:
        """The graph after `change`, which `description` must tell apart from every other."""
        return Source(change(self.graph.copy()))
