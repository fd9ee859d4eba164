"""What stands in the way of running a graph on a device, found from types and shapes alone."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np

from ferrule.backends.device import Device
from ferrule.compiler.edits import with_constants
from ferrule.compiler.feeds import unknown_name
from ferrule.compiler.options import Options
from ferrule.compiler.request import NeedsInputs, Shapes
from ferrule.compiler.specialize import Job, Scope, Specializer
from ferrule.errors import FeedError, FerruleError, GraphError
from ferrule.ir import Graph, Node, Output, Parameter, TensorType, Type
from ferrule.ir.constraints import Constraints, Symbols
from ferrule.ir.graph import bind_symbols
from ferrule.ir.sizes import Size, Symbol, fresh_symbol, knowing, substitute


def validate(graph: Graph, device: str = "cpu", *, shapes: Shapes | None = None) -> list[str]:
    """Every problem that `graph` would meet on `device`, each as a message. Needs no data and compiles nothing.

    `shapes` gives sizes to open inputs, as for `compile`, so that what depends on those sizes is checked too.
    """
    if not isinstance(graph, Graph):
        raise GraphError(f"validate takes a Graph, not {type(graph).__name__}; read a file with ferrule.load first")
    problems: list[str] = []
    cpu = Options("cpu").open_device()
    try:
        if device not in ("cpu", "reference"):
            Options(device).open_device()
    except FerruleError as error:
        problems.append(str(error))  # What is wrong with the graph itself can still be found.
    graph, shapes = graph.copy(), shapes or {}
    stored = [name for name, value in graph.inputs.items() if getattr(value.op, "default", None) is not None]
    graph = with_constants(graph, [name for name in stored if name not in shapes])
    _specialize(graph, shapes, cpu, problems)
    return list(dict.fromkeys(problems))


def _input_types(graph: Graph, shapes: Shapes, problems: list[str]) -> dict[str, Type]:
    """The types that `shapes` gives to the inputs, where they fit."""
    types: dict[str, Type] = {}
    for name, shape in shapes.items():
        try:
            if name not in graph.inputs:
                raise unknown_name("input", name, graph.inputs)
            types[name] = _input_type(name, graph.inputs[name], shape)
        except FerruleError as error:
            problems.append(str(error))
    return types


def _input_type(name: str, value: Output, shape: Sequence[int | str]) -> Type:
    if not all(isinstance(size, str) or (isinstance(size, int | np.integer) and size >= 0) for size in shape):
        raise FeedError(f"input {name!r} cannot have the shape {shape}; give whole numbers from 0 up, or names")
    declared: Sequence[Size] = value.shape if isinstance(value.type, TensorType) else [fresh_symbol() for _ in shape]
    pairs = list(zip(declared, shape, strict=False))
    if len(declared) != len(shape) or any(isinstance(a, int) and not isinstance(b, str) and a != b for a, b in pairs):
        raise FeedError(f"input {name!r} is {value.type}, so it cannot have the shape {list(shape)}")
    if value.type.dtype is None:
        return value.type
    return TensorType(value.type.dtype, tuple(old if isinstance(new, str) else int(new) for old, new in pairs))


def _specialize(graph: Graph, shapes: Shapes, cpu: Device, problems: list[str]) -> None:
    """Whatever cannot be built, as far as types tell, is added to `problems`."""
    types = _input_types(graph, shapes, problems)
    sizes: dict[Symbol, Size] = {}
    for name, type in types.items():
        learnt: dict[Symbol, Size] = {}
        bind_symbols(graph.inputs[name].type, type, learnt)
        sizes = {symbol: size for symbol, size in learnt.items() if isinstance(size, int)} | sizes

    def stand_in(type: Type) -> Output:
        if isinstance(type, TensorType):
            type = TensorType(type.dtype, tuple(substitute(size, sizes) for size in type.shape))
        return Parameter("", type)()

    values: dict[Output, Output] = {}
    for name, value in graph.inputs.items():
        declared = stand_in(value.type)
        values[value] = stand_in(types.get(name, value.type))
        if isinstance(declared.type, TensorType) and declared.type != values[value].type:
            problems.append(f"input {name!r} is {value.type}, and other sizes make that {declared.type}")
            values[value] = declared

    job = Job(cpu, Symbols(is_general=True))
    specializer = Specializer(Scope(job, Constraints(job.symbols)), values, sizes)
    failed = set[Node]()
    for node in graph.nodes():
        # What follows from a problem is no new problem.
        if any(other in failed for other in (*node.after, *(source.node for source in node.sources))):
            failed.add(node)
            continue
        try:
            with knowing(specializer.constraints):
                specializer.rebuild([node])
        except NeedsInputs:
            values.update({output: stand_in(output.type) for output in node.outputs})
        except FerruleError as error:
            problems.append(str(error))
            failed.add(node)
