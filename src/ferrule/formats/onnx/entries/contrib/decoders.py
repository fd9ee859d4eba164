"""The other attention ops of ONNX Runtime's language-model tools."""

from __future__ import annotations

import math
from typing import Any

import numpy as np

from ferrule import ops
from ferrule.formats.onnx.entries.common.heads import merge_heads, rotate, share, split_heads
from ferrule.formats.onnx.entries.common.operands import MICROSOFT, refuse_options, single_size, unwrapped
from ferrule.formats.onnx.entries.contrib.attention import FILTER_VALUE, group_query_attention, multi_head_attention
from ferrule.formats.onnx.registry import onnx_op
from ferrule.ir import Output
from ferrule.ir.sizes import fixed
from ferrule.ir.types import INT32, INT64
from ferrule.ops.builders.arguments import Ints, counted, one_of, require_rank, shaped
from ferrule.ops.checks import require


@onnx_op("DecoderMaskedMultiHeadAttention", domain=MICROSOFT)
def decoder_masked_attention(
    query: Output,
    key: Output | None = None,
    value: Output | None = None,
    mask: Output | None = None,
    attention_bias: Output | None = None,
    past_key: Output | None = None,
    past_value: Output | None = None,
    past_length: Output | None = None,
    beam_width: Output | None = None,
    beams: Output | None = None,
    bias: Output | None = None,
    *,
    num_heads: int,
    mask_filter_value: float = FILTER_VALUE,
    output_qk: int = 0,
    past_present_share_buffer: int = 0,
    scale: float = 0.0,
    output_count: int,
) -> list[Output]:
    """The shape of `beams` tells their number."""
    if key is None:
        query, key, value = ops.split(query, -1, [share(query.shape[-1], 3)] * 3)
    if past_key is not None:
        require(past_length is not None or not past_present_share_buffer, "a shared cache needs past_sequence_length")
    return multi_head_attention(
        *(query, key, value, bias, mask, attention_bias, past_key, past_value, past_length, beams),
        num_heads=num_heads,
        mask_filter_value=mask_filter_value,
        scale=scale,
        output_count=output_count,
    )


@onnx_op("SparseAttention", domain=MICROSOFT)
def sparse_attention(
    query: Output,
    key: Output | None,
    value: Output | None,
    past_key: Output,
    past_value: Output,
    row_starts: Output,
    columns: Output,
    total_length: Output,
    lengths: Output,
    cosines: Output | None = None,
    sines: Output | None = None,
    *,
    num_heads: int,
    sparse_block_size: int,
    **options: Any,
) -> list[Output]:
    """Dense attention under a mask. Heads take in turn the layouts, which are compressed sparse rows of blocks."""
    require_rank(row_starts, "block_row_indices", 2)
    require_rank(columns, "block_col_indices", 2)
    require(sparse_block_size > 0, "sparse_block_size must be positive")
    layouts, blocks, tokens = row_starts.shape[0], row_starts.shape[1] - 1, query.shape[1]
    # The padding after a layout's last block falls in a spare row.
    passed = ops.less_equal(ops.cast(row_starts[:, None, 1:], INT64), ops.iota(columns.shape[1])[:, None])
    rows = ops.reduce_sum(ops.cast(passed, INT64), 2)
    places = [ops.iota(layouts)[:, None], rows, ops.where(ops.less(rows, blocks), ops.cast(columns, INT64), 0)]
    kept = ops.scatter(ops.full((layouts, blocks + 1, blocks), 0, INT32), places, ops.constant(1, INT32))
    at = ops.maximum(ops.cast(lengths, INT64) - tokens, 0)[:, None, None, None] + ops.iota(tokens)[:, None]
    keys = ops.iota(single_size(total_length, "total_sequence_length"))
    layout = (ops.iota(num_heads) % layouts)[:, None, None]
    visible = ops.gather(kept[:, :-1], [layout, ops.divide(at, sparse_block_size), ops.divide(keys, sparse_block_size)])
    bias = ops.where(ops.equal(visible, 1), ops.constant(0, query.dtype), -math.inf)
    inputs = (query, key, value, past_key, past_value, lengths - 1, total_length, cosines, sines, None, bias)
    return group_query_attention(*inputs, num_heads=num_heads, **options)


@onnx_op("MRotaryEmbedding", domain=MICROSOFT)
def multimodal_rotary_embedding(
    x: Output,
    positions: Output,
    cosines: Output,
    sines: Output,
    *,
    mrope_section: Ints,
    interleaved: int = 0,
    is_packed_batching: int = 0,
    mrope_layout: int = 0,
    num_heads: int = 0,
    rotary_embedding_dim: int = 0,
    scale: float = 1.0,
) -> Output:
    """A token has a position in time, height and width, and each pair of elements turns by one of the three."""
    refuse_options(is_packed_batching=is_packed_batching, scale=scale != 1)
    require_rank(x, "the input", 3, 4)
    require_rank(cosines, "cos_cache", 2)
    heads = x if x.rank == 4 else split_heads(x, num_heads or fixed(share(x.shape[2], 2 * cosines.shape[1])))
    pairs, sections = fixed((rotary_embedding_dim or heads.shape[3]) // 2), counted("mrope_section", mrope_section, 3)
    require(min(sections) >= 0 and sum(sections) == pairs, f"mrope_section must add up to {pairs}")
    streams = np.repeat(np.arange(3), sections)
    if one_of("mrope_layout", mrope_layout, (0, 1)):
        rounds, turns = np.divmod(np.arange(pairs), 3)
        streams = np.where(rounds < np.take(sections, turns), turns, 0)
    positions = shaped(positions, (3, heads.shape[0], heads.shape[2]), "position_ids")
    rows = unwrapped(ops.take(ops.move_axis(positions, 0, 2), ops.constant(streams), 2), cosines.shape[0])
    heads = rotate(
        heads, ops.gather(cosines, [rows, ops.iota(pairs)]), ops.gather(sines, [rows, ops.iota(pairs)]), interleaved
    )
    return heads if x.rank == 4 else merge_heads(heads)
