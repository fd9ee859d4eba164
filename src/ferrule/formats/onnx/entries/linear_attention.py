"""LinearAttention. Tokens go in chunks: within one they meet through products, and only the chunks form a loop."""

from __future__ import annotations

import numpy as np

from ferrule import ops
from ferrule.formats.onnx.entries.common.heads import merge_heads, share, split_heads
from ferrule.formats.onnx.entries.common.operands import resized
from ferrule.formats.onnx.registry import onnx_op
from ferrule.ir import Output
from ferrule.ir.sizes import ceil_divide, fixed
from ferrule.ir.types import FLOAT32, FLOAT64
from ferrule.ops.builders.arguments import one_of, require_rank, shaped
from ferrule.ops.checks import require
from ferrule.ops.elementwise import relaxed_cast
from ferrule.ops.recurrence import recur

CHUNK = 16
# The exponential of this is zero in float32, and differences of its sums stay finite.
_FORGOTTEN = -200


def _advance(state: Output, kept: Output, keys: Output, updates: Output, recall: Output | None = None) -> list[Output]:
    return [state * kept + keys @ (updates if recall is None else updates - recall @ state)]


def _factor(logarithm: Output) -> Output:
    return ops.exp(ops.cast(logarithm, FLOAT32))


def _affinities(rows: Output, keys: Output, faded: Output, diagonal: int) -> Output:
    """Each row's product with every earlier key of its chunk, as that key has decayed by then."""
    decays = _factor(faded[..., :, None, :] - faded[..., None, :, :])
    if faded.shape[-1] == 1:
        products = rows @ ops.move_axis(keys, -1, -2) * decays[..., 0]
    else:
        products = ops.reduce_sum(rows[..., :, None, :] * keys[..., None, :, :] * decays, -1)
    return ops.where(ops.constant(np.tri(fixed(keys.shape[-2]), k=diagonal, dtype=bool)), products, 0)


def _lower_times(lower: Output, x: Output) -> Output:
    """`lower @ x` without the zeros above the diagonal, through which a token's NaN would reach earlier tokens."""
    if (size := fixed(lower.shape[-1])) == 1:
        return lower * x
    is_used = ops.constant(np.tri(size, dtype=bool)[..., None])
    return ops.reduce_sum(ops.where(is_used, lower[..., None] * x[..., None, :, :], 0), -2)


def _inverse(lower: Output) -> Output:
    """Of `1 + lower`, which is (1 - L)(1 + L^2)(1 + L^4)... for a strictly lower L. Terms cancel, hence float64."""
    size = fixed(lower.shape[-1])
    power = -ops.cast(lower, FLOAT64)
    total = power + np.eye(size)
    for _ in range((size - 1).bit_length() - 1):
        power = _lower_times(power, power)
        total = total + _lower_times(total, power)
    return ops.cast(total, FLOAT32)


def _scan(
    start: Output, queries: Output, keys: Output, values: Output, decay: Output, rates: Output | None
) -> tuple[Output, Output]:
    """The results, and the states between chunks. Operands are [chunks, batch, heads, readers or 1, tokens, width]."""
    faded = ops.cumulative("add", ops.cast(ops.maximum(decay, _FORGOTTEN), FLOAT64), -2)
    last, chunks = faded[..., -1:, :], keys.shape[0]
    writes = [values]
    if rates is not None:  # Each update corrects what those before it wrote, which is a triangular system.
        mixture = _inverse(rates * _affinities(keys, keys, faded, -1))
        writes = [_lower_times(mixture, rates * x) for x in (values, keys * _factor(faded))]
    sequences = [ops.move_axis(x, -1, -2) for x in (_factor(last), keys * _factor(last - faded))] + writes
    if chunks == 1:
        history = ops.stack([start, *_advance(start, *(x[0] for x in sequences))])
    else:
        (history,) = recur(_advance, [start], sequences)
    before = ops.narrow(history, 0, 0, chunks)
    updates = values if rates is None else writes[0] - writes[1] @ before
    return (queries * _factor(faded)) @ before + _lower_times(_affinities(queries, keys, faded, 0), updates), history


@onnx_op("LinearAttention", since=27)
def linear_attention(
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
    update_rule: str = "gated_delta",
    v_num_heads: int = 0,
    output_count: int,
) -> list[Output]:
    one_of("update_rule", update_rule, ("linear", "gated", "delta", "gated_delta"))
    for role, value, word in (("decay", decay, "gated"), ("beta", beta, "delta")):
        require((value is not None) == (word in update_rule), f"{role} is needed by the {word} rules, and only those")
    require(not v_num_heads or q_num_heads == kv_num_heads, "v_num_heads needs equal numbers of query and key heads")
    require_rank(queries, "the query", 3)
    (batch, tokens, _), dtype, state_dtype = queries.shape, queries.dtype, (queries if past is None else past).dtype
    heads, chunk = v_num_heads or kv_num_heads, 1 if tokens == 1 or output_count > 2 else CHUNK
    chunks, repeats = ceil_divide(tokens, chunk), fixed(share(heads, kv_num_heads))

    def chunked(x: Output, count: int, repeats: int = 1) -> Output:
        """Padding has no key, rate or decay, so it leaves the state as it is."""
        x = split_heads(ops.cast(shaped(x, (batch, tokens, *x.shape[-1:]), "an input for each token"), FLOAT32), count)
        if repeats > 1:
            x = ops.take(x, ops.divide(ops.iota(count * repeats), repeats), 1)
        shape = (batch, heads, share(x.shape[1], heads), chunks, chunk, x.shape[3])
        return ops.move_axis(ops.reshape(resized(x, 2, chunks * chunk), shape), 3, 0)

    queries, keys = chunked(queries, q_num_heads, repeats), chunked(keys, kv_num_heads, repeats)
    values = chunked(values, heads)
    shape = (batch, heads, keys.shape[-1], values.shape[-1])
    start = ops.full(shape, 0, FLOAT32) if past is None else shaped(ops.cast(past, FLOAT32), shape, "past_state")
    decay = ops.full((chunks, 1, 1, 1, chunk, 1), 0, FLOAT32) if decay is None else chunked(decay, heads)
    rates = None if beta is None else chunked(ops.broadcast_to(beta, (batch, tokens, heads)), heads)
    result, history = _scan(start[:, :, None], queries, keys, values, decay, rates)
    result = ops.reshape(ops.move_axis(result, 0, 3), (batch, heads * queries.shape[3], chunks * chunk, shape[3]))
    result = merge_heads(ops.narrow(result, 2, 0, tokens)) * (scale or max(fixed(shape[2]), 1) ** -0.5)
    states = relaxed_cast(ops.move_axis(history[:, :, :, 0], 0, 1), state_dtype)
    return [relaxed_cast(result, dtype), states[:, chunks], ops.narrow(states, 1, 1, chunks)]
