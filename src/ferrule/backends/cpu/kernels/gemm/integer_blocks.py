"""Block-quantised weights on integer dot products. The rows are rounded to int8, with a scale for each block.

    for each block:
        start each sum at minus the zero point times the sum of the row's integers
        for every four codes: a dot product with four of the row's integers
        add the sum, times both scales, to the float32 total

A row's block is followed by its scale and by that start, or by what the zero points must multiply to give it.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, no_type_check

import numpy as np

from ferrule.backends.cpu.kernels.gemm.types import (
    BYTE_PAIRS,
    BYTE_QUADS,
    ROW_TRAILER,
    SIGNED_QUADS,
    GemmTypes,
    has_byte_quads,
)
from ferrule.codegen import scalar
from ferrule.codegen.reduce import across_lanes
from ferrule.codegen.script import Script, parallel
from ferrule.ir.types import FLOAT32, INT8, INT32
from ferrule.llvm import maths
from ferrule.llvm.builder import Pointer, Value, Variable
from ferrule.llvm.target import Target

LONGEST_BLOCK = 256
BLOCKS_IN_A_UNIT = 16


def suits(arithmetic: GemmTypes, target: Target) -> bool:
    has_instructions = has_byte_quads(target) or (target.has("avx2") and not target.emulated)
    return has_instructions and arithmetic.block % 16 == 0 and arithmetic.block <= LONGEST_BLOCK


def _code_offset(arithmetic: GemmTypes, target: Target) -> int:
    """What is taken off 8-bit codes where the instructions need them signed."""
    is_unsigned = has_byte_quads(target) and (target.is_x86 or target.emulated)
    return 128 * (arithmetic.bits == 8 and not is_unsigned)


def sum_factor(arithmetic: GemmTypes, target: Target) -> int:
    """A row's block stores the sum of its integers times this."""
    return -1 if arithmetic.zero is None else _code_offset(arithmetic, target) - arithmetic.zero


def _size_bits(x: Value) -> Value:
    """These order as the sizes of the numbers do, with NaN on top."""
    return x.view(INT32) & 0x7FFFFFFF


def _nearest(x: Value) -> Value:
    return (x + maths.ROUNDER).view(INT32) - maths.ROUNDER_BITS


@Script
@no_type_check
def quantize_rows(x: Any, result: Any, *, lanes: int, factor: int) -> None:
    """A block that is not finite gets a scale that is not either."""
    blocks, block = result.shape[1], result.shape[2] - ROW_TRAILER
    starts = tuple(range(0, block, lanes))
    kept = np.empty(block + lanes, np.float32)
    for row, part in parallel(len(x), (blocks - 1) // BLOCKS_IN_A_UNIT + 1, cost=BLOCKS_IN_A_UNIT * (block + 20)):
        for number in range(part * BLOCKS_IN_A_UNIT, min((part + 1) * BLOCKS_IN_A_UNIT, blocks)):
            for i in starts:
                kept[i : i + lanes] = x[row, number * block + i : number * block + i + lanes]
            top = _size_bits(kept[0 : 0 + lanes])
            for i in starts:
                top = max(top, _size_bits(kept[i : i + lanes]))
            largest = max(across_lanes("maximum", top).view(FLOAT32), 2.0**-100)
            inverse, total = 127 / largest, top & 0
            for i in starts:
                integers = _nearest(kept[i : i + lanes] * inverse)
                result[row, number, i : i + lanes] = integers
                total += integers
            result[row, number, block : block + 4] = (largest * (1 / 127)).view(INT8)
            result[row, number, block + 4 : block + 4 + 4] = (across_lanes("add", total) * factor).view(INT8)


def _dot(arithmetic: GemmTypes, codes: Value, row: Value, total: Value) -> Value:
    """Each lane holds four bytes."""
    builder, target = codes.builder, codes.builder.target
    if offset := _code_offset(arithmetic, target):
        codes = codes ^ 0x80808080
    if has_byte_quads(target):
        is_neon = target.is_arm and not target.emulated
        return SIGNED_QUADS.multiply_add(row, codes, total) if is_neon else BYTE_QUADS.multiply_add(codes, row, total)
    if offset:  # With the signs on the row's side, two products fit in 16 bits.
        signed, factors = codes.view(INT8), row.view(INT8)
        if signed.lanes == 32:
            row = builder.call("llvm.x86.avx2.psign.b", (INT8, 32), factors, signed)
        else:
            row = builder.select(signed < 0, -factors, factors)
        codes = scalar.compute("absolute", signed)
    return BYTE_PAIRS.multiply_add(codes, row, total)


def multiply_block(
    arithmetic: GemmTypes, rows: Sequence[Pointer], panel: Pointer, width: int, totals: Sequence[Sequence[Variable]]
) -> None:
    """One step of the micro-kernel. `totals` has vectors for each row."""
    builder, lanes, block, bits = panel.builder, totals[0][0].like.lanes, arithmetic.block, arithmetic.bits
    starts, offset = range(0, len(totals[0]) * lanes, lanes), _code_offset(arithmetic, builder.target)
    zeros = [zero if arithmetic.zero is None else None for zero in arithmetic.zero_points(panel, width, starts, lanes)]
    sums = []
    for row in rows:
        first = builder.spread((row + (block + 4)).of(INT32).load(), lanes)
        sums.append([builder.variable(first if zero is None else first * (zero - offset)) for zero in zeros])
    words, count = arithmetic.code_words(panel, width), 8 // bits
    # Longer blocks are looped over, 32 codes at a time.
    together = min(block, 32) // (4 * count) if block % 32 == 0 else block // (4 * count)
    with builder.loop(0, block // (4 * count), together) as first_word:
        for number in (first_word + n for n in range(together)):
            loaded = [(words + (number * width + start)).load(lanes) for start in starts]
            for part in range(count):
                codes = [word >> part * bits & ((1 << bits) - 1) * 0x01010101 for word in loaded]
                for row, own in zip(rows, sums, strict=True):
                    factors = builder.spread((row.of(INT32) + (number * count + part)).load(), lanes)
                    for code, total in zip(codes, own, strict=True):
                        total.value = _dot(arithmetic, code, factors, total.value)
    scales = arithmetic.scale_vectors(panel, starts, lanes)
    for row, own, results in zip(rows, sums, totals, strict=True):
        row_scale = (row + block).of(FLOAT32).load()
        for total, scale, result in zip(own, scales, results, strict=True):
            result.value = builder.multiply_add(total.value.to(FLOAT32), scale * row_scale, result.value)
