"""The start of a compilation: a symbol for each open size of the inputs, and a typical value for it."""

from __future__ import annotations

from typing import Any

from ferrule.backends.device import Device
from ferrule.compiler.partition import normalize
from ferrule.compiler.request import NeedsInputs, Request
from ferrule.compiler.specialize import Job, Scope, Specializer
from ferrule.errors import GraphError
from ferrule.ir import Graph, OpaqueType, Output, Parameter, Size, TensorType, Type
from ferrule.ir.constraints import DEFAULT_HINT, Constraints, Symbols
from ferrule.ir.sizes import Symbol, as_symbol, fresh_symbol, knowing, substitute, symbols_in
from ferrule.ir.types import INT32, INT64, UINT8, is_float, open_type
from ferrule.lower.control import Region
from ferrule.ops.sources import Constant
from ferrule.runtime.values import is_array, on_host

BATCH_HINT, TABLE_ROWS_HINT, IMAGE_HINT, SIGNAL_HINT = 2, 32, 320, 1024


def specialized(graph: Graph, device: Device, request: Request) -> Region:
    """A graph of new nodes, with all its sizes final. Its inputs are labelled with their positions."""
    job = Job(device, Symbols(is_general=request.is_general), looks_ahead=request.looks_ahead)
    specializer = start(graph, job, request)
    inputs, scope = list(job.arguments), specializer.scope
    with knowing(scope.constraints):
        try:
            specializer.rebuild(graph.nodes())
        except GraphError as error:
            if job.has_guessed:
                raise NeedsInputs(f"a branch depends on the inputs' sizes, and with the first: {error}") from None
            raise
        region = scope.region(inputs, [specializer.values[value] for value in graph.output_values])
    job.symbols.is_settled = True
    for each in region.nested():
        each.constraints.unifies = False
        normalize(each)
    for symbol in job.symbols.stages:
        symbol.definers.clear()
    return region


def start(graph: Graph, job: Job, request: Request) -> Specializer:
    """A specializer that has a new value for each of the graph's inputs."""
    arguments = [None] * len(graph.inputs) if request.arguments is None else request.arguments
    types = [
        _ranked(name, x.type, given, request) for (name, x), given in zip(graph.inputs.items(), arguments, strict=True)
    ]
    sizes: dict[Symbol, Size] = {}
    for name, type in zip(graph.inputs, types, strict=True):
        for size, given in zip(getattr(type, "shape", ()), request.shapes.get(name, ()), strict=False):
            if (symbol := as_symbol(size)) is not None and not isinstance(given, str):
                sizes.setdefault(symbol, int(given))
    values: dict[Output, Output] = {}
    for position, (value, type, argument) in enumerate(zip(graph.inputs.values(), types, arguments, strict=True)):
        if isinstance(type, TensorType):
            for symbol in symbols_in(type.shape) - sizes.keys():
                sizes[symbol] = new = fresh_symbol(symbol.name)
                job.symbols.stages.update(dict.fromkeys(new.symbols, 0))
            type = TensorType(type.dtype, tuple(substitute(size, sizes) for size in type.shape))
            _note_sizes(job, type, argument)
        job.arguments[parameter := Parameter(str(position), type)()] = argument
        values[value] = Constant(on_host(argument).copy())() if position in request.pinned else parameter
    return Specializer(Scope(job, Constraints(job.symbols)), values, sizes)


def _ranked(name: str, type: Type, argument: Any, request: Request) -> Type:
    if not isinstance(type, OpaqueType):
        return type
    if is_array(argument):
        return open_type(argument.dtype, len(argument.shape))
    if name in request.shapes and type.dtype is not None:
        return open_type(type.dtype, len(request.shapes[name]))
    if request.arguments is None and type.kind in ("tensor", "unknown"):
        raise NeedsInputs(f"the rank of the input {name!r} is not declared")
    return type


def _note_sizes(job: Job, type: TensorType, argument: Any) -> None:
    symbols = job.symbols
    for axis, symbol in enumerate(map(as_symbol, type.shape)):
        if symbol is not None and symbol not in symbols.examples:
            symbols.examples[symbol] = example = None if argument is None else argument.shape[axis]
            usual = _usual_size(type, axis)
            symbols.hints[symbol] = usual if example is None else max(example, usual // 4, 2)
            if axis == 0 and type.rank > 1:
                symbols.leading.append(symbol)


def _usual_size(type: TensorType, axis: int) -> int:
    """A guess from the input's form: a batch, the rows of a table, the side of an image, samples or tokens."""
    are_open = [not isinstance(size, int) for size in type.shape]
    if axis == 0 and type.rank > 1:
        return TABLE_ROWS_HINT if are_open == [True, False] and type.dtype not in (INT32, INT64) else BATCH_HINT
    if type.rank <= 2:
        return SIGNAL_HINT if is_float(type.dtype) else DEFAULT_HINT
    is_image = type.rank == 4 and sum(are_open[1:]) > 1 and (is_float(type.dtype) or type.dtype == UINT8)
    return IMAGE_HINT if is_image else DEFAULT_HINT
