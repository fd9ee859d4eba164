"""Computing only the last token's row of a result, as far back in the graph as rows are independent."""

from __future__ import annotations

from collections.abc import Sequence

from ferrule import ops
from ferrule.ir import Node, Output, TensorType
from ferrule.ir.node import ancestors, originating
from ferrule.ops.layers import Gelu, Normalize
from ferrule.ops.quantization import BlockProduct
from ferrule.ops.reduction import Reduce


def last_position(value: Output, others: Sequence[Output]) -> Output:
    """`value[..., -1:, :]`. What the `others` depend on stays whole."""
    order = ancestors([value.node, *(other.node for other in others)])
    whole, narrowed = {other.node for other in others}, []
    for node in reversed(order):
        operands = range(0) if node in whole else _row_operands(node)
        whole.update(node.after, (source.node for n, source in enumerate(node.sources) if n not in operands))
        if operands:
            narrowed.append((node, operands))
    rows: dict[Output, Output] = {}

    def last(x: Output) -> Output:
        if x not in rows:
            rows[x] = x if x.rank < 2 else ops.narrow(x, -2, x.shape[-2] - 1, 1)
        return rows[x]

    for node, operands in reversed(narrowed):
        with originating(node.origins):
            rows[node.output()] = node.op(*(last(x) if n in operands else x for n, x in enumerate(node.sources)))
    return last(value)


def _row_operands(node: Node) -> range:
    """The inputs of which a row of the result needs only the same row, if it needs no more of any input's rows."""
    op = node.op
    if op.opaque or not isinstance(type := node.output().type, TensorType) or type.rank < 2:
        return range(0)
    if isinstance(type.shape[-2], int):  # Weights and the like. Passes must find those as they are.
        return range(0)
    if isinstance(op, ops.Elementwise | ops.Cast | Gelu):
        return range(len(node.sources))
    is_row_wise = (
        isinstance(op, BlockProduct)
        or (isinstance(op, ops.MatMul) and node.sources[1].rank == 2)
        or (isinstance(op, Reduce | Normalize) and type.rank - 2 not in op.axes)
        or (isinstance(op, ops.Slice) and op.axis != type.rank - 2)
    )
    return range(is_row_wise)
