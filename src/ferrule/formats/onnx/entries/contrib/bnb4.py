"""Weights in the two 4-bit formats of bitsandbytes."""

from __future__ import annotations

import numpy as np

from ferrule import ops
from ferrule.formats.onnx.entries.common.operands import MICROSOFT, resized
from ferrule.formats.onnx.entries.quantized import UINT8
from ferrule.formats.onnx.registry import onnx_op
from ferrule.ir import Output
from ferrule.ir.sizes import ceil_divide, product
from ferrule.ops.builders.arguments import one_of, shaped
from ferrule.ops.checks import require

_FP4_SIZES = np.array([0, 1 / 16, 8, 12, 4, 6, 2, 3]) / 12
# What each code stands for, in FP4 and in NF4. The second are quantiles of the normal distribution, from QLoRA.
_LEVELS = (
    np.concatenate([_FP4_SIZES, -_FP4_SIZES]),
    np.array(
        [
            *(-1.0, -0.6961928, -0.52507305, -0.3949175, -0.28444138, -0.18477343, -0.091050036, 0.0),
            *(0.0795803, 0.1609302, 0.2461123, 0.33791524, 0.44070983, 0.562617, 0.72295684, 1.0),
        ]
    ),
)


@onnx_op("MatMulBnb4", domain=MICROSOFT)
def matmul_bnb4(
    x: Output,
    packed: Output,
    scales: Output,
    *,
    K: int,
    N: int,
    block_size: int,
    quant_type: int,
    training_mode: int = 0,
    transB: int = 1,
) -> Output:
    """Blocks run through the flattened [N, K] weights, and the high half of a byte comes first."""
    require(
        min(K, N, block_size) > 0 and block_size % 2 == 0, "K, N and block_size must be positive, and the last even"
    )
    require(packed.dtype == UINT8, f"the weights must be bytes, but are {packed.type}")
    blocks = ceil_divide(N * K, block_size)
    packed = shaped(ops.reshape(packed, [product(packed.shape)]), (ceil_divide(N * K, 2),), "B")
    packed = ops.reshape(resized(packed, 0, blocks * block_size // 2), (blocks, block_size // 2))
    pairs = _LEVELS[one_of("quant_type", quant_type, (0, 1))][np.stack(np.divmod(np.arange(256), 16), 1)]
    weights = ops.take(ops.constant(pairs, x.dtype), packed) * ops.reshape(scales, (blocks, 1, 1))
    weights = ops.reshape(ops.narrow(ops.reshape(weights, [blocks * block_size]), 0, 0, N * K), (N, K))
    return x @ (ops.transpose(weights) if transB else weights)
