"""Attention and the other parts of language models that the default domain has."""

from __future__ import annotations

import math

from ferrule import ops
from ferrule.formats.onnx.element_types import dtype_of
from ferrule.formats.onnx.entries.common.heads import (
    Attending,
    after_past,
    all_of,
    band,
    hide,
    merge_heads,
    per_batch,
    rotate,
    split_heads,
)
from ferrule.formats.onnx.entries.common.operands import look_up, plus, resized, unwrapped
from ferrule.formats.onnx.registry import onnx_op
from ferrule.ir import Output, Size
from ferrule.ir.sizes import fixed, may_be_natural, same
from ferrule.ir.types import BOOL, FLOAT64
from ferrule.ops.builders.arguments import one_of, require_rank, shaped
from ferrule.ops.checks import require
from ferrule.ops.elementwise import at_least_float32, relaxed_cast


@onnx_op("Attention", since=24)
def attention(
    queries: Output,
    keys: Output,
    values: Output,
    mask: Output | None = None,
    past_keys: Output | None = None,
    past_values: Output | None = None,
    key_counts: Output | None = None,
    *,
    is_causal: int = 0,
    kv_num_heads: int | None = None,
    left_window_size: int = -1,
    q_num_heads: int | None = None,
    qk_matmul_output_mode: int = 0,
    right_window_size: int = -1,
    scale: float | None = None,
    softcap: float = 0.0,
    softmax_precision: int | None = None,
    output_count: int,
) -> list[Output]:
    require_rank(queries, "Q", 3, 4)
    require((past_keys is None) == (past_values is None), "past_key and past_value must be given together")
    require(past_keys is None or key_counts is None, "nonpad_kv_seqlen cannot be used with past_key")
    require(min(left_window_size, right_window_size) >= -1, "a window size must be -1 or more")
    one_of("qk_matmul_output_mode", qk_matmul_output_mode, range(4))
    if packed := queries.rank == 3:
        queries = split_heads(queries, q_num_heads)
        keys, values = split_heads(keys, kv_num_heads), split_heads(values, kv_num_heads)
    keys, values = after_past(past_keys, keys), after_past(past_values, values)
    require_rank(keys, "K", 4)
    tokens, total = queries.shape[2], keys.shape[2]
    offset: Size | Output = 0 if past_keys is None else past_keys.shape[2]
    bias, conditions = None, []
    if key_counts is not None:
        shaped(key_counts, queries.shape[:1], "nonpad_kv_seqlen")
        offset = key_counts - tokens
        conditions.append(ops.less(ops.iota(total), per_batch(key_counts)))
    if mask is not None:
        require(mask.rank > 0 and may_be_natural(total - mask.shape[-1]), f"the mask {mask.type} does not fit the keys")
        if mask.dtype == BOOL:
            conditions.append(resized(mask, -1, total, False))
        else:
            bias = resized(ops.cast(mask, queries.dtype), -1, total, -math.inf)
    window = band(tokens, total, offset, left_window_size, 0 if is_causal else right_window_size)
    attending = Attending(
        queries,
        keys,
        values,
        scale,
        hide(bias, all_of([*conditions, window]), queries.dtype),
        softcap,
        blind_rows=mask is not None or key_counts is not None or left_window_size >= 0,
        in_float64=bool(softmax_precision and dtype_of(softmax_precision) == FLOAT64 != queries.dtype),
    )
    results = [merge_heads(attending.result()) if packed else attending.result(), keys, values]
    if output_count > 3:
        results.append(relaxed_cast(attending.stages()[qk_matmul_output_mode], queries.dtype))
    return results


