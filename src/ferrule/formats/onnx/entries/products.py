"""Matrix products and determinants."""

from __future__ import annotations

import math

import numpy as np

from ferrule import ops
from ferrule.formats.onnx.registry import onnx_op
from ferrule.ir import Array, Output, TensorType
from ferrule.ir.types import is_float
from ferrule.ops.builders.arguments import as_real, require_rank, shaped, within
from ferrule.ops.elementwise import as_value, relaxed_cast
from ferrule.ops.opaque import Host


@onnx_op("MatMul")
def matmul(a: Output, b: Output) -> Output:
    return a @ b


@onnx_op("Gemm")
def gemm(
    a: Output,
    b: Output,
    c: Output | None = None,
    *,
    alpha: float = 1.0,
    beta: float = 1.0,
    transA: int = 0,
    transB: int = 0,
    broadcast: int = 0,
) -> Output:
    require_rank(a, "A", 1, math.inf)
    require_rank(b, "B", 2)
    result = (ops.move_axis(a, -1, -2) if transA and a.rank > 1 else a) @ (ops.transpose(b) if transB else b)
    # The factors are float32, which a narrower type would round.
    if alpha % 1 or beta % 1 or (is_float(a.dtype) and (alpha, beta) != (1, 1)):
        result = as_real(result)
    if alpha != 1:
        result = result * as_value(alpha, result.dtype)
    if c is not None and beta != 0:
        c = ops.cast(within(c, result), result.dtype)
        result = result + (c if beta == 1 else c * as_value(beta, c.dtype))
    return relaxed_cast(result, a.dtype)


def _determinants(x: Array) -> tuple[Array]:
    with np.errstate(all="ignore"):
        return (np.asarray(np.linalg.det(x.astype(np.float64))).astype(x.dtype),)


@onnx_op("Det")
def determinant(x: Output) -> Output:
    require_rank(x, "the input", 2, math.inf)
    x = shaped(x, (*x.shape[:-1], x.shape[-2]), "to be square, the input")
    return ops.reshape(Host((TensorType(x.dtype, x.shape[:-2]),), "Det", _determinants)(x), x.shape[:-2])
