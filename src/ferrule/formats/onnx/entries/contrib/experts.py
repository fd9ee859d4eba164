"""Mixtures of experts. Tokens are sorted by expert, so each expert's packed weights meet only its own tokens."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

from ferrule import ops
from ferrule.errors import UnsupportedError
from ferrule.formats.onnx.entries.common.heads import share
from ferrule.formats.onnx.entries.common.operands import MICROSOFT, refuse_options
from ferrule.formats.onnx.entries.packing import unpack_bytes
from ferrule.formats.onnx.entries.quantized import UINT8
from ferrule.formats.onnx.registry import onnx_op
from ferrule.ir import Output
from ferrule.ir.sizes import fixed, product
from ferrule.ir.types import INT64
from ferrule.ops.builders.arguments import one_of, require_rank, shaped
from ferrule.ops.checks import require
from ferrule.ops.dynamic import split_by
from ferrule.ops.elementwise import at_least_float32, relaxed_cast
from ferrule.ops.quantization import BlockProduct

# From an expert's number and its rows to their product with its weights.
Layer = Callable[[int, Output], Output]


def _dense(weights: Output, bias: Output | None, expert: int, x: Output) -> Output:
    """Older files give the shape of the weights transposed, with the elements in the same order."""
    depth = x.shape[1]
    y = x @ ops.transpose(ops.reshape(weights[expert], (share(product(weights.shape[1:]), depth), depth)))
    return y if bias is None else y + bias[expert]


def _quantized(packed: Output, scales: Output | None, bias: Output | None, zeros: Output | None, bits: int) -> Layer:
    if bits not in (2, 4, 8):
        raise UnsupportedError(f"codes of {bits} bits are not supported; quantise to 2, 4 or 8")
    if scales is None:
        raise UnsupportedError("experts without scales are not supported; quantise them to integers")
    require_rank(scales, "the scales", 2, 3)
    steps = scales if scales.rank == 3 else scales[..., None]
    _, columns, blocks = steps.shape

    def layer(expert: int, x: Output) -> Output:
        size = share(x.shape[1] * bits, 8 * blocks)
        if zeros is None:
            offsets = ops.full((columns, blocks), 1 << bits - 1, UINT8)
        else:
            offsets = ops.narrow(unpack_bytes(zeros[expert], bits), -1, 0, scales.shape[-1])
        codes, offsets = ops.reshape(packed[expert], (columns, blocks, size)), ops.reshape(offsets, (columns, blocks))
        y = BlockProduct(bits)(x, codes, ops.cast(steps[expert], x.dtype), offsets)
        return y if bias is None else y + bias[expert]

    return layer


def _activated(
    x: Output,
    linear: Output | None,
    *,
    activation_alpha: float = 1.0,
    activation_beta: float = 0.0,
    activation_type: str = "relu",
    swiglu_fusion: int = 0,
    swiglu_limit: float = math.inf,
    swiglu_limit_after_activation: int = 0,
    use_sparse_mixer: int = 0,
) -> Output:
    """`linear` is the third layer's result, which the activation gates."""
    refuse_options(swiglu_limit_after_activation=swiglu_limit_after_activation, use_sparse_mixer=use_sparse_mixer)
    if one_of("activation_type", activation_type, ("relu", "gelu", "silu", "identity", "swiglu")) == "swiglu":
        if linear is None:
            half = share(x.shape[1], 2)
            is_halved = one_of("swiglu_fusion", swiglu_fusion, (0, 1, 2)) == 2
            x, linear = ops.split(x, 1, [half, half]) if is_halved else (ops.narrow(x, 1, n, half, 2) for n in (0, 1))
        if swiglu_limit < math.inf:
            x, linear = ops.minimum(x, swiglu_limit), ops.clip(linear, -swiglu_limit, swiglu_limit)
        return x * ops.sigmoid(x * activation_alpha) * (linear + activation_beta)
    if activation_type == "gelu":
        x = ops.gelu(x, approximate=True)
    elif activation_type != "identity":
        x = ops.relu(x) if activation_type == "relu" else x * ops.sigmoid(x)
    return x if linear is None else x * linear


def _choose(x: Output, router: Output, weights: Output, k: int) -> tuple[Output, Output]:
    """Each token's logits, and its `k` experts."""
    require_rank(x, "the input", 2, 3)
    require_rank(weights, "the weights", 3)
    require(0 < k <= fixed(weights.shape[0]), f"k is {k}, but there are {weights.shape[0]} experts")
    logits = at_least_float32(shaped(router, (product(x.shape[:-1]), weights.shape[0]), "router_probs"))
    return logits, ops.arg_sort(logits, 1, descending=True, count=k)


