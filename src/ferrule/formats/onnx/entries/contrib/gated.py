"""The layers of gated linear attention, as ONNX Runtime's GenAI builder writes them."""

from __future__ import annotations

from ferrule import ops
from ferrule.errors import ShapeError
from ferrule.formats.onnx.entries.attention import causal_conv_with_state
from ferrule.formats.onnx.entries.common.heads import share
from ferrule.formats.onnx.entries.common.named_activations import standard_op
from ferrule.formats.onnx.entries.common.operands import MICROSOFT, plus, refuse_options
from ferrule.formats.onnx.entries.linear_attention import linear_attention
from ferrule.formats.onnx.registry import onnx_op
from ferrule.ir import Output, Size
from ferrule.ir.sizes import fixed, product
from ferrule.ir.types import FLOAT32
from ferrule.ops.builders.arguments import one_of, require_rank, shaped
from ferrule.ops.checks import require
from ferrule.ops.elementwise import at_least_float32, relaxed_cast


@onnx_op("GatedRMSNorm", domain=MICROSOFT)
def gated_rms_norm(
    x: Output, scale: Output, gate: Output, *, activation: str = "silu", epsilon: float = 1e-5
) -> Output:
    require_rank(scale, "the scale", 1)
    heads = ops.reshape(at_least_float32(x), (*x.shape[:-1], share(x.shape[-1], fixed(scale.shape[0])), *scale.shape))
    normalized = ops.reshape(ops.normalize(heads, -1, epsilon, centered=False) * at_least_float32(scale), x.shape)
    gate = at_least_float32(shaped(gate, x.shape, "the gate"))
    is_plain = one_of("activation", activation, ("silu", "swish", "sigmoid")) == "sigmoid"
    return relaxed_cast(normalized * (ops.sigmoid(gate) if is_plain else gate * ops.sigmoid(gate)), x.dtype)


@onnx_op("GatedAdd", domain=MICROSOFT)
def gated_add(x: Output, y: Output, gate: Output, gate_weight: Output | None = None) -> Output:
    gate = gate if gate_weight is None else ops.sigmoid(gate @ gate_weight)
    return x + shaped(y, x.shape, "Y") * shaped(gate, (*x.shape[:-1], 1), "the gate")


@onnx_op("LinearAttentionGate", domain=MICROSOFT)
def linear_attention_gate(a: Output, dt_bias: Output, decay_scale: Output, b: Output | None = None) -> list[Output]:
    decay = relaxed_cast(standard_op("Softplus", at_least_float32(a) + dt_bias) * decay_scale, a.dtype)
    return [decay] if b is None else [decay, ops.sigmoid(b)]


@onnx_op("CausalConvWithState", domain=MICROSOFT)
def causal_conv(
    x: Output,
    weights: Output,
    bias: Output | None = None,
    past: Output | None = None,
    *,
    activation: str = "none",
    dilation: int = 1,
    ndim: int = 1,
    state_channels_last: int = -1,
    **others: int,
) -> tuple[Output, Output]:
    refuse_options(ndim=ndim != 1, state_channels_last=state_channels_last > 0, **others)
    return causal_conv_with_state(x, weights, bias, past, activation=activation, dilation=dilation)


def _repeated(x: Output, width: Size, heads: int) -> Output:
    """Packed heads of this width, each as often as makes `heads` of them."""
    count = share(x.shape[2], fixed(width))
    spread = (*x.shape[:2], count, share(heads, fixed(count)), width)
    return ops.reshape(ops.broadcast_to(ops.reshape(x, (*spread[:3], 1, width)), spread), (*x.shape[:2], heads * width))


@onnx_op("LinearAttention", domain=MICROSOFT)
def linear_attention_with_shared_heads(
    queries: Output,
    keys: Output,
    values: Output,
    past: Output | None = None,
    decay: Output | None = None,
    beta: Output | None = None,
    *,
    kv_num_heads: int,
    q_num_heads: int,
    chunk_size: int = 64,
    scale: float = 0.0,
    state_window: int = 0,
    update_rule: str = "gated_delta",
) -> list[Output]:
    """`kv_num_heads` counts the values. Queries and keys may have fewer heads, which values then share."""
    refuse_options(state_window=state_window)
    require_rank(queries, "the query", 3)
    require_rank(keys, "the key", 3)
    width, heads = share(queries.shape[2], q_num_heads), max(q_num_heads, kv_num_heads)
    return linear_attention(
        *(_repeated(queries, width, heads), _repeated(keys, width, kv_num_heads), values, past, decay, beta),
        kv_num_heads=kv_num_heads,
        q_num_heads=heads,
        scale=scale,
        update_rule=update_rule,
        output_count=2,
    )[:2]


