"""The graph that `ferrule.load` returns. Compiling it untouched lets the cache serve, since it still is its file."""

from __future__ import annotations

import copy
from typing import Any

from ferrule.compiler.interface import stand_ins
from ferrule.compiler.source import Source
from ferrule.ir import Graph
from ferrule.ir.editing import follow_edits


class LazyGraph(Graph):
    """Its nodes are built when they are first asked for. Until then it cannot have been edited."""

    def __init__(self, source: Source) -> None:
        self.source: Source | None = source
        self.is_compiled = False
        self.name, self.metadata = source.interface.name, copy.deepcopy(source.interface.metadata)

    def __getattr__(self, name: str) -> Any:
        if name not in ("inputs", "results"):
            raise AttributeError(f"'Graph' object has no attribute {name!r}")
        if (source := self.source) is not None:
            graph = source.own_graph() if self.is_compiled else source.open()
            # In one step, so that two threads cannot each contribute a half.
            opened = vars(self).setdefault("opened", graph)
            vars(self).setdefault("inputs", opened.inputs)
            vars(self).setdefault("results", opened.results)
            self.source = None
        return vars(self)[name]

    @property
    def output_names(self) -> list[str]:
        return super().output_names if (source := self.source) is None else list(source.interface.output_names)


def graph_of(source: Source) -> Graph:
    return source.open() if source.build is None else LazyGraph(source)


def source_of(graph: Graph) -> Source:
    """What later edits of `graph` do not reach."""
    if isinstance(graph, LazyGraph) and (source := graph.source) is not None:
        graph.is_compiled = True
        return source
    follow_edits(graph)  # An input may have been left out though its sizes are needed.
    return Source.of(graph.copy())


def inputs_of(graph: Graph) -> Graph:
    """A graph with the same inputs, for making up values for them. It must not be edited."""
    source = graph.source if isinstance(graph, LazyGraph) else None
    if source is None:
        return graph
    if any("int" in (type.dtype_name or "") for type in source.interface.inputs.values()):
        return source.open()  # What reads an index decides its range.
    return Graph(stand_ins(source.interface.inputs), {})