def _mix(x: Output, chosen: Output, shares: Output, experts: int, layers: Sequence[Layer], **activation: Any) -> Output:
    """`chosen` and `shares` are [tokens, k]."""
    (tokens, k), width = chosen.shape, x.shape[-1]
    chosen = ops.reshape(chosen, [tokens * k])
    order = ops.arg_sort(chosen, 0)
    counts = ops.scatter(ops.full([experts], 0, INT64), [chosen], ops.constant(1, INT64), "add")
    rows = ops.take(ops.reshape(x, (tokens, width)), ops.divide(order, k))
    results = []
    for expert, own in enumerate(split_by(rows, counts)):
        hidden, *linear = (layer(expert, own) for layer in layers[::2])
        results.append(layers[1](expert, _activated(hidden, linear[0] if linear else None, **activation)))
    places = ops.scatter(ops.full(order.shape, 0, INT64), [order], ops.iota(tokens * k))
    mixed = at_least_float32(ops.take(ops.concat(results, 0), ops.reshape(places, (tokens, k)))) * shares[..., None]
    return relaxed_cast(ops.reshape(ops.reduce_sum(mixed, 1), x.shape), x.dtype)


@onnx_op("MoE", domain=MICROSOFT)
def mixture_of_experts(
    x: Output,
    router: Output,
    weights1: Output,
    bias1: Output | None,
    weights2: Output,
    bias2: Output | None = None,
    weights3: Output | None = None,
    bias3: Output | None = None,
    *,
    k: int = 1,
    normalize_routing_weights: int = 0,
    **activation: Any,
) -> Output:
    logits, chosen = _choose(x, router, weights1, k)
    if normalize_routing_weights:
        shares = ops.softmax(ops.take_along_axis(logits, chosen, 1))
    else:
        shares = ops.take_along_axis(ops.softmax(logits), chosen, 1)
    pairs = ((weights1, bias1), (weights2, bias2), (weights3, bias3))
    layers = [partial(_dense, weights, bias) for weights, bias in pairs if weights is not None]
    return _mix(x, chosen, shares, fixed(weights1.shape[0]), layers, **activation)


@onnx_op("QMoE", domain=MICROSOFT)
def quantized_mixture_of_experts(
    x: Output,
    router: Output,
    weights1: Output,
    scales1: Output | None,
    bias1: Output | None,
    weights2: Output,
    scales2: Output | None = None,
    bias2: Output | None = None,
    weights3: Output | None = None,
    scales3: Output | None = None,
    bias3: Output | None = None,
    zeros1: Output | None = None,
    zeros2: Output | None = None,
    zeros3: Output | None = None,
    router_weights: Output | None = None,
    *float_scales: Output | None,
    accuracy_level: int = 0,
    block_size: int = 0,
    expert_weight_bits: int = 4,
    fc1_expert_weight_bits: int = 0,
    fc2_expert_weight_bits: int = 0,
    fc3_expert_weight_bits: int = 0,
    k: int = 1,
    normalize_routing_weights: int = 0,
    quant_type: str = "int",
    weights_prepacked: int = -1,
    **activation: Any,
) -> Output:
    """The shape of the scales tells the size of a block."""
    refuse_options(quant_type=quant_type != "int" or float_scales, weights_prepacked=weights_prepacked > 0)
    logits, chosen = _choose(x, router, weights1, k)
    if router_weights is None:
        shares = ops.softmax(ops.take_along_axis(logits, chosen, 1))
    else:
        given = at_least_float32(shaped(router_weights, logits.shape, "router_weights"))
        shares = ops.take_along_axis(given, chosen, 1)
        if normalize_routing_weights:
            total = ops.reduce_sum(shares, 1, keep=True)
            shares = ops.where(ops.equal(total, 0), 0, shares / total)
    operands = (
        (weights1, scales1, bias1, zeros1, fc1_expert_weight_bits),
        (weights2, scales2, bias2, zeros2, fc2_expert_weight_bits),
        (weights3, scales3, bias3, zeros3, fc3_expert_weight_bits),
    )
    layers = [
        _quantized(weights, scales, bias, zeros, bits or expert_weight_bits)
        for weights, scales, bias, zeros, bits in operands
        if weights is not None
    ]
    return _mix(x, chosen, shares, fixed(weights1.shape[0]), layers, **activation)