def _log_decay(decay: Output, a_log: Output | None, dt_bias: Output | None, activation: str, lowest: float) -> Output:
    """`decay` is [batch, tokens, heads, 1 or width]."""
    if one_of("gate_activation", activation, ("none", "softplus", "qwen", "sigmoid", "kda")) == "none":
        return decay
    if a_log is None:
        raise ShapeError(f"the gate_activation {activation!r} needs a_log")
    heads, rate = decay.shape[2], ops.exp(a_log)[:, None]
    decay = plus(decay, None if dt_bias is None else ops.reshape(dt_bias, (heads, product(dt_bias.shape) // heads)))
    return (
        ops.sigmoid(rate * decay) * lowest
        if activation in ("sigmoid", "kda")
        else -rate * standard_op("Softplus", decay)
    )


@onnx_op("GatedDeltaNet", domain=MICROSOFT)
def gated_delta_net(
    query: Output,
    key: Output | None = None,
    value: Output | None = None,
    cu_seqlens: Output | None = None,
    decay: Output | None = None,
    beta: Output | None = None,
    state: Output | None = None,
    a_log: Output | None = None,
    dt_bias: Output | None = None,
    *,
    beta_activation: str = "none",
    chunk_size: int = 64,
    gate_activation: str = "none",
    gate_lower_bound: float = -5.0,
    qk_l2_norm: int = 0,
    scale: float = 0.0,
    state_update_capacity: int = 0,
    update_rule: str = "gated_delta",
) -> list[Output]:
    """The state is [batch, heads, value width, key width]. Tokens have one axis, or two for batch and sequence."""
    refuse_options(cu_seqlens=cu_seqlens, state_update_capacity=state_update_capacity)
    if key is None or value is None:
        if state is None:
            raise ShapeError("a query packed with key and value needs initial_state")
        require_rank(state, "initial_state", 4)
        _, heads, value_width, width = state.shape
        size = share(query.shape[-1] - heads * value_width, 2)
        query, key, value = (
            ops.reshape(x, (*x.shape[:-1], share(x.shape[-1], fixed(each)), each))
            for x, each in zip(
                ops.split(query, -1, [size, size, heads * value_width]), (width, width, value_width), strict=True
            )
        )
    require_rank(query, "the query", 3, 4)
    require(query.rank == 4 or state is not None, "tokens on one axis need initial_state, which tells the batch size")
    leading = query.rank - 2
    tokens = query.shape[:2] if state is None or leading == 2 else (state.shape[0], query.shape[0] // state.shape[0])

    def packed(x: Output, axes: int = leading) -> Output:
        return ops.reshape(ops.cast(x, FLOAT32), (*tokens, product(x.shape[axes:])))

    pair = [ops.cast(x, FLOAT32) for x in (query, key)]
    if qk_l2_norm:
        epsilon = 1e-6 if gate_activation in ("sigmoid", "kda") else 1e-12  # As ONNX Runtime's kernels have it.
        pair = [x / ops.sqrt(ops.reduce_sum(x * x, -1, keep=True) + epsilon) for x in pair]
    heads, key_heads = fixed(value.shape[-2]), fixed(query.shape[-2])
    if decay is not None:
        decay = ops.reshape(packed(decay), (*tokens, heads, share(product(decay.shape[leading:]), heads)))
        decay = packed(_log_decay(decay, a_log, dt_bias, gate_activation, gate_lower_bound), 2)
    if beta is not None:
        beta = (
            ops.sigmoid(packed(beta))
            if one_of("beta_activation", beta_activation, ("none", "sigmoid")) == "sigmoid"
            else packed(beta)
        )
    result, state = linear_attention(
        *(
            packed(pair[0]),
            packed(pair[1]),
            packed(value),
            None if state is None else ops.move_axis(state, 2, 3),
            decay,
            beta,
        ),
        kv_num_heads=key_heads,
        q_num_heads=key_heads,
        scale=scale,
        update_rule=update_rule,
        v_num_heads=heads,
        output_count=2,
    )[:2]
    return [relaxed_cast(ops.reshape(result, value.shape), value.dtype), ops.move_axis(state, 2, 3)]
