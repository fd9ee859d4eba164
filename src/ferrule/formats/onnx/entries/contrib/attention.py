"""ONNX Runtime's fused attention ops."""

from __future__ import annotations

from ferrule import ops
from ferrule.errors import ShapeError, UnsupportedError
from ferrule.formats.onnx.entries.common.heads import (
    Attending,
    after_past,
    all_of,
    band,
    hide,
    merge_heads,
    per_batch,
    rotate,
    share,
    split_heads,
)
from ferrule.formats.onnx.entries.common.operands import (
    MICROSOFT,
    look_up,
    plus,
    refuse_options,
    resized,
    single_size,
    unwrapped,
)
from ferrule.formats.onnx.entries.common.shared_cache import filled_part, written_at
from ferrule.formats.onnx.entries.contrib.quantized import matmul_integer_to_float
from ferrule.formats.onnx.registry import onnx_op
from ferrule.ir import Output, Size
from ferrule.ir.sizes import fixed, larger, may_be_same, same
from ferrule.ir.types import INT64
from ferrule.ops.builders.arguments import require_rank, shaped
from ferrule.ops.checks import require
from ferrule.ops.elementwise import relaxed_cast
from ferrule.ops.sources import size_tensor
from ferrule.ops.state import UpdateCache

# What ONNX Runtime adds to the score of a padding key. Being finite, it leaves a row of nothing but padding defined.
FILTER_VALUE = -10000.0


def _unpadded(mask: Output, batch: Size, total: Size) -> Output:
    """Which keys a mask keeps. A vector holds where each sequence ends, and then perhaps where each begins."""
    if mask.rank in (2, 3):
        return ops.less(0, mask[:, None, None] if mask.rank == 2 else mask[:, None])
    places = ops.iota(total)
    if mask.rank == 1 and same(mask.shape[0], batch):
        return ops.less(places, per_batch(mask))
    if mask.rank == 1 and same(mask.shape[0], 2 * batch):
        ends, starts = map(per_batch, ops.split(mask, 0, [batch, batch]))
        return ops.less(places, ends) & ops.less_equal(starts, places)
    raise UnsupportedError(f"a mask of type {mask.type} is not supported; give [batch], [2 * batch], or 2 or 3 axes")


def _padded_attention(
    heads: list[Output], mask: Output | None, bias: Output | None, offset: Size | None, filter: float, scale: float
) -> Attending:
    """`offset` is the position of the first query if attention is causal."""
    queries, keys, values = heads
    dtype, total = queries.dtype, keys.shape[2]
    if mask is not None:
        bias = plus(ops.where(_unpadded(mask, queries.shape[0], total), ops.constant(0, dtype), filter), bias)
    if offset is not None:
        bias = hide(bias, band(queries.shape[2], total, offset, right=0), dtype)
    return Attending(queries, keys, values, scale or None, bias)


def _self_attention(
    parts: list[Output],
    mask: Output | None,
    past: Output | None,
    bias: Output | None,
    num_heads: int,
    unidirectional: int,
    filter: float,
    scale: float,
    output_count: int,
) -> list[Output]:
    queries, keys, values = (split_heads(part, num_heads) for part in parts)
    if past is not None:
        shaped(past, (2, *keys.shape[:2], *past.shape[-2:-1], keys.shape[3]), "past")
        keys, values = after_past(past[0], keys), after_past(past[1], values)
    offset = keys.shape[2] - queries.shape[2] if unidirectional else None
    result = merge_heads(_padded_attention([queries, keys, values], mask, bias, offset, filter, scale).result())
    return [result, ops.stack([keys, values])] if output_count > 1 else [result]


