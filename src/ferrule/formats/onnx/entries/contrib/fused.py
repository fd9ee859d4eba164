"""ONNX Runtime's fused activations, products and norms, taken apart so that ferrule's own fusion sees the pieces."""

from __future__ import annotations

from typing import Any

from ferrule import ops
from ferrule.errors import ShapeError
from ferrule.formats.onnx.element_types import dtype_of
from ferrule.formats.onnx.entries.common.named_activations import activate
from ferrule.formats.onnx.entries.common.operands import MICROSOFT, look_up, plus, refuse_options
from ferrule.formats.onnx.entries.norms import group_norm, layer_norm, rms_norm
from ferrule.formats.onnx.entries.products import gemm
from ferrule.formats.onnx.entries.quantized import dequantized
from ferrule.formats.onnx.registry import onnx_op
from ferrule.ir import Output
from ferrule.ir.types import INT32
from ferrule.ops.builders.arguments import one_of, require_rank, shaped
from ferrule.ops.builders.convolution import conv
from ferrule.ops.checks import normalize_axis, require
from ferrule.ops.elementwise import as_value, at_least_float32, relaxed_cast

EPSILON = 1e-12


@onnx_op("Gelu", "BiasGelu", domain=MICROSOFT)
def bias_gelu(x: Output, bias: Output | None = None) -> Output:
    return ops.gelu(plus(x, bias))


@onnx_op("FastGelu", domain=MICROSOFT)
def fast_gelu(x: Output, bias: Output | None = None) -> Output:
    return ops.gelu(plus(x, bias), approximate=True)


@onnx_op("GemmFastGelu", domain=MICROSOFT)
def gemm_fast_gelu(x: Output, weights: Output, bias: Output | None = None) -> Output:
    return fast_gelu(x @ weights, bias)


@onnx_op("QuickGelu", domain=MICROSOFT)
def quick_gelu(x: Output, *, alpha: float = 1.702) -> Output:
    wide = at_least_float32(x)
    return relaxed_cast(wide * ops.sigmoid(wide * alpha), x.dtype)


