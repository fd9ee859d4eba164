import numpy as np
import pytest
from support.onnx_ops.layers import attention, group_query
from support.onnx_ops.samples import DEVICES, Draw, Sample, assert_close, check, onnx_reference, onnx_runtime, seeds

from ferrule.errors import IndexRangeError, ShapeError, UnsupportedError


def with_infinities(sample):
    """ONNX Runtime reports a hidden score as the lowest float."""
    return [np.where(x < -1e38, -np.inf, x) for x in onnx_runtime(sample)]


@seeds(24)
def test_attention_agrees_with_the_onnx_reference(device, seed):
    check(lambda draw: attention(draw, 25), device, seed, onnx_reference)


@seeds(12)
def test_attention_agrees_with_onnx_runtime(device, seed):
    check(lambda draw: attention(draw, draw.pick(23, 24)), device, seed, with_infinities)


@pytest.mark.parametrize("device", DEVICES)
def test_a_mask_of_one_column_broadcasts_in_opset_23(device):
    inputs = list(Draw(0, 1, 1).normal(3, 1, 2, 5, 4))
    wanted = onnx_runtime(Sample("Attention", *inputs, opset=23))
    assert_close(Sample("Attention", *inputs, np.ones((5, 1), bool), opset=23).run(device), wanted)


def test_heads_that_do_not_divide_are_refused():
    queries, keys = np.ones((1, 3, 2, 4), np.float32), np.ones((1, 2, 2, 4), np.float32)
    with pytest.raises(ShapeError, match="3 cannot be shared among 2 heads"):
        Sample("Attention", queries, keys, keys, opset=23).run("reference")


