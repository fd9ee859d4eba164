"""The functions at the top of the package."""

from __future__ import annotations

import os
from collections.abc import Mapping, Sequence
from functools import partial
from pathlib import Path
from typing import Any

from ferrule.compiler.model_cache import load_through_cache, source_of
from ferrule.compiler.program import Options, Program, Shapes, with_outputs
from ferrule.compiler.state import StatefulProgram, with_state
from ferrule.errors import GraphError
from ferrule.ir import Graph


def load(source: str | os.PathLike[str] | bytes) -> Graph:
    """Read an ONNX model from a file or from its bytes."""
    return load_through_cache(source, _read_onnx)


def _read_onnx(source: Any, data_files: list[tuple[Path, Path]]) -> Graph:
    from ferrule.formats.onnx import load_onnx  # Here, since a model that is in the cache needs no importer.

    return load_onnx(source, data_files)


def compile(
    graph: Graph,
    device: str = "cpu",
    *,
    threads: int | None = None,
    precision: str = "full",
    outputs: Sequence[str] | None = None,
    shapes: Shapes | None = None,
    state: Mapping[str, str] | None = None,
) -> Program:
    """A program that runs `graph` on "cpu" or on the NumPy "reference". Later edits of the graph do not reach it.

    `threads` defaults to every core that the process may use. `outputs` names the values to return, intermediate ones
    too. `shapes` compiles at once for these input shapes, in which a string leaves a size open. `state` names
    for some inputs an output that the program keeps, and feeds to that input in the next run.
    """
    if not isinstance(graph, Graph):
        raise GraphError(f"compile takes a Graph, not {type(graph).__name__}; read a file with ferrule.load first")
    source, options = source_of(graph), Options(device, threads, precision)
    if outputs is not None:
        names = [outputs] if isinstance(outputs, str) else list(outputs)
        names += [name for name in (state or {}).values() if name not in names]
        source = source.derived(f"outputs {names}", partial(with_outputs, names=names))
    program = StatefulProgram(with_state(source, state), options) if state else Program(source, options)
    if shapes is not None:
        program._prepare(shapes)
    return program
