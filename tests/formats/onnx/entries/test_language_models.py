"""The ops of ONNX Runtime's language-model tools."""

import numpy as np
import onnxruntime
import pytest
from onnx import helper
from support.onnx_ops.samples import DEVICES, Draw, Sample, Stored, assert_close, check, onnx_runtime, seeds

import ferrule
from ferrule.errors import ShapeError, UnsupportedError


def codes(draw, *shape):
    return draw.stored_codes(np.uint8, *shape, spread=128)


def bnb4(draw):
    columns, depth = draw.pick((8, 32), (5, 13))
    weights = codes(draw, -(-columns * depth // 2)), draw.scales(-(-columns * depth // 16))
    options = {"K": depth, "N": columns, "block_size": 16, "quant_type": draw.pick(0, 1)}
    return Sample("ms.MatMulBnb4", draw.normal(draw.batch, draw.length, depth), *weights, **options)


def routing(draw, activation):
    x = draw.normal(*draw.pick((draw.batch, draw.length), (draw.batch,)), 32)
    options = {"k": draw.pick(1, 2), "normalize_routing_weights": draw.pick(0, 1), "activation_type": activation}
    if activation == "swiglu":
        options |= {"swiglu_fusion": 1, "activation_alpha": 1.702, "activation_beta": 1.0}
        options["swiglu_limit"] = draw.maybe(2.0)
    return x, draw.normal(x.size // 32, 4), 32 * (1 + (activation == "swiglu")), options


def moe(draw):
    x, router, wide, options = routing(draw, draw.pick("relu", "gelu", "silu", "identity", "swiglu"))
    first = draw.weights(4, wide, 32), draw.maybe(draw.weights(4, wide))
    return Sample("ms.MoE", x, router, *first, draw.weights(4, 32, 32), draw.maybe(draw.weights(4, 32)), **options)


def quantized_moe(draw):
    x, router, wide, options = routing(draw, "swiglu")
    # ONNX Runtime rounds the activations too for blocks of 8 bits.
    (bits, block), has_zeros, layers, zeros = draw.pick((4, 16), (4, None), (8, None)), draw.pick(0, 1), [], []
    for columns in (wide, 32):
        scales = draw.scales(4, columns, *[2] * bool(block), about=0.5 / 2**bits)
        layers += [codes(draw, 4, columns, 4 * bits), scales, draw.maybe(draw.weights(4, columns))]
        zeros.append(codes(draw, 4, *((columns, 1) if block else (columns * bits // 8,))) if has_zeros else None)
    shares = draw.maybe(abs(draw.normal(*router.shape)))
    inputs = (x, router, *layers, None, None, None, *zeros, None, shares)
    return Sample("ms.QMoE", *inputs, expert_weight_bits=bits, block_size=block, **options)


def rotary(draw):
    batch, tokens, turned = draw.batch, draw.length, draw.pick(12, 16)
    x = draw.pick(draw.normal(batch, tokens, 32), draw.normal(batch, 2, tokens, 16))
    options = {"interleaved": draw.pick(0, 1), "mrope_layout": draw.pick(0, 1), "rotary_embedding_dim": turned % 16}
    positions = draw.integers(0, 19, 3, batch, tokens, dtype=np.int64)
    tables = [draw.weights(20, turned // 2) for _ in "cs"]
    return Sample(
        "ms.MRotaryEmbedding", x, positions, *tables, mrope_section=[turned // 2 - 3, 2, 1], num_heads=2, **options
    )


def linear_attention(draw):
    (queries, keys, values), lead = draw.pick((2, 2, 2), (4, 2, 2), (2, 2, 4), (4, 2, 4)), (draw.batch, draw.length)
    inputs = [draw.normal(*lead, queries * 4), draw.normal(*lead, keys * 4) / 3, draw.normal(*lead, values * 3)]
    inputs += [draw.maybe(draw.normal(draw.batch, values, 4, 3)), -abs(draw.normal(*lead, values))]
    rates = abs(draw.normal(*lead, values)) / 3
    return Sample("ms.LinearAttention", *inputs, rates, q_num_heads=queries, kv_num_heads=values, outputs=2)


def delta_net(draw):
    lead, gate = (
        draw.pick((draw.batch, draw.length), (draw.batch * draw.length,)),
        draw.pick("none", "softplus", "sigmoid"),
    )
    size = draw.pick(1, 1e-5)
    parts = [draw.normal(*lead, 2, 4) * np.float32(size), draw.normal(*lead, 2, 4), draw.normal(*lead, 4, 3)]
    if draw.pick(0, 1):
        parts = [np.concatenate([x.reshape(*lead, -1) for x in parts], -1), None, None]
    decay, state = -abs(draw.normal(*lead, 4, *draw.pick((), (4,)))), draw.normal(draw.batch, 4, 3, 4)
    gates = [] if gate == "none" else [draw.weights(4), draw.weights(*decay.shape[len(lead) :])]
    options = {"gate_activation": gate, "beta_activation": "sigmoid", "qk_l2_norm": 1, "outputs": 2}
    return Sample("ms.GatedDeltaNet", *parts, None, decay, draw.normal(*lead, 4), state, *gates, **options)


CASES = {
    "MatMulBnb4": bnb4,
    "MRotaryEmbedding": rotary,
    "LinearAttention": linear_attention,
    "GatedDeltaNet": delta_net,
    "GatedRMSNorm": lambda d: Sample(
        "ms.GatedRMSNorm",
        d.normal(d.batch, 12),
        d.weights(4),
        d.normal(d.batch, 12),
        activation=d.pick("silu", "sigmoid"),
    ),
    "GatedAdd": lambda d: Sample("ms.GatedAdd", *d.normal(2, d.batch, 6), d.normal(d.batch, 1)),
    "LinearAttentionGate": lambda d: Sample(
        "ms.LinearAttentionGate",
        d.normal(d.batch, 2, 4),
        d.weights(4),
        d.weights(4),
        d.normal(d.batch, 2, 4),
        outputs=2,
    ),
    "CausalConvWithState": lambda d: Sample(
        "ms.CausalConvWithState",
        *(d.normal(d.batch, 4, d.length), d.weights(4, 1, 3), d.maybe(d.weights(4)), d.maybe(d.normal(d.batch, 4, 2))),
        activation=d.pick("none", "silu"),
        state_window=0,
        outputs=2,
    ),
}


@seeds(8)
@pytest.mark.parametrize("name", CASES)
def test_agrees_with_onnx_runtime(name, device, seed):
    assert check(CASES[name], device, seed, tolerance=1e-4).compilations <= 1


def test_bnb4_weights_that_are_not_transposed():
    """ONNX Runtime's CPU kernel transposes them whatever transB says, so it only tells what they are."""
    draw, options = Draw(0, 1, 1), {"K": 8, "N": 4, "block_size": 16, "quant_type": 1}
    x, stored = draw.normal(3, 4), (codes(draw, 16), draw.scales(2))
    (weights,) = onnx_runtime(Sample("ms.MatMulBnb4", np.eye(8, dtype=np.float32), *stored, **options))
    assert_close(Sample("ms.MatMulBnb4", x, *stored, transB=0, **options).run("reference"), [x @ weights.T])


@seeds(12)
@pytest.mark.parametrize("make", [moe, quantized_moe])
def test_experts_agree_with_onnx_runtime(make, device, seed):
    assert check(make, device, seed, tolerance=1e-4).compilations <= 1


@pytest.mark.parametrize("device", DEVICES)
def test_experts_with_a_third_layer_or_halves(device):
    draw = Draw(0, 1, 1)
    x, router, (gate, linear), down = (
        draw.normal(5, 8),
        draw.normal(5, 3),
        draw.normal(2, 3, 6, 8),
        draw.normal(3, 8, 6),
    )
    interleaved = np.stack([gate, linear], 2).reshape(3, 12, 8)
    wanted = onnx_runtime(
        Sample("ms.MoE", x, router, interleaved, None, down, k=2, activation_type="swiglu", swiglu_fusion=1)
    )
    halves = Sample(
        "ms.MoE",
        x,
        router,
        np.concatenate([gate, linear], 1),
        None,
        down,
        k=2,
        activation_type="swiglu",
        swiglu_fusion=2,
    )
    assert_close(halves.run(device), wanted)
    assert_close(
        Sample("ms.MoE", x, router, gate, None, down, None, linear, k=2, activation_type="silu").run(device), wanted
    )


@pytest.mark.parametrize("suffix", [".onnx", ".ferrule"])
def test_experts_can_be_saved(suffix, tmp_path):
    sample, path = moe(Draw(1, 2, 5)), tmp_path / f"model{suffix}"
    ferrule.save(ferrule.load(sample.model()), path)
    results = ferrule.compile(ferrule.load(path), "reference").run(sample.feeds)
    assert_close(list(results.values()), onnx_runtime(sample), 1e-4)


@pytest.mark.parametrize("option", [{"use_sparse_mixer": 1}, {"weights_prepacked": 1}, {"quant_type": "fp4"}])
def test_experts_made_for_gpus_are_refused(option):
    sample = quantized_moe(Draw(0, 2, 5))
    sample.node.attribute.extend(helper.make_attribute(*pair) for pair in option.items())
    with pytest.raises(UnsupportedError, match=min(option)):
        sample.run("reference")


def in_place(first_cache):
    """ONNX Runtime with two caches that are both inputs and outputs, as it needs them to be."""

    def oracle(sample):
        session = onnxruntime.InferenceSession(sample.model().SerializeToString())
        binding = session.io_binding()
        values = {name: onnxruntime.OrtValue.ortvalue_from_numpy(x.copy()) for name, x in sample.feeds.items()}
        for name, value in values.items():
            binding.bind_ortvalue_input(name, value)
        for index, name in enumerate(sample.node.output):
            if index in (1, 2):
                binding.bind_ortvalue_output(name, values[f"x{first_cache + index - 1}"])
            else:
                binding.bind_output(name)
        session.run_with_iobinding(binding)
        return binding.copy_outputs_to_cpu()

    return oracle


@seeds(8)
@pytest.mark.parametrize("op", ["MultiHeadAttention", "DecoderMaskedMultiHeadAttention"])
def test_attention_with_a_shared_cache(op, device, seed):
    is_masked = op != "MultiHeadAttention"

    def make(draw):
        batch, length = 2 * draw.batch, draw.length
        inputs, caches = draw.normal(3, batch, 1, 8), [*draw.normal(2, batch, 2, 9, 4), np.int32([length])]
        bias, offsets = draw.maybe(draw.weights(24)), draw.maybe(draw.normal(1, 2, 1, length + 1))
        mask, beams = (
            draw.maybe(draw.integers(0, 3, batch, length + 1).clip(0, 1)),
            draw.integers(0, 1, draw.batch, 2, 9),
        )
        if mask is not None:
            mask[:, -1] = 1
        if not is_masked:
            return Sample(f"ms.{op}", *inputs, bias, mask, offsets, *caches, beams, num_heads=2, outputs=3)
        search = draw.pick((np.int32([2]), beams), (None, None))
        options = {"num_heads": 2, "past_present_share_buffer": 1, "outputs": 3}
        return Sample(f"ms.{op}", *inputs, mask, offsets, *caches, *search, bias, **options)

    assert check(make, device, seed, in_place(5 if is_masked else 6)).compilations <= 1


@pytest.mark.parametrize("device", DEVICES)
def test_a_full_shared_cache_is_refused(device):
    draw = Draw(0, 1, 1)
    inputs = (*draw.normal(3, 1, 1, 8), None, None, None, *draw.normal(2, 1, 2, 4, 4), np.int32([4]))
    with pytest.raises(ShapeError, match="MultiHeadAttention"):
        Sample("ms.MultiHeadAttention", *inputs, num_heads=2, outputs=3).run(device)


@seeds(2)
def test_masked_cross_attention(device, seed):
    def make(draw):
        inputs = (draw.normal(draw.batch, 1, 8), *draw.normal(2, draw.batch, 2, draw.length, 4), *[None] * 7)
        options = {"num_heads": 2, "output_qk": 1, "outputs": (0, 3)}
        return Sample("ms.DecoderMaskedMultiHeadAttention", *inputs, draw.maybe(draw.weights(24)), **options)

    check(make, device, seed)


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize(("tokens", "total"), [(7, 7), (1, 8)])
def test_sparse_attention(device, tokens, total):
    draw = Draw(0, 1, 1)
    caches = draw.normal(2, 2, 2, 8, 16) * (np.arange(8) < total - tokens)[:, None]
    starts = Stored(np.int32([[0, 1, 3, 5, 8], [0, 1, 3, 6, 9]]))
    columns = Stored(np.int32([[0, 0, 1, 1, 2, 1, 2, 3, -1], [0, 0, 1, 0, 1, 2, 0, 2, 3]]))
    inputs = (draw.normal(2, tokens, 64), *draw.normal(2, 2, tokens, 32), *caches, starts, columns, np.int32([total]))
    options = {"num_heads": 4, "kv_num_heads": 2, "sparse_block_size": 2, "do_rotary": 1, "outputs": 3}
    sample = Sample(
        "ms.SparseAttention", *inputs, np.int32([total] * 2), draw.weights(8, 8), draw.weights(8, 8), **options
    )
    assert_close(sample.run(device), in_place(3)(sample))