@onnx_op("Attention", domain=MICROSOFT)
def projected_attention(
    x: Output,
    weights: Output,
    bias: Output | None = None,
    mask: Output | None = None,
    past: Output | None = None,
    attention_bias: Output | None = None,
    past_sequence_length: Output | None = None,
    *,
    num_heads: int,
    do_rotary: int = 0,
    mask_filter_value: float = FILTER_VALUE,
    past_present_share_buffer: int = 0,
    qkv_hidden_sizes: tuple[int, ...] = (),
    rotary_embedding_dim: int = 0,
    scale: float = 0.0,
    unidirectional: int = 0,
    output_count: int,
) -> list[Output]:
    refuse_options(do_rotary=do_rotary, past_present_share_buffer=past_present_share_buffer)
    require_rank(weights, "the weights", 2)
    require(len(qkv_hidden_sizes) in (0, 3), "qkv_hidden_sizes must hold three sizes")
    parts = ops.split(plus(x @ weights, bias), -1, qkv_hidden_sizes or [weights.shape[1] // 3] * 3)
    options = (num_heads, unidirectional, mask_filter_value, scale, output_count)
    return _self_attention(parts, mask, past, attention_bias, *options)


@onnx_op("QAttention", domain=MICROSOFT)
def quantized_attention(
    x: Output,
    weights: Output,
    bias: Output,
    x_scale: Output,
    weight_scale: Output,
    mask: Output | None = None,
    x_zero: Output | None = None,
    weight_zero: Output | None = None,
    past: Output | None = None,
    *,
    num_heads: int,
    do_rotary: int = 0,
    mask_filter_value: float = FILTER_VALUE,
    past_present_share_buffer: int = 0,
    scale: float = 0.0,
    unidirectional: int = 0,
    output_count: int,
) -> list[Output]:
    refuse_options(do_rotary=do_rotary, past_present_share_buffer=past_present_share_buffer)
    projected = matmul_integer_to_float(x, weights, x_scale, weight_scale, x_zero, weight_zero, bias)
    parts = ops.split(projected, -1, [projected.shape[-1] // 3] * 3)
    return _self_attention(parts, mask, past, None, num_heads, unidirectional, mask_filter_value, scale, output_count)


def _three_inputs(query: Output, key: Output | None, value: Output | None, heads: int) -> list[Output]:
    """Queries, keys and values from any of the ways in which MultiHeadAttention packs them."""
    if key is None:
        shaped(query, (*query.shape[:2], heads, 3, *query.shape[-1:]), "a query packed with key and value")
        return [ops.move_axis(query[:, :, :, part], 2, 1) for part in range(3)]
    if value is None:
        shaped(key, (*key.shape[:2], heads, 2, *key.shape[-1:]), "a key packed with the value")
        return [split_heads(query, heads), *(ops.move_axis(key[:, :, :, part], 2, 1) for part in range(2))]
    return [split_heads(query, heads), *(x if x.rank == 4 else split_heads(x, heads) for x in (key, value))]


@onnx_op("MultiHeadAttention", domain=MICROSOFT)
def multi_head_attention(
    query: Output,
    key: Output | None = None,
    value: Output | None = None,
    bias: Output | None = None,
    mask: Output | None = None,
    attention_bias: Output | None = None,
    past_key: Output | None = None,
    past_value: Output | None = None,
    past_sequence_length: Output | None = None,
    cache_indirection: Output | None = None,
    *,
    num_heads: int,
    mask_filter_value: float = FILTER_VALUE,
    scale: float = 0.0,
    unidirectional: int = 0,
    output_count: int,
) -> list[Output]:
    require((past_key is None) == (past_value is None), "past_key and past_value must be given together")
    heads = _three_inputs(query, key, value, num_heads)
    if bias is not None:
        offsets = ops.split(bias, 0, [num_heads * x.shape[3] for x in heads])
        # Keys and values that come as heads are a cache, and have had their bias.
        for index in range(1 if key is not None and key.rank == 4 else 3):
            heads[index] += ops.reshape(offsets[index], (num_heads, 1, heads[index].shape[3]))
    if unidirectional and not may_be_same(heads[0].shape[2], heads[1].shape[2]):
        raise UnsupportedError("unidirectional is not defined for queries and keys of unequal length; give a mask")
    presents = []
    if past_sequence_length is not None and past_key is not None and past_value is not None:
        length = single_size(past_sequence_length, "past_sequence_length")
        presents = [written_at(past_key, length, heads[1]), written_at(past_value, length, heads[2])]
        past_key, past_value = (filled_part(past, length, cache_indirection) for past in (past_key, past_value))
        total = length + heads[1].shape[2]
        mask, attention_bias = (
            x if x is None or x.rank < 2 else ops.narrow(x, -1, 0, total) for x in (mask, attention_bias)
        )
    elif past_key is not None:
        refuse_options(cache_indirection=cache_indirection)
    heads[1:] = after_past(past_key, heads[1]), after_past(past_value, heads[2])
    offset = (0 if past_key is None else past_key.shape[2]) if unidirectional else None
    attending = _padded_attention(heads, mask, attention_bias, offset, mask_filter_value, scale)
    scores = [relaxed_cast(attending.stages()[2], query.dtype)] if output_count > 3 else []
    return [merge_heads(attending.result()), *(presents or heads[1:]), *scores]


@onnx_op("GroupQueryAttention", domain=MICROSOFT)
def group_query_attention(
    query: Output,
    key: Output | None,
    value: Output | None,
    past_key: Output | None,
    past_value: Output | None,
    last_positions: Output,
    total_length: Output,
    cosines: Output | None = None,
    sines: Output | None = None,
    positions: Output | None = None,
    bias: Output | None = None,
    head_sink: Output | None = None,
    k_scale: Output | None = None,
    v_scale: Output | None = None,
    q_norm_weight: Output | None = None,
    k_norm_weight: Output | None = None,
    query_counts: Output | None = None,
    *,
    kv_num_heads: int,
    num_heads: int,
    causal: int = 1,
    do_rotary: int = 0,
    k_norm_epsilon: float | None = None,
    k_quant_type: str = "NONE",
    kv_cache_bit_width: int = 0,
    local_window_size: int = -1,
    q_norm_epsilon: float | None = None,
    qk_norm_epsilon: float = 1e-6,
    qk_output: int = 0,
    rotary_interleaved: int = 0,
    scale: float = 0.0,
    sliding_window_cache: int = 0,
    smooth_softmax: int = -1,
    softcap: float = 0.0,
    v_quant_type: str = "NONE",
) -> list[Output]:
    refuse_options(k_quant_type=k_quant_type != "NONE", v_quant_type=v_quant_type != "NONE")
    refuse_options(qk_output=qk_output, sliding_window_cache=sliding_window_cache)
    require(local_window_size != 0, "local_window_size must be positive, or -1 for no window")
    if key is None or value is None:
        packed = split_heads(query, num_heads + 2 * kv_num_heads)
        queries, keys, values = ops.split(packed, 1, [num_heads, kv_num_heads, kv_num_heads])
    else:
        queries, keys, values = map(split_heads, (query, key, value), (num_heads, kv_num_heads, kv_num_heads))
    batch, _, tokens, _ = queries.shape
    if not may_be_same(keys.shape[2], tokens):
        raise UnsupportedError("the key and the query differ in length; export the model without shared caches")
    if q_norm_weight is not None:
        queries = ops.normalize(queries, -1, q_norm_epsilon or qk_norm_epsilon, centered=False) * q_norm_weight
    if k_norm_weight is not None:
        keys = ops.normalize(keys, -1, k_norm_epsilon or qk_norm_epsilon, centered=False) * k_norm_weight
    total = single_size(total_length, "total_sequence_length")
    counts = ops.cast(ops.reshape(last_positions, [batch]), INT64) + 1
    starts = ops.maximum(counts - (tokens if query_counts is None else ops.cast(query_counts, INT64)), 0)
    if do_rotary:
        if cosines is None or sines is None:
            raise ShapeError("do_rotary needs cos_cache and sin_cache")
        if positions is None:
            positions = starts[:, None] + ops.iota(tokens)
        elif query_counts is None:  # A first prompt counts up from the first position, whatever the others are.
            positions = ops.where(ops.equal(size_tensor(total), tokens), positions[0, 0] + ops.iota(tokens), positions)
        cosines, sines = look_up(cosines, positions), look_up(sines, positions)
        queries, keys = (rotate(x, cosines, sines, rotary_interleaved) for x in (queries, keys))
    capacity = larger(total, 0 if past_key is None else past_key.shape[2])
    keys, values = (
        UpdateCache(capacity)(ops.narrow(new, 2, 0, 0) if past is None else past, new, starts)
        for past, new in ((past_key, keys), (past_value, values))
    )
    window = band(tokens, capacity, starts, max(local_window_size - 1, -1), 0 if causal else -1)
    last = ops.take(ops.iota(capacity), unwrapped(counts - 1, capacity))  # Checks that each sequence fits the cache.
    visible = all_of([window, ops.less_equal(ops.iota(capacity), per_batch(last))])
    bias = hide(None if bias is None else resized(bias, -1, capacity), visible, queries.dtype)
    sinks = ops.constant([0], queries.dtype) if head_sink is None and smooth_softmax == 1 else head_sink
    attending = Attending(queries, keys, values, scale or None, bias, softcap, sinks, blind_rows=local_window_size > 0)
    return [merge_heads(attending.result()), keys, values]


@onnx_op("RotaryEmbedding", domain=MICROSOFT)
def rotary_embedding_at_positions(
    x: Output,
    positions: Output,
    cosines: Output,
    sines: Output,
    *,
    interleaved: int = 0,
    is_packed_batching: int = 0,
    num_heads: int = 0,
    rotary_embedding_dim: int = 0,
    scale: float = 1.0,
) -> Output:
    refuse_options(is_packed_batching=is_packed_batching, scale=scale != 1)
    require_rank(x, "the input", 3, 4)
    require_rank(cosines, "cos_cache", 2)
    heads = x if x.rank == 4 else split_heads(x, num_heads or fixed(share(x.shape[2], 2 * cosines.shape[1])))
    if positions.rank < 2:  # The position of the first token.
        positions = (ops.reshape(positions, ()) + ops.iota(heads.shape[2]))[None]
    pairs = (rotary_embedding_dim or heads.shape[3]) // 2
    cosines, sines = (ops.narrow(look_up(table, positions), -1, 0, pairs) for table in (cosines, sines))
    heads = rotate(heads, cosines, sines, interleaved)
    return heads if x.rank == 4 else merge_heads(heads)
