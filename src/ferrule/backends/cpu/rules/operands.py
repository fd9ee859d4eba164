"""The operands of a GEMM, `left` @ `right`: which element types suit them, and `right` packed into panels."""

from __future__ import annotations

from collections.abc import Callable, Hashable
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from ferrule.backends.cpu.kernels.gemm.microkernel import MicroTile, choose_tile
from ferrule.backends.cpu.kernels.gemm.saturation import has_few_extra_steps
from ferrule.backends.cpu.kernels.gemm.types import (
    BYTE_PAIRS,
    GemmTypes,
    bfloat_arithmetic,
    byte_arithmetic,
    has_bfloat_pairs,
    has_byte_quads,
    short_arithmetic,
)
from ferrule.ir import Array, DType, Node, Size
from ferrule.ir.sizes import ceil_divide, hint
from ferrule.ir.types import BFLOAT16, FLOAT32, INT8, INT16, INT32, SHORT_FLOATS, is_exact_in_bfloat16, register_type
from ferrule.lower.formula import Formula, apply
from ferrule.lower.lowering import Lowering, constant_formula, constant_view
from ferrule.lower.reductions import reduced
from ferrule.lower.views import View, dense_view, temporary
from ferrule.ops import MatMul
from ferrule.ops.integer import IntegerGemm, underlying_op

# With no more rows than this a GEMM waits for its weights, so narrow ones are worth widening in registers.
FEW_ROWS = 16
# So are large ones for any number of rows: a prompt and the tokens after it then share one copy.
LARGE_BYTES = 256 << 10
# The least depth and the fewest columns of a product that half precision speeds up.
LEAST_FOR_HALF = 32


@dataclass(frozen=True)
class Operands:
    arithmetic: GemmTypes
    left: Formula
    right: Formula
    # The right side's elements, if it is constant.
    weights: Array | None
    # Set if `left` still includes this zero point, whose products must then be taken off the result.
    zero: Formula | None = None
    # What stands for zero in `left`.
    padding: Any = 0

    def corrected(self, lowering: Lowering, sums: Formula, column_totals: Callable[[Array], Array]) -> Formula:
        """The sums less the zero point's share, which is `zero` times each column's total of the weights."""
        if self.zero is None:
            return sums
        if self.weights is None:
            totals = reduced(lowering, self.right.cast(INT32), (len(self.right.shape) - 2,), "add")
        else:
            totals = constant_formula(column_totals(self.weights).astype(INT32))
        surplus = apply("multiply", INT32, [self.zero.cast(INT32).broadcast(sums.shape), totals.broadcast(sums.shape)])
        return apply("subtract", INT32, [sums, surplus])


def choose_operands(lowering: Lowering, node: Node, rows: Size, may_halve: bool, is_padded: bool) -> Operands:
    left, *zeros, right = (lowering.formulas[source] for source in node.sources)
    weights, device = lowering.constant_array(right), lowering.device
    dtype = register_type(node.output().dtype)
    few_rows = weights is not None and hint(rows) <= FEW_ROWS
    run = right.shape[-2 if isinstance(underlying_op(node.op), MatMul) else 1]
    if isinstance(node.op, IntegerGemm):
        zero = zeros[0] if not zeros[0].computes else Formula.of(lowering.stored(zeros[0]))
        if right.dtype == INT16 and weights is None:  # A single weight is written into the code.
            weights = np.broadcast_to(right.as_number(), right.shape)  # type: ignore[arg-type]
        in_bytes = weights is None or (weights.min() >= -128 and weights.max() <= 127)
        number = zero.as_number()
        in_quads = has_byte_quads(device.target)
        if in_bytes and (number is not None or not is_padded) and (in_quads or _suits_pairs(lowering, node, weights)):
            arithmetic = byte_arithmetic(device.target, run) if in_quads else BYTE_PAIRS
            padding = int(number or 0) - np.iinfo(zero.dtype).min + np.iinfo(arithmetic.rows).min
            left, zero = _shifted(left, arithmetic.rows), _shifted(zero, arithmetic.rows)
            return Operands(arithmetic, left, right, weights, zero, padding)
        left = apply("subtract", INT16, [left.cast(INT16), zero.cast(INT16).broadcast(left.shape)])
        arithmetic = replace(short_arithmetic(device.target), panels=INT8 if in_bytes and few_rows else INT16)
        return Operands(arithmetic, left, right, weights)
    arithmetic = GemmTypes.plain(dtype)
    if weights is not None and dtype == FLOAT32:
        if device.half and may_halve and has_bfloat_pairs(device.target):
            arithmetic = bfloat_arithmetic(device.target, run)
        elif few_rows or (isinstance(node.op, MatMul) and weights.nbytes > LARGE_BYTES):
            arithmetic = replace(arithmetic, panels=lossless_type(weights, device.target.converts_halves))
    return Operands(arithmetic, left.cast(arithmetic.rows), right, weights)


