"""The lowering rule for attention on the GPU."""

from __future__ import annotations

from ferrule import ops
from ferrule.backends.gpu.kernels import attention
from ferrule.ir import Node
from ferrule.ir.types import FLOAT32
from ferrule.lower.attention import attention_result, head_sizes
from ferrule.lower.formula import Formula
from ferrule.lower.lowering import Lowering
from ferrule.lower.steps import Store
from ferrule.ops.layers import MaskedAttention

# Work is shared out by queries, so fewer are better served by the GEMMs and the softmax that define attention.
LEAST_QUERIES = 4


def lower_attention(lowering: Lowering, node: Node) -> Formula | None:
    op, value = node.op, node.output()
    assert isinstance(op, ops.Attention)
    (*batch, count, _), length = value.shape, node.sources[1].shape[-2]
    if (sizes := head_sizes(node)) is None or (isinstance(count, int) and count < LEAST_QUERIES):
        return None
    if max(sizes) > attention.MAX_WIDTH or attention.local_bytes(*sizes) > lowering.device.target.local_bytes:
        return None
    queries, keys, values, *masks = (lowering.view(lowering.formulas[source]) for source in node.sources)
    queries, keys, values = (view.broadcast((*batch, *view.shape[-2:])) for view in (queries, keys, values))
    mask = masks[0].broadcast((*batch, count, length)) if masks else None
    result = attention_result(FLOAT32, value.shape)
    lowering.emit(
        attention.BlockedAttention(
            Store.plain(result), queries, keys, values, mask, op.scale, isinstance(op, MaskedAttention)
        )
    )
    return Formula.of(result).cast(value.dtype)