@onnx_op("BiasSplitGelu", domain=MICROSOFT)
def bias_split_gelu(x: Output, bias: Output) -> Output:
    require_rank(x, "the input", 3)
    value, gate = ops.split(x + bias, 2, [x.shape[2] // 2] * 2)
    return value * ops.gelu(gate)


@onnx_op("BiasAdd", domain=MICROSOFT)
def bias_add(x: Output, bias: Output, skip: Output) -> Output:
    return x + bias + skip


def _matrices(x: Output, transposed: int, rows_first: int) -> Output:
    x = ops.move_axis(x, 0, -2) if rows_first else x
    return ops.move_axis(x, -1, -2) if transposed and x.rank > 1 else x


@onnx_op("FusedMatMul", "TransposeMatMul", domain=MICROSOFT)
def fused_matmul(
    a: Output,
    b: Output,
    *,
    alpha: float = 1.0,
    transA: int = 0,
    transB: int = 0,
    transBatchA: int = 0,
    transBatchB: int = 0,
) -> Output:
    result = _matrices(a, transA, transBatchA) @ _matrices(b, transB, transBatchB)
    return result if alpha == 1 else result * as_value(alpha, result.dtype)


@onnx_op("FusedGemm", domain=MICROSOFT)
def fused_gemm(
    a: Output,
    b: Output,
    c: Output | None = None,
    *,
    activation: str = "",
    activation_alpha: float | None = None,
    activation_beta: float | None = None,
    activation_gamma: float | None = None,
    alpha: float = 1.0,
    beta: float = 1.0,
    transA: int = 0,
    transB: int = 0,
) -> Output:
    result = gemm(a, b, c, alpha=alpha, beta=beta, transA=transA, transB=transB)
    parameters = {"alpha": activation_alpha, "beta": activation_beta, "gamma": activation_gamma}
    return activate(result, activation, **{name: value for name, value in parameters.items() if value is not None})


@onnx_op("FusedConv", domain=MICROSOFT)
def fused_conv(
    x: Output,
    weights: Output,
    bias: Output | None = None,
    residual: Output | None = None,
    *,
    activation: str = "",
    activation_params: tuple[float, ...] = (),
    **window: Any,
) -> Output:
    result = plus(conv(x, weights, bias, **window), residual)
    return activate(result, activation, *activation_params)


@onnx_op("SimplifiedLayerNormalization")
@onnx_op("SimplifiedLayerNormalization", domain=MICROSOFT)
def simplified_layer_normalization(
    x: Output, scale: Output, *, axis: int = -1, epsilon: float = 1e-5, stash_type: int = 1
) -> tuple[Output, Output]:
    wide = at_least_float32(x)
    squares = ops.reduce_mean(wide * wide, range(normalize_axis(axis, x.rank), x.rank), keep=True)
    return rms_norm(x, scale, axis=axis, epsilon=epsilon), ops.cast(
        1 / ops.sqrt(squares + epsilon), dtype_of(stash_type)
    )


@onnx_op("SkipLayerNormalization", domain=MICROSOFT)
def skip_layer_normalization(
    x: Output,
    skip: Output,
    scale: Output,
    shift: Output | None = None,
    bias: Output | None = None,
    *,
    epsilon: float = EPSILON,
) -> list[Output]:
    total = plus(x, bias) + skip
    return [*layer_norm(total, scale, shift, epsilon=epsilon, output_count=3), total]


@onnx_op("SkipSimplifiedLayerNormalization", domain=MICROSOFT)
def skip_simplified_layer_normalization(
    x: Output, skip: Output, scale: Output, bias: Output | None = None, *, epsilon: float = EPSILON
) -> list[Output]:
    total = plus(x, bias) + skip
    result, reciprocal = simplified_layer_normalization(total, scale, epsilon=epsilon)
    return [result, ops.full(reciprocal.shape, 0, reciprocal.dtype), reciprocal, total]


@onnx_op("EmbedLayerNormalization", domain=MICROSOFT)
def embed_layer_normalization(
    tokens: Output,
    segments: Output | None,
    token_table: Output,
    position_table: Output,
    segment_table: Output | None,
    scale: Output,
    shift: Output,
    mask: Output | None = None,
    positions: Output | None = None,
    *,
    epsilon: float = EPSILON,
    mask_index_type: int = 1,
) -> tuple[Output, Output, Output]:
    require_rank(tokens, "input_ids", 2)
    require((segments is None) == (segment_table is None), "segment_ids and segment_embedding must be given together")
    positions = ops.iota(tokens.shape[1]) if positions is None else positions
    total = look_up(token_table, tokens) + look_up(position_table, positions)
    if segments is not None and segment_table is not None:
        total = total + look_up(segment_table, segments)
    counts = ops.full(tokens.shape[:1], 0, INT32)
    if mask is not None:
        shaped(mask, tokens.shape, "the mask")
        counts = ops.reduce_sum(ops.cast(ops.equal(mask, 1), INT32), 1)
    return ops.normalize(total, -1, epsilon) * scale + shift, counts, total


@onnx_op("QEmbedLayerNormalization", domain=MICROSOFT)
def quantized_embed_layer_normalization(
    tokens: Output, segments: Output | None, *operands: Output | None, epsilon: float = EPSILON
) -> tuple[Output, Output]:
    """The operands are five quantised tensors, the mask, five scales and five zero points."""
    require(len(operands) == 16, f"it takes 18 inputs, not {len(operands) + 2}")
    token_table, position_table, segment_table, scale, shift = (
        None if x is None or step is None else dequantized(x, step, zero)
        for x, step, zero in zip(operands[:5], operands[6:11], operands[11:], strict=True)
    )
    if token_table is None or position_table is None or scale is None or shift is None:
        raise ShapeError("only the mask and the inputs for segments may be left out")
    tables = (token_table, position_table, segment_table)
    return embed_layer_normalization(tokens, segments, *tables, scale, shift, operands[5], epsilon=epsilon)[:2]


@onnx_op("GroupNorm", domain=MICROSOFT)
def activated_group_norm(
    x: Output,
    scale: Output,
    shift: Output,
    *,
    activation: int,
    groups: int,
    channels_last: int = 1,
    epsilon: float = 1e-5,
) -> Output:
    require_rank(x, "the input", 4)
    one_of("activation", activation, (0, 1))
    y = ops.move_axis(at_least_float32(x), 3 if channels_last else 1, 1)
    y = group_norm(y, scale, shift, num_groups=groups, epsilon=epsilon)
    return relaxed_cast(ops.move_axis(y * ops.sigmoid(y) if activation else y, 1, 3 if channels_last else 1), x.dtype)


@onnx_op("SkipGroupNorm", domain=MICROSOFT)
def skip_group_norm(
    x: Output, scale: Output, shift: Output, skip: Output, bias: Output | None = None, **options: Any
) -> list[Output]:
    refuse_options(channels_last=not options.get("channels_last", 1))
    total = plus(x + (skip[:, None, None] if skip.rank == 2 else skip), bias)
    return [activated_group_norm(total, scale, shift, **options), total]