def _suits_pairs(lowering: Lowering, node: Node, weights: Array | None) -> bool:
    """Whether to use `pmaddubsw`, which takes one matrix of constant weights."""
    op, target = underlying_op(node.op), lowering.device.target
    if weights is None or not target.has("avx2") or target.emulated:
        return False
    is_single = weights.ndim == 2 if isinstance(op, MatMul) else getattr(op, "groups", 1) == 1
    columns = choose_tile(target, BYTE_PAIRS, weights.shape[-isinstance(op, MatMul)]).width
    return is_single and has_few_extra_steps(weights, 0 if isinstance(op, MatMul) else 1, columns)


def _shifted(formula: Formula, dtype: DType) -> Formula:
    """Bytes moved by 128 into the range of the other kind of byte, if that is what `dtype` is."""
    if formula.dtype == dtype:
        return formula
    top_bit = Formula.filled(formula.shape, -128 if dtype == INT8 else 128, dtype)
    return apply("bitwise_xor", dtype, [formula.cast(dtype), top_bit])


def lossless_type(weights: Array, may_use_float16: bool) -> DType:
    """The narrowest float that holds every weight exactly: half the bytes to read, and the same bits out."""
    if weights.dtype in SHORT_FLOATS:
        return weights.dtype if may_use_float16 or weights.dtype == BFLOAT16 else FLOAT32
    if is_exact_in_bfloat16(weights):
        return BFLOAT16
    sample = weights[(slice(8),) * weights.ndim]
    with np.errstate(all="ignore"):
        if may_use_float16 and all(np.array_equal(part.astype(np.float16), part) for part in (sample, weights)):
            return np.dtype(np.float16)
    return FLOAT32


def packed_constant(
    lowering: Lowering, weights: Array, tile: MicroTile, arrange: Callable[[Array], Array], form: Hashable
) -> View:
    """Panels of `arrange(weights)`, which is (..., depth, columns)."""
    return constant_view(lowering.device.weights.panels(weights, tile, arrange, form))


def packed_each_run(lowering: Lowering, matrix: Formula, tile: MicroTile) -> View:
    """Panels of a matrix (..., depth, columns) that is not constant."""
    dtype = tile.arithmetic.panels
    matrix = matrix.cast(dtype)
    if (group := tile.arithmetic.group) > 1:
        return _packed_in_groups(lowering, matrix, group, tile.width)
    *batch, depth, columns = matrix.shape
    rank, whole, rest = len(matrix.shape), columns // tile.width, columns % tile.width
    packed = temporary(dtype, (*batch, ceil_divide(columns, tile.width), depth, tile.width))
    target = packed.transposed([*range(rank - 2), rank - 1, rank - 2, rank])
    lowering.write(matrix.split(rank - 1, whole, tile.width), target.narrowed(rank - 1, 0, whole))
    last = target.narrowed(rank - 1, whole, packed.shape[-3] - whole)
    padding = last.narrowed(rank, rest, tile.width - rest)
    lowering.write(Formula.filled(padding.shape, 0, dtype), padding)
    tail = matrix.sliced(rank - 1, whole * tile.width, rest).split(rank - 1, 1, rest)
    # If the columns are open there may be no last panel, but then it has no columns either.
    lowering.write(tail, target.narrowed(rank - 1, whole, 1).narrowed(rank, 0, rest))
    return packed


def _packed_in_groups(lowering: Lowering, matrix: Formula, group: int, width: int) -> View:
    """For dot-product instructions, which take `group` elements of each column together."""
    *batch, depth, columns = matrix.shape
    rank, steps, panels = len(batch), ceil_divide(depth, group), ceil_divide(columns, width)
    if (spare := (steps * group - depth, panels * width - columns)) != (0, 0):
        matrix = Formula.of(lowering.padded(matrix, (0,) * (rank + 2), (*(0,) * rank, *spare)))
    parts = matrix.split(rank + 1, panels, width).split(rank, steps, group)
    packed = lowering.stored(parts, [*range(rank), rank + 2, rank, rank + 3, rank + 1])
    return dense_view(packed.address.buffer, (*batch, panels, steps, width * group))
