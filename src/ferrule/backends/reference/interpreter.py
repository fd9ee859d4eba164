"""Runs a graph node by node, exactly as written: no pass and no fusion stands between it and the ops' meanings."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from ferrule.errors import FerruleError, LimitError, ShapeError
from ferrule.ir import Array, DType, Graph, Node, Op, Output, Parameter, Result, TensorType, Type, Undecided
from ferrule.ir.conditions import equal_sizes, require
from ferrule.ir.graph import bind_symbols
from ferrule.ir.node import ancestors, originating
from ferrule.ir.sizes import Call, Size, Symbol
from ferrule.ir.types import FLOAT32, SHORT_FLOATS, type_of
from ferrule.ops.elementwise import Cast, RelaxedCast
from ferrule.ops.opaque import Control, Deferred, RegionRunner
from ferrule.ops.precision import MOVEMENT, needs_rounded_inputs
from ferrule.ops.sources import Constant
from ferrule.passes.widening import widened_op

Observer = Callable[[Output, Any], None]


def interpret(
    graph: Graph, arguments: Sequence[Any], observe: Observer | None = None, run_region: RegionRunner | None = None
) -> list[Any]:
    """The graph's outputs for its inputs, both in order. `observe` sees every value as it is computed.

    `run_region` takes over the regions of the graph's one control op.
    """
    values = dict(zip(graph.inputs.values(), arguments, strict=True))
    return list(map(_rounded, _run(graph.nodes(), values, graph.output_values, observe, run_region)))


@dataclass(frozen=True)
class _Unrounded:
    """A float16 or bfloat16 tensor on its way from one op to the next, which is still float32."""

    wide: Array
    dtype: DType


def _rounded(value: Any) -> Any:
    return Cast(value.dtype).evaluate(value.wide) if isinstance(value, _Unrounded) else value


def _wide(value: Any) -> Any:
    if isinstance(value, _Unrounded):
        return value.wide
    return value.astype(FLOAT32) if value.dtype in SHORT_FLOATS else value


def _run(
    nodes: list[Node],
    values: dict[Output, Any],
    wanted: Sequence[Output],
    observe: Observer | None,
    run_region: RegionRunner | None = None,
) -> list[Any]:
    sizes: dict[Symbol, Size] = {}
    memo: dict[Call, Size] = {}
    for output, value in values.items():
        bind_symbols(output.type, _type_of(value), sizes)
    last_reader: dict[Output, Node | None] = {source: node for node in nodes for source in node.sources}
    last_reader.update(dict.fromkeys(wanted))
    for node in nodes:
        if isinstance(node.op, Parameter | Result):
            continue
        results = _evaluate(node, [values[source] for source in node.sources], sizes, memo, run_region)
        for output, result in zip(node.outputs, results, strict=True):
            values[output] = result
            if observe:
                observe(output, _rounded(result))
        for source in node.sources:
            if last_reader[source] is node:
                values.pop(source, None)
    return [values[output] for output in wanted]


def _evaluate(
    node: Node,
    arguments: Sequence[Any],
    sizes: dict[Symbol, Any],
    memo: dict[Call, Size] | None,
    run_region: RegionRunner | None,
) -> Sequence[Any]:
    op = node.op
    try:
        op = op.with_sizes(sizes, memo)
        if needs_rounded_inputs(op) and not isinstance(op, Deferred):
            arguments = list(map(_rounded, arguments))
        if isinstance(op, Control):
            regions = op.regions
            results = op.drive(run_region or (lambda index, values: interpret(regions[index], values)), *arguments)
        elif isinstance(op, Deferred):
            results = _expand(node, op, arguments)
        else:
            results = _apply(op, arguments)
    except FerruleError as error:
        if node.origins and node.origins[0] in str(error):
            raise
        raise type(error)(f"{node}: {error}") from None
    except MemoryError as error:
        raise LimitError(f"{node} needs more memory than there is: {error}") from None
    results = tuple(np.asarray(result) if isinstance(result, np.generic) else result for result in results)
    if op.opaque:
        for tensor, result in zip(node.tensors, results, strict=True):
            check_promise(node, tensor.type, actual := _type_of(result))
            bind_symbols(tensor.type, actual, sizes)
    return results


def _type_of(value: Any) -> Type:
    return TensorType(value.dtype, value.wide.shape) if isinstance(value, _Unrounded) else type_of(value)


def _apply(op: Op, arguments: Sequence[Any]) -> tuple[Any, ...]:
    types: Any = op.infer(*map(_type_of, arguments))  # Checks that passed on symbols are made again on numbers.
    only_moves = isinstance(op, MOVEMENT) and not any(isinstance(value, _Unrounded) for value in arguments)
    if only_moves or needs_rounded_inputs(op) or not any(x.dtype in SHORT_FLOATS for x in arguments):
        results = (Cast(FLOAT32) if isinstance(op, RelaxedCast) else op).evaluate(*arguments)
    else:
        results = widened_op(op).evaluate(*map(_wide, arguments))
    results = results if isinstance(results, tuple) else (results,)
    if op.opaque:
        return results
    dtypes = [each.dtype for each in (types if isinstance(types, tuple) else (types,))]
    return tuple(
        _Unrounded(np.asarray(result), dtype) if dtype in SHORT_FLOATS and result.dtype == FLOAT32 else result
        for result, dtype in zip(results, dtypes, strict=True)
    )


def check_promise(node: Node, promised: Type, actual: Type) -> None:
    """Later nodes were built on the promised type, so a result that breaks it must not reach them."""
    if not isinstance(promised, TensorType):
        return
    if not isinstance(actual, TensorType) or (promised.dtype, promised.rank) != (actual.dtype, actual.rank):
        raise ShapeError(f"{node} gave {actual} where the graph expects {promised}")
    for wanted, found in zip(promised.shape, actual.shape, strict=True):
        if isinstance(wanted, int) and wanted != found:
            require(equal_sizes(wanted, found), f"{node} gave ", actual, f" where the graph expects {promised}")


def _expand(node: Node, op: Deferred, arguments: Sequence[Any]) -> tuple[Any, ...]:
    inputs = [
        Constant(a)() if isinstance(a, np.ndarray) else Parameter("", type_of(a))() for a in map(_rounded, arguments)
    ]
    try:
        with originating(node.origins):
            outputs = op.expand(*inputs)
    except Undecided as error:
        raise ShapeError(f"it does not apply to {', '.join(str(value.type) for value in inputs)}: {error}") from None
    nodes = ancestors([output.node for output in outputs], {value.node for value in inputs})
    return tuple(_run(nodes, dict(zip(inputs, arguments, strict=True)), outputs, None))
