"""Keeping float32 between the ops of a float16 or bfloat16 graph.

Rounding after each op would overflow where the final result fits, as the scores of a softmax do. So a value is rounded
only where the model casts it, and where it leaves the graph. Tensors that are only moved keep their two bytes.
"""

from __future__ import annotations

from dataclasses import replace
from functools import cache

from ferrule.ir import Graph, Node, Op, Output, TensorType, parameter
from ferrule.ir.node import hand_over, originating
from ferrule.ir.types import FLOAT32, SHORT_FLOATS
from ferrule.ops.elementwise import Cast, RelaxedCast, cast, relaxed_cast
from ferrule.ops.precision import MOVEMENT, needs_rounded_inputs
from ferrule.ops.recurrence import GraphCell, Recurrence


def _is_short(value: Output) -> bool:
    return isinstance(value.type, TensorType) and value.dtype in SHORT_FLOATS


def _is_unrounded(value: Output) -> bool:
    return isinstance(value.op, RelaxedCast)


def _computes_in_short_floats(node: Node) -> bool:
    if needs_rounded_inputs(node.op) or not any(map(_is_short, node.sources)):
        return False
    return not (type(node.op) is Cast or isinstance(node.op, MOVEMENT)) or any(map(_is_unrounded, node.sources))


def rounds_between_ops(value: Output) -> bool:
    """Whether computing `value` in its own type would round what must stay float32."""
    return _is_short(value) and (_is_unrounded(value) or _computes_in_short_floats(value.node))


def _wide(value: Output) -> Output:
    return cast(value.node.sources[0] if _is_unrounded(value) else value, FLOAT32) if _is_short(value) else value


def widen_short_floats(graph: Graph) -> None:
    """Make every op that computes on float16 or bfloat16 compute on float32, in place."""
    wide = cache(_wide)
    for node in graph.nodes():
        if not _computes_in_short_floats(node):
            continue
        with originating(node.origins):
            results = Node(widened_op(node.op), [wide(source) for source in node.sources]).outputs
            for old, new in zip(node.outputs, results, strict=True):
                new = relaxed_cast(new, old.dtype)
                for reader in old.consumers:
                    reader.node.connect(reader.index, new)
                hand_over(old, new)


def widened_op(op: Op) -> Op:
    """The op that does the same on float32 inputs, and does not round its results unless the model asks for that."""
    if isinstance(op, Recurrence) and isinstance(op.cell, GraphCell):
        return replace(op, cell=_wide_cell(op.cell))
    return Cast(FLOAT32) if isinstance(op, RelaxedCast) else op


def _wide_cell(cell: GraphCell) -> GraphCell:
    old = cell.graph.inputs
    inputs = [parameter(name, FLOAT32 if _is_short(x) else x.dtype, x.shape) for name, x in old.items()]
    results = cell(*(relaxed_cast(new, x.dtype) for new, x in zip(inputs, old.values(), strict=True)))
    graph = Graph(inputs, {str(n): cast(x, FLOAT32) if _is_short(x) else x for n, x in enumerate(results)})
    widen_short_floats(graph)
    return GraphCell(graph)
