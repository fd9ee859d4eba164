"""SameDiff (ND4J, Deeplearning4j) FlatBuffers files: graphs and lone variables, in and out."""

from __future__ import annotations

import os
from collections.abc import Sequence
from pathlib import Path

from ferrule.formats.samediff.reader import Source, is_samediff, read_graph, read_variable, read_variables
from ferrule.formats.samediff.records import Encoding, Variable
from ferrule.formats.storage import saving
from ferrule.ir import Graph

__all__ = [
    "Variable",
    "is_samediff",
    "load_samediff",
    "read_variable",
    "read_variables",
    "save_samediff",
    "write_variable",
]

# The importer and the writer are imported late, since every `ferrule.load` asks `is_samediff`.


def load_samediff(source: Source, *, outputs: Sequence[str] | None = None) -> Graph:
    """The graph in a file or in bytes. `outputs` names what to compute, by default the results that nothing reads."""
    from ferrule.formats.samediff.importer import import_graph

    return import_graph(read_graph(source), [outputs] if isinstance(outputs, str) else outputs)


def save_samediff(
    graph: Graph,
    path: str | os.PathLike[str],
    *,
    layout: str = "current",
    size_prefix: bool = False,
    byte_order: str = "big",
    array_order: str = "C",
) -> None:
    """Write a graph. The defaults are what ND4J writes; the others are "legacy", True, "little" and "F"."""
    from ferrule.formats.samediff.exporter import export_graph
    from ferrule.formats.samediff.rules import RULES
    from ferrule.formats.samediff.writer import to_bytes

    encoding = Encoding(layout, size_prefix, byte_order, array_order)
    data = to_bytes(export_graph(graph, RULES, encoding.is_legacy), encoding)
    with saving(Path(path)) as file:
        file.write(data)


def write_variable(
    variable: Variable,
    path: str | os.PathLike[str] | None = None,
    *,
    layout: str = "current",
    size_prefix: bool = False,
    byte_order: str = "big",
    array_order: str = "C",
) -> bytes:
    """A buffer whose root is this FlatVariable, also written to `path` if there is one."""
    from ferrule.formats.samediff.writer import to_bytes

    data = to_bytes(variable, Encoding(layout, size_prefix, byte_order, array_order))
    if path is not None:
        with saving(Path(path)) as file:
            file.write(data)
    return data
