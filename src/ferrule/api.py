"""The functions at the top of the package."""

from __future__ import annotations

import os
from collections.abc import Mapping, Sequence
from functools import partial
from pathlib import Path
from typing import Any

from ferrule.backends.device import compiling
from ferrule.compiler.model_cache import graph_in_file, inputs_of, load_through_cache, source_of
from ferrule.compiler.program import Options, Program, Shapes, with_outputs
from ferrule.compiler.state import StatefulProgram, with_state
from ferrule.errors import GraphError, ModelError
from ferrule.formats.detection import format_for, format_of, head_of, is_ferrule
from ferrule.ir import Graph
from ferrule.ir.editing import follow_edits


def load(source: str | os.PathLike[str] | bytes) -> Graph:
    """Read a model from a file or from its bytes: .ferrule, SameDiff, or ONNX in any form, told apart by content."""
    if is_ferrule(head_of(source)):
        return _open_native(source)
    return load_through_cache(source, _read)


# Each format is imported when it is needed, since a model that is in the cache needs none. That happens under the lock
# that a fork waits for, or the child could find a module half imported.


def _open_native(source: Any) -> Graph:
    with compiling():
        from ferrule.formats.native import open_native
    return graph_in_file(open_native(source))


def _read(source: Any, data_files: list[tuple[Path, Path]]) -> Graph:
    with compiling():
        format = format_of(source)
    match format:
        case "ferrule":
            return _open_native(source)
        case "samediff":
            with compiling():
                from ferrule.formats.samediff import load_samediff
            return load_samediff(source)
        case "onnx text":
            with compiling():
                from ferrule.formats.onnx.text_forms import load_onnx_text
            return load_onnx_text(source, data_files)
        case "safetensors":
            raise ModelError(
                f"{source if isinstance(source, str | os.PathLike) else 'the buffer'} is a safetensors file, which "
                "holds weights and no graph; put them into a model with `ferrule convert MODEL NEW --weights FILE`"
            )
    with compiling():
        from ferrule.formats.onnx import load_onnx
    return load_onnx(source, data_files)


def save(graph: Graph, path: str | os.PathLike[str]) -> None:
    """Write a model in the format that the suffix names: .ferrule, .onnx or .fb (SameDiff).

    .json, .textproto and .onnxtxt are ONNX's text forms, and .safetensors takes the weights alone. A file that is there
    already stays whole until the new one is.
    """
    if not isinstance(graph, Graph):
        raise GraphError(f"save takes a Graph and then a path, not {type(graph).__name__}")
    if not isinstance(path, str | os.PathLike):
        raise GraphError(f"save takes the path of a file, not {type(path).__name__}")
    follow_edits(graph)
    match format_for(path):
        case "ferrule":
            with compiling():
                from ferrule.formats.native import save_native
            save_native(graph, path)
        case "samediff":
            with compiling():
                from ferrule.formats.samediff import save_samediff
            save_samediff(graph, path)
        case "safetensors":
            with compiling():
                from ferrule.formats.safetensors import save_weights
            save_weights(graph, path)
        case _:
            with compiling():
                from ferrule.formats.onnx.export import save_onnx
            save_onnx(graph, path)


def compile(
    graph: Graph,
    device: str | Any = "cpu",
    *,
    threads: int | None = None,
    precision: str = "full",
    outputs: Sequence[str] | None = None,
    shapes: Shapes | None = None,
    state: Mapping[str, str] | None = None,
) -> Program:
    """A program that runs `graph` on "cpu", "opencl", "cuda", a pyopencl queue or the NumPy "reference".

    Later edits of the graph do not reach it.
    `threads` defaults to every core that the process may use. `outputs` names the values to return, intermediate ones
    too. `shapes` compiles at once for these input shapes, in which a string leaves a size open. `state` names
    for some inputs an output that the program keeps, and feeds to that input in the next run.
    """
    if not isinstance(graph, Graph):
        raise GraphError(f"compile takes a Graph, not {type(graph).__name__}; read a file with ferrule.load first")
    follow_edits(inputs_of(graph))  # An input may have been left out though its sizes are needed.
    source, options = source_of(graph), Options(device, threads, precision)
    if outputs is not None:
        names = [outputs] if isinstance(outputs, str) else list(outputs)
        names += [name for name in (state or {}).values() if name not in names]
        source = source.derived(f"outputs {names}", partial(with_outputs, names=names))
    program = StatefulProgram(with_state(source, state), options) if state else Program(source, options)
    if shapes is not None:
        program._prepare(shapes)
    return program
