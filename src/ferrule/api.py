"""The functions at the top of the package."""

from __future__ import annotations

import os
from collections.abc import Sequence

from ferrule.compiler.program import Options, Program, Shapes, with_outputs
from ferrule.ir import Graph


def load(source: str | os.PathLike[str] | bytes) -> Graph:
    """Read an ONNX model from a file or from its bytes."""
    from ferrule.formats.onnx import load_onnx

    return load_onnx(source)


def compile(
    graph: Graph,
    device: str = "cpu",
    *,
    threads: int | None = None,
    precision: str = "full",
    outputs: Sequence[str] | None = None,
    shapes: Shapes | None = None,
) -> Program:
    """A program that runs `graph` on "cpu" or on the NumPy "reference". Later edits of the graph do not reach it.

    `threads` defaults to every core that the process may use. `outputs` names the values to return, intermediate ones
    too. `shapes` compiles at once for these input shapes, in which a string leaves a size open.
    """
    program = Program(with_outputs(graph, outputs), Options(device, threads, precision))
    if shapes is not None:
        program._prepare(shapes)
    return program
