"""Caches of a fixed capacity, [batch, heads, capacity, width], of which a count of tokens is filled."""

from __future__ import annotations

from ferrule import ops
from ferrule.formats.onnx.entries.common.operands import unwrapped
from ferrule.ir import Output, Size
from ferrule.ir.sizes import larger
from ferrule.ir.types import INT64
from ferrule.ops.builders.arguments import require_rank


def filled_part(cache: Output, length: Size, beams: Output | None) -> Output:
    """`beams` is [inputs, beams, capacity], and says which of its input's beams holds each token of a beam."""
    require_rank(cache, "a cache", 4)
    part = ops.narrow(cache, 2, 0, length)
    if beams is None:
        return part
    require_rank(beams, "cache_indirection", 3)
    (batch, heads), (inputs, count, _) = cache.shape[:2], beams.shape
    own = ops.take(ops.iota(larger(count, 1)), unwrapped(ops.cast(ops.narrow(beams, 2, 0, length), INT64), count))
    rows = ops.reshape(own + ops.iota(inputs)[:, None, None] * count, (batch, 1, length))
    return ops.gather(part, [rows, ops.iota(heads)[:, None], ops.iota(length)])


def written_at(cache: Output, length: Size, new: Output) -> Output:
    end = length + new.shape[2]
    parts = [ops.narrow(cache, 2, 0, length), new, ops.narrow(cache, 2, end, cache.shape[2] - end)]
    return ops.reshape(ops.concat(parts, 2), cache.shape)
