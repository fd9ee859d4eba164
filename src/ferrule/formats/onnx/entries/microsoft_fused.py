"""ONNX Runtime's fused activations, products and norms, taken apart so that ferrule's own fusion sees the pieces."""

from __future__ import annotations

from ferrule import ops
from ferrule.errors import ShapeError
from ferrule.formats.onnx.element_types import dtype_of
from ferrule.formats.onnx.entries.heads import share
from ferrule.formats.onnx.entries.named_activations import activate, standard_op
from ferrule.formats.onnx.entries.operands import MICROSOFT, look_up, plus, require_rank, require_shape
from ferrule.formats.onnx.entries.quantized import dequantized, given
from ferrule.formats.onnx.registry import onnx_op
from ferrule.ir import Output
from ferrule.ir.sizes import product
from ferrule.ir.types import INT32
from ferrule.ops.checks import normalize_axis, require
from ferrule.ops.elementwise import at_least_float32
from ferrule.ops.movement import along_axis

EPSILON = 1e-12


@onnx_op("Gelu", "BiasGelu", domain=MICROSOFT)
def bias_gelu(x: Output, bias: Output | None = None) -> Output:
    return ops.gelu(plus(x, bias))


@onnx_op("FastGelu", domain=MICROSOFT)
def fast_gelu(x: Output, bias: Output | None = None) -> Output:
    return ops.gelu(plus(x, bias), approximate=True)


@onnx_op("QuickGelu", domain=MICROSOFT)
def quick_gelu(x: Output, *, alpha: float = 1.702) -> Output:
    return x * ops.sigmoid(x * alpha)


@onnx_op("BiasSplitGelu", domain=MICROSOFT)
def bias_split_gelu(x: Output, bias: Output) -> Output:
    require_rank(x, 3, "the input")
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
    return result if alpha == 1 else result * alpha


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
    result = standard_op("Gemm", a, b, c, alpha=alpha, beta=beta, transA=transA, transB=transB)
    parameters = given(alpha=activation_alpha, beta=activation_beta, gamma=activation_gamma)
    return activate(result, activation, **parameters)


@onnx_op("FusedConv", domain=MICROSOFT)
def fused_conv(
    x: Output,
    weights: Output,
    bias: Output | None = None,
    residual: Output | None = None,
    *,
    activation: str = "",
    activation_params: tuple[float, ...] = (),
    auto_pad: str | None = None,
    dilations: tuple[int, ...] | None = None,
    group: int = 1,
    kernel_shape: tuple[int, ...] | None = None,
    pads: tuple[int, ...] | None = None,
    strides: tuple[int, ...] | None = None,
) -> Output:
    window = given(auto_pad=auto_pad, dilations=dilations, kernel_shape=kernel_shape, pads=pads, strides=strides)
    result = plus(standard_op("Conv", x, weights, bias, group=group, **window), residual)
    return activate(result, activation, *activation_params)


def _norm(x: Output, axis: int, epsilon: float, centered: bool, scale: Output, shift: Output | None) -> list[Output]:
    """The norm over the axes from `axis` on, its mean, and the reciprocal of its deviation."""
    axes, wide = range(normalize_axis(axis, x.rank), x.rank), at_least_float32(x)
    result = plus(ops.cast(ops.normalize(x, axes, epsilon, centered), scale.dtype) * scale, shift)
    mean = ops.reduce_mean(wide, axes, keep=True)
    if centered:
        wide = wide - mean
    else:
        mean = ops.full(mean.shape, 0, mean.dtype)
    return [result, mean, 1 / ops.sqrt(ops.reduce_mean(wide * wide, axes, keep=True) + epsilon)]


@onnx_op("SimplifiedLayerNormalization")
@onnx_op("SimplifiedLayerNormalization", domain=MICROSOFT)
def simplified_layer_normalization(
    x: Output, scale: Output, *, axis: int = -1, epsilon: float = 1e-5, stash_type: int = 1
) -> tuple[Output, Output]:
    result, _, reciprocal = _norm(x, axis, epsilon, False, scale, None)
    return result, ops.cast(reciprocal, dtype_of(stash_type))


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
    return [*_norm(total, -1, epsilon, True, scale, shift), total]


@onnx_op("SkipSimplifiedLayerNormalization", domain=MICROSOFT)
def skip_simplified_layer_normalization(
    x: Output, skip: Output, scale: Output, bias: Output | None = None, *, epsilon: float = EPSILON
) -> list[Output]:
    total = plus(x, bias) + skip
    return [*_norm(total, -1, epsilon, False, scale, None), total]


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
    require_rank(tokens, 2, "input_ids")
    require((segments is None) == (segment_table is None), "segment_ids and segment_embedding must be given together")
    total = look_up(token_table, tokens) + look_up(position_table, positions or ops.iota(tokens.shape[1]))
    if segments is not None and segment_table is not None:
        total = total + look_up(segment_table, segments)
    counts = ops.full(tokens.shape[:1], 0, INT32)
    if mask is not None:
        require_shape(mask, tokens.shape, "the mask")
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
def group_norm(
    x: Output,
    scale: Output,
    shift: Output,
    *,
    activation: int,
    groups: int,
    channels_last: int = 1,
    epsilon: float = 1e-5,
) -> Output:
    require_rank(x, 4, "the input")
    require(activation in (0, 1), f"the activation must be 0 for none or 1 for SiLU, not {activation}")
    y = ops.move_axis(at_least_float32(x), 3 if channels_last else 1, 1)
    rows = ops.reshape(y, (y.shape[0], groups, share(y.shape[1], groups) * product(y.shape[2:])))
    scale, shift = (along_axis(ops.cast(vector, y.dtype), 1, 4) for vector in (scale, shift))
    y = ops.reshape(ops.normalize(rows, 2, epsilon), y.shape) * scale + shift
    return ops.cast(ops.move_axis(y * ops.sigmoid(y) if activation else y, 1, 3 if channels_last else 1), x.dtype)
