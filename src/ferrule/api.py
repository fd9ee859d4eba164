"""The functions at the top of the package."""

from __future__ import annotations

import os
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

from ferrule.compiler.model_files import source_in_file, source_through_cache
from ferrule.compiler.options import Options
from ferrule.compiler.program import Program
from ferrule.compiler.request import Request, Shapes
from ferrule.compiler.source import Source
from ferrule.compiler.state import StatefulProgram
from ferrule.errors import GraphError, ModelError
from ferrule.forking import no_fork
from ferrule.formats.detection import format_for, format_of, head_of, is_ferrule

if TYPE_CHECKING:
    from ferrule.c_library.building import Library
    from ferrule.ir import Graph

# Formats and graphs are imported when they are needed, since a session that starts from the cache needs neither.


def load(source: str | os.PathLike[str] | bytes) -> Graph:
    """Read a model from a file or from its bytes: .ferrule, SameDiff, or ONNX in any form, told apart by content."""
    with no_fork():
        from ferrule.compiler.lazy_graph import graph_of
    return graph_of(open_model(source))


def open_model(model: Any) -> Source:
    if not is_ferrule(head_of(model)):
        return source_through_cache(model, _read)
    with no_fork():
        from ferrule.formats.native import open_native
    return source_in_file(open_native(model))


def _read(source: Any, data_files: list[tuple[Path, Path]]) -> Graph:
    with no_fork():
        format = format_of(source)
    match format:
        case "ferrule":
            with no_fork():
                from ferrule.formats.native import open_native
            return open_native(source).graph()
        case "samediff":
            with no_fork():
                from ferrule.formats.samediff import load_samediff
            return load_samediff(source)
        case "onnx text":
            with no_fork():
                from ferrule.formats.onnx.text_forms import load_onnx_text
            return load_onnx_text(source, data_files)
        case "safetensors":
            raise ModelError(
                f"{source if isinstance(source, str | os.PathLike) else 'the buffer'} is a safetensors file, which "
                "holds weights and no graph; put them into a model with `ferrule convert MODEL NEW --weights FILE`"
            )
    with no_fork():
        from ferrule.formats.onnx import load_onnx
    return load_onnx(source, data_files)


def save(graph: Graph, path: str | os.PathLike[str]) -> None:
    """Write a model in the format that the suffix names: .ferrule, .onnx or .fb (SameDiff).

    .json, .textproto and .onnxtxt are ONNX's text forms, and .safetensors takes the weights alone. A file that is there
    already stays whole until the new one is.
    """
    with no_fork():
        from ferrule.ir import Graph
        from ferrule.ir.editing import follow_edits
    if not isinstance(graph, Graph):
        raise GraphError(f"save takes a Graph and then a path, not {type(graph).__name__}")
    if not isinstance(path, str | os.PathLike):
        raise GraphError(f"save takes the path of a file, not {type(path).__name__}")
    follow_edits(graph)
    match format_for(path):
        case "ferrule":
            with no_fork():
                from ferrule.formats.native import save_native
            save_native(graph, path)
        case "samediff":
            with no_fork():
                from ferrule.formats.samediff import save_samediff
            save_samediff(graph, path)
        case "safetensors":
            with no_fork():
                from ferrule.formats.safetensors import save_weights
            save_weights(graph, path)
        case _:
            with no_fork():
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
    too. `shapes` fixes sizes of inputs, except where it has a string. Any other size stays open. `state` names
    for some inputs an output that the program keeps, and feeds to that input in the next run.
    """
    options = Options(device, threads, precision)
    source = _source("compile", graph, outputs, state)
    return (StatefulProgram if state else Program)(source, options).prepare(shapes)


def build(
    graph: Graph,
    folder: str | os.PathLike[str],
    *,
    name: str | None = None,
    target: str = "host",
    precision: str = "full",
    outputs: Sequence[str] | None = None,
    shapes: Shapes | None = None,
    state: Mapping[str, str] | None = None,
    general: bool = False,
) -> Library:
    """Write `graph` into `folder` as a C library for Linux: an object file, a header, the weights and an example.

    `name` starts the names of the files and functions, and defaults to the folder's. `target` is "host" or a family of
    processors, such as "x86-64-avx2" or "aarch64-dotprod". With `general`, the code assumes nothing of open sizes that
    the model does not require, and may be slower. The other options are those of `compile`.
    """
    with no_fork():
        from ferrule.c_library.building import build_library
        from ferrule.c_library.targets import device_for
    device = device_for(target, half=Options(precision=precision).precision == "half")
    source, request = _source("build", graph, outputs, state), Request(shapes or {}, is_general=general)
    with no_fork():
        return build_library(source, bool(state), device, request, folder, name)


def _source(caller: str, graph: Graph, outputs: Sequence[str] | None, state: Mapping[str, str] | None) -> Source:
    with no_fork():
        from ferrule.compiler.lazy_graph import source_of
        from ferrule.ir import Graph
    if not isinstance(graph, Graph):
        raise GraphError(f"{caller} takes a Graph, not {type(graph).__name__}; read a file with ferrule.load first")
    source = source_of(graph)
    if outputs is not None:
        names = [outputs] if isinstance(outputs, str) else list(outputs)
        names += [name for name in (state or {}).values() if name not in names]
        source = source.derived("with_outputs", names)
    return source.derived("with_state", dict(state)) if state else source