@onnx_op("Attention", since=23)
def attention_with_broadcast_mask(
    queries: Output,
    keys: Output,
    values: Output,
    mask: Output | None = None,
    past_keys: Output | None = None,
    past_values: Output | None = None,
    *,
    is_causal: int = 0,
    kv_num_heads: int | None = None,
    q_num_heads: int | None = None,
    qk_matmul_output_mode: int = 0,
    scale: float | None = None,
    softcap: float = 0.0,
    softmax_precision: int | None = None,
    output_count: int,
) -> list[Output]:
    """Here a mask of one column serves all keys. Later versions take it to hide all but the first."""
    require_rank(keys, "K", 3, 4)
    if mask is not None and (mask.rank == 0 or same(mask.shape[-1], 1)):
        mask = ops.broadcast_to(
            mask, (*mask.shape[:-1], keys.shape[-2] + (0 if past_keys is None else past_keys.shape[-2]))
        )
    return attention(
        *(queries, keys, values, mask, past_keys, past_values),
        is_causal=is_causal,
        kv_num_heads=kv_num_heads,
        q_num_heads=q_num_heads,
        qk_matmul_output_mode=qk_matmul_output_mode,
        scale=scale,
        softcap=softcap,
        softmax_precision=softmax_precision,
        output_count=output_count,
    )


@onnx_op("RotaryEmbedding", since=23)
def rotary_embedding(
    x: Output,
    cosines: Output,
    sines: Output,
    positions: Output | None = None,
    *,
    interleaved: int = 0,
    num_heads: int | None = None,
    rotary_embedding_dim: int = 0,
) -> Output:
    require_rank(x, "the input", 3, 4)
    heads = split_heads(x, num_heads) if x.rank == 3 else x
    if positions is not None:
        cosines, sines = look_up(cosines, positions), look_up(sines, positions)
    pairs = (rotary_embedding_dim or heads.shape[3]) // 2
    shaped(cosines, (*cosines.shape[:2], pairs), "the cosines of the tokens")
    heads = rotate(heads, cosines, sines, interleaved)
    return merge_heads(heads) if x.rank == 3 else heads


@onnx_op("CausalConvWithState", since=27)
def causal_conv_with_state(
    x: Output,
    weights: Output,
    bias: Output | None = None,
    past: Output | None = None,
    *,
    activation: str = "none",
    dilation: int = 1,
) -> tuple[Output, Output]:
    one_of("activation", activation, ("none", "silu", "swish"))
    require_rank(x, "the input", 3)
    require_rank(weights, "the weight", 3)
    batch, channels, length = x.shape
    shaped(weights, (channels, 1, weights.shape[2]), "the weight")
    kept = (weights.shape[2] - 1) * dilation
    past = ops.full((batch, channels, kept), 0, x.dtype) if past is None else past
    shaped(past, (batch, channels, kept), "past_state")
    whole = ops.concat([past, x], 2)
    y = ops.conv(at_least_float32(whole), at_least_float32(weights), dilations=dilation, groups=fixed(channels))
    if bias is not None:
        shaped(bias, (channels,), "the bias")
        y = y + at_least_float32(bias)[:, None]
    return relaxed_cast(y if activation == "none" else y * ops.sigmoid(y), x.dtype), ops.narrow(whole, 2, length, kept)


@onnx_op("GroupedMatMul", since=29)
def grouped_matmul(
    x: Output, weights: Output, chosen: Output, bias: Output | None = None, *, transB: int = 0
) -> Output:
    require_rank(x, "the input", 2)
    require_rank(weights, "the weights", 3)
    shaped(chosen, (x.shape[0], *chosen.shape[-1:]), "group_indices")
    weights = ops.move_axis(weights, 1, 2) if transB else weights
    rows, groups = x.shape[0], weights.shape[0]
    chosen = unwrapped(chosen, groups)
    if rows * chosen.shape[1] < groups:  # A few tokens read only the weights that they use.
        result = (x[:, None, None] @ ops.take(weights, chosen))[:, :, 0]
    else:
        result = ops.gather(x @ weights, [chosen, ops.iota(rows)[:, None]])
    return plus(result, None if bias is None else ops.take(bias, chosen))


@onnx_op("GeGLU", since=29)
def gelu_gate(gate: Output, x: Output, *, approximate: str = "none") -> Output:
    one_of("approximate", approximate, ("none", "tanh"))
    shaped(x, gate.shape, "B")
    return relaxed_cast(ops.gelu(at_least_float32(gate), approximate == "tanh") * at_least_float32(x), x.dtype)


@onnx_op("SwiGLU", since=28)
def swish_gate(gate: Output, x: Output, *, alpha: float = 1.0) -> Output:
    shaped(x, gate.shape, "B")
    gate = at_least_float32(gate)
    return relaxed_cast(gate * ops.sigmoid(gate * alpha) * at_least_float32(x), x.dtype)