@seeds(8)
@pytest.mark.parametrize("op", ["RotaryEmbedding", "ms.RotaryEmbedding"])
def test_rotary_embedding(op, device, seed):
    def make(draw):
        batch, tokens, turned = draw.batch, draw.length, draw.pick(4, 8)
        x = draw.pick(draw.normal(batch, tokens, 24), draw.normal(batch, 3, tokens, 8))
        tables, positions = (
            [draw.weights(20, turned // 2) for _ in "cs"],
            draw.integers(0, 19, batch, tokens, dtype=np.int64),
        )
        attributes = {"interleaved": draw.pick(0, 1), "num_heads": 3, "rotary_embedding_dim": turned % 8}
        if op == "RotaryEmbedding":
            inputs = draw.pick([*tables, positions], [table.array[positions] for table in tables])
            return Sample(op, x, *inputs, opset=23, **attributes)
        if turned == 8:
            attributes["num_heads"] = draw.maybe(3)
        return Sample(op, x, draw.pick(positions, np.array([batch])), *tables, **attributes)

    check(make, device, seed)


@seeds(12)
def test_linear_attention(device, seed):
    def make(draw):
        rule, leading = draw.pick("linear", "gated", "delta", "gated_delta"), (draw.batch, draw.length)
        query_heads, value_heads = draw.pick((2, 0), (4, 0), (2, 6))
        heads = value_heads or 2
        return Sample(
            "LinearAttention",
            *(draw.normal(*leading, width) / 2 for width in (query_heads * 4, 8, heads * 3)),
            draw.maybe(draw.normal(draw.batch, heads, 4, 3)),
            -abs(draw.normal(*leading, heads * draw.pick(1, 4))) if "gated" in rule else None,
            abs(draw.normal(*leading, draw.pick(1, heads))) / 2 if "delta" in rule else None,
            **{"q_num_heads": query_heads, "kv_num_heads": 2, "v_num_heads": value_heads, "update_rule": rule},
            scale=draw.maybe(0.7),
            outputs=draw.pick(2, 3),
            opset=29,
        )

    check(make, device, seed, onnx_reference, sizes=[(2, seed % 3), (3, 37), (4, 3), (2, 16)])


@pytest.mark.parametrize("device", DEVICES)
def test_linear_attention_with_equal_keys_and_a_full_reset(device):
    """The worst cases for the triangular system of a chunk and for differences of summed decays."""
    draw = Draw(0, 1, 1)
    decay, keys = np.zeros((1, 40, 1), np.float32), np.full((1, 40, 4), 0.5, np.float32)
    decay[0, [19, 22], 0] = -np.inf, -1e9
    inputs = (draw.normal(1, 40, 4), keys, draw.normal(1, 40, 3), None, decay, np.ones_like(decay))
    sample = Sample("LinearAttention", *inputs, q_num_heads=1, kv_num_heads=1, outputs=2, opset=29)
    assert_close(sample.run(device), onnx_reference(sample))


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("spoilt", [1, 2, 4, 5])
def test_linear_attention_keeps_a_nan_from_earlier_tokens(spoilt, device):
    draw = Draw(0, 1, 1)
    gates = abs(draw.normal(2, 1, 30, 1)) / 2
    inputs = [*(draw.normal(1, 30, 4) / 2 for _ in range(3)), None, -gates[0], gates[1]]
    inputs[spoilt][0, 25] = np.nan
    sample = Sample("LinearAttention", *inputs, q_num_heads=1, kv_num_heads=1, outputs=2, opset=29)
    found, wanted = sample.run(device)[0], onnx_reference(sample)[0]
    assert np.isfinite(wanted[0, :25]).all() and np.isnan(wanted[0, 25:]).all()
    np.testing.assert_allclose(found, wanted, atol=1e-5)


@seeds(4)
def test_causal_convolution(device, seed):
    def make(draw):
        taps, gap = draw.pick(1, 4), draw.pick(1, 2)
        inputs = [draw.normal(draw.batch, 5, draw.length), draw.weights(5, 1, taps), draw.maybe(draw.weights(5))]
        past, activation = draw.maybe(draw.normal(draw.batch, 5, (taps - 1) * gap)), draw.pick("none", "silu")
        return Sample("CausalConvWithState", *inputs, past, outputs=2, opset=29, dilation=gap, activation=activation)

    check(make, device, seed, onnx_reference)


@seeds(4)
def test_grouped_matmul_with_few_and_many_rows(device, seed):
    def make(draw):
        inputs = [draw.normal(draw.length, 5), draw.weights(8, 5, 5), draw.integers(0, 7, draw.length, 2)]
        return Sample("GroupedMatMul", *inputs, draw.maybe(draw.weights(8, 5)), transB=draw.pick(0, 1), opset=29)

    check(make, device, seed, onnx_reference)


def padding(draw, tokens, total):
    """Each form of mask. The first key stays, so that no causal row is all padding."""
    ends, raw = draw.integers(2, total, draw.batch), draw.integers(0, 1, draw.batch, tokens, total)
    raw[..., 0] = 1
    return draw.pick(None, ends, raw[:, 0], raw)


@seeds(12)
@pytest.mark.parametrize("op", ["ms.Attention", "ms.QAttention"])
def test_projected_attention(op, device, seed):
    def make(draw):
        batch, tokens, past = draw.batch, draw.length, draw.maybe(draw.normal(2, draw.batch, 2, draw.batch, 4))
        total, causal = tokens + batch * (past is not None), draw.pick(0, 1)
        mask = padding(draw, tokens, total)
        if not causal and draw.pick(0, 0, 1):
            mask = np.concatenate([draw.integers(2, total, batch), draw.integers(0, 1, batch)])
        attributes = {
            "num_heads": 2,
            "unidirectional": causal,
            "scale": draw.maybe(0.3),
            "outputs": 1 + (past is not None),
        }
        if op == "ms.QAttention":
            columns = draw.pick((), (24,))
            inputs = [draw.codes(np.uint8, batch, tokens, 6), draw.stored_codes(np.int8, 6, 24), draw.weights(24)]
            inputs += [draw.scales(about=0.01), draw.scales(*columns, about=0.01), mask, draw.stored_codes(np.uint8)]
            return Sample(op, *inputs, draw.maybe(draw.stored_codes(np.int8, *columns, spread=5)), past, **attributes)
        sizes = None if past is not None else draw.maybe([8, 8, 12])
        inputs = [draw.normal(batch, tokens, 6), draw.weights(6, sum(sizes or [24])), draw.weights(sum(sizes or [24]))]
        bias = draw.maybe(draw.normal(draw.pick(1, batch), draw.pick(1, 2), tokens, total)) if past is None else None
        return Sample(
            op, *inputs, mask, past, bias, qkv_hidden_sizes=sizes, mask_filter_value=draw.maybe(-3.0), **attributes
        )

    check(make, device, seed)


@seeds(16)
def test_multi_head_attention(device, seed):
    def make(draw):
        batch, tokens, form = draw.batch, draw.length, draw.pick("self", "cross", "past", "heads")
        count = tokens + 2 * (form in ("cross", "heads"))
        total, shape = count + batch * (form == "past"), (batch, 2, count, 4) if form == "heads" else (batch, count, 8)
        return Sample(
            "ms.MultiHeadAttention",
            *(draw.normal(batch, tokens, 8), draw.normal(*shape), draw.normal(*shape), draw.maybe(draw.weights(24))),
            padding(draw, tokens, total),
            draw.maybe(draw.normal(1, 2, tokens, total)),
            *(draw.normal(2, batch, 2, batch, 4) if form == "past" else ()),
            num_heads=2,
            unidirectional=draw.pick(0, count == tokens) + 0,
            scale=draw.maybe(0.3),
            outputs=draw.pick(3, 4) if form == "past" else 1,
        )

    check(make, device, seed, with_infinities)


@pytest.mark.parametrize("device", DEVICES)
def test_multi_head_attention_with_packed_inputs(device):
    packed = Draw(0, 1, 1).normal(2, 5, 2, 3, 4)
    parts = [packed[:, :, :, index].reshape(2, 5, 8) for index in range(3)]
    wanted = onnx_runtime(Sample("ms.MultiHeadAttention", *parts, num_heads=2))
    for inputs in ([packed], [parts[0], packed[:, :, :, 1:]]):
        assert_close(Sample("ms.MultiHeadAttention", *inputs, num_heads=2).run(device), wanted)


@seeds(24)
def test_group_query_attention(device, seed):
    check(group_query, device, seed)


@seeds(12)
@pytest.mark.parametrize("form", ["padded prompt", "roomy cache", "padded chunk"])
def test_group_query_attention_with_padding(form, device, seed):
    """Only the rows of real tokens are defined."""
    draw, tokens = Draw(seed, 3, 1), 1 if form == "roomy cache" else 4
    real = np.array([tokens, 1, max(tokens - 1, 1)], np.int32)
    counts = real if form == "padded prompt" else real + draw.integers(1, 5, 3)
    sample = Sample(
        "ms.GroupQueryAttention",
        *(draw.normal(3, tokens, 16 * heads) for heads in (4, 2, 2)),
        *draw.normal(2, 3, 2, draw.pick(0, 12) if form == "padded prompt" else 12, 16),
        *(counts - 1, counts.max(), draw.weights(16, 8), draw.weights(16, 8)),
        draw.maybe(draw.integers(0, 9, 3, tokens, dtype=np.int64)),
        *[None] * 6,
        real if form == "padded chunk" else None,
        **{"num_heads": 4, "kv_num_heads": 2, "do_rotary": 1, "local_window_size": draw.maybe(2), "outputs": 3},
    )

    def defined(results):
        limits = zip(results, (real, counts, counts), strict=True)
        return [row[..., :count, :] for result, limit in limits for row, count in zip(result, limit, strict=True)]

    got, wanted = sample.run(device), onnx_runtime(sample)
    assert [x.shape for x in got] == [x.shape for x in wanted]
    assert_close(defined(got), defined(wanted))


@pytest.mark.parametrize("device", DEVICES)
def test_group_query_attention_normalises_queries_and_keys(device):
    draw = Draw(0, 1, 1)
    parts, gains = draw.normal(3, 1, 5, 2, 8), draw.normal(2, 8)
    normed = parts.copy()
    normed[:2] *= gains[:, None, None, None] / np.sqrt((parts[:2] ** 2).mean(-1, keepdims=True) + 1e-6)

    def sample(parts, *gains):
        inputs = (*parts.reshape(3, 1, 5, 16), None, None, np.int32([4]), np.int32(5), *[None] * 7, *gains)
        return Sample("ms.GroupQueryAttention", *inputs, num_heads=2, kv_num_heads=2, outputs=3)

    assert_close(sample(parts, *gains).run(device), onnx_runtime(sample(normed)))


def test_a_growing_cache_needs_no_more_compilations():
    program = check(lambda draw: group_query(draw, "token"), "cpu", 1, sizes=[(2, n) for n in range(3, 12)])
    assert program.compilations == 1


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("last", [-2, 9])
def test_a_sequence_outside_the_cache_is_refused(device, last):
    sample = group_query(Draw(0, 2, 5), "token")
    sample.feeds["x5"][1] = last
    with pytest.raises(IndexRangeError, match="GroupQueryAttention"):
        sample.run(device)


@pytest.mark.parametrize("option", [{"sliding_window_cache": 1}, {"k_quant_type": "PER_TENSOR"}, {"qk_output": 1}])
def test_options_that_are_not_implemented_are_refused(option):
    with pytest.raises(UnsupportedError, match=min(option)):
        group_query(Draw(0, 2, 5), **option).run("reference")
