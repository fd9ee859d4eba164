"""The lowering rule for products with block-quantised weights."""

from __future__ import annotations

from dataclasses import replace

import numpy as np

from ferrule.backends.cpu.kernels.gemm import integer_blocks
from ferrule.backends.cpu.kernels.gemm.types import ROW_TRAILER, GemmTypes
from ferrule.backends.cpu.rules.matmul import gemm_tile, multiply_panels
from ferrule.backends.cpu.rules.operands import lossless_type
from ferrule.ir import Array, Node, Output
from ferrule.ir.sizes import product
from ferrule.ir.types import FLOAT32, INT8, register_type
from ferrule.lower.formula import Formula
from ferrule.lower.lowering import Lowering, constant_view
from ferrule.lower.routines import emit_routine
from ferrule.lower.views import View, dense_view, temporary
from ferrule.ops.quantization import BlockProduct, IntegerBlockProduct
from ferrule.passes.queries import compact


def has_block_kernel(node: Node) -> bool:
    """Whether a `BlockProduct` has stored weights in whole 32-bit words, and no blocks to spare."""
    x, packed = node.sources[:2]
    if register_type(x.dtype) != FLOAT32 or any(compact(source) is None for source in node.sources[1:]):
        return False
    assert isinstance(node.op, BlockProduct)
    _, blocks, size = packed.static_shape
    block, depth = size * 8 // node.op.bits, x.shape[-1]
    return size % 4 == 0 and isinstance(depth, int) and 0 <= blocks * block - depth < min(block, blocks * block)


def _stored_array(value: Output) -> Array:
    return np.broadcast_to(np.asarray(compact(value)), value.static_shape)


def lower_block_product(lowering: Lowering, node: Node) -> Formula:
    op, value, target = node.op, node.output(), lowering.device.target
    assert isinstance(op, BlockProduct)
    packed, scales, zeros = (_stored_array(source) for source in node.sources[1:])
    arithmetic = GemmTypes(FLOAT32, FLOAT32, packed.dtype, packed.shape[-1] * 8 // op.bits, op.bits)
    zero = int(zeros.flat[0]) if zeros.min() == zeros.max() else None
    arithmetic = replace(arithmetic, scales=lossless_type(scales, target.converts_halves), zero=zero)
    rows, left = product(value.shape[:-1]), lowering.formulas[node.sources[0]].cast(FLOAT32)
    if isinstance(op, IntegerBlockProduct) and integer_blocks.suits(arithmetic, target):
        arithmetic = replace(arithmetic, rows=INT8)
        left = Formula.of(_quantized(lowering, lowering.reshaped(left, (rows, left.shape[-1])), arithmetic))
    left = left.broadcast((1, *left.shape))
    tile = gemm_tile(lowering, arithmetic, rows, len(packed))
    right = constant_view(lowering.device.weights.coded_panels(packed, scales, zeros, tile))
    sums = multiply_panels(lowering, left, right, tile, temporary(FLOAT32, (*left.shape[:-1], len(packed))))
    return lowering.reshaped(sums, value.shape).cast(value.dtype)


def _quantized(lowering: Lowering, rows: Formula, arithmetic: GemmTypes) -> View:
    """Products of the same rows share this."""
    block, target = arithmetic.block, lowering.device.target
    key = (integer_blocks.quantize_rows, rows, block, factor := integer_blocks.sum_factor(arithmetic, target))
    if key not in lowering.copies:
        if spare := -rows.shape[1] % block:
            rows = Formula.of(lowering.padded(rows, (0, 0), (0, spare)))
        result = temporary(INT8, (rows.shape[0], rows.shape[1] // block, block + ROW_TRAILER))
        emit_routine(lowering, integer_blocks.quantize_rows, [rows], [result], lanes=target.lanes(), factor=factor)
        lowering.copies[key] = dense_view(result.address.buffer, (rows.shape[0], product(result.shape[1:])))
    return lowering.copies[key]
