"""The element types of a GEMM, and the multiply-add or dot-product instruction for each combination."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from ferrule.codegen import scalar
from ferrule.ir import DType, Size
from ferrule.ir.types import BFLOAT16, FLOAT32, INT8, INT16, INT32, INT64, UINT8, UINT16
from ferrule.llvm.builder import Pointer, Value
from ferrule.llvm.target import Target

# The bytes that follow each block of a row of int8.
ROW_TRAILER = 8

UseOfColumns = Callable[[Any, list[Value]], None]


@dataclass(frozen=True)
class GemmTypes:
    """Element types of the accumulators (`sums`), of A (`rows`), and of B as it lies in memory (`panels`).

    One step of the micro-kernel covers `group` elements of K. Dot-product instructions take narrow elements 32 bits at
    a time, so panels interleave that many of K for each column. `taken` overrides the count, for NEON instructions that
    take more or fewer.

    If `block` is set, B is block-quantised, and a step is that many codes of `bits` bits. The panel's bytes then hold a
    scale for each column, a zero point for each unless all are `zero`, and then 32-bit words of codes. A word's first
    four codes are the low bits of its four bytes, and the next four lie above those. With `rows` of int8, see
    `integer_blocks.py`.
    """

    sums: DType
    rows: DType
    panels: DType
    block: int = 0
    bits: int = 0
    taken: int = 0
    scales: DType = FLOAT32
    zero: int | None = None
    # Whether two products of bytes are first added in 16 bits, so that packing must keep their sum in that range.
    saturates: bool = False

    @staticmethod
    def plain(dtype: DType) -> GemmTypes:
        return GemmTypes(dtype, dtype, dtype)

    @property
    def group(self) -> int:
        if self.block:
            return self.block + ROW_TRAILER * (self.rows == INT8)
        return self.taken or self.sums.itemsize // self.rows.itemsize

    @property
    def pairs_rows(self) -> bool:
        """Whether one instruction multiplies 64 bits of two rows by 64 bits of two columns, for four sums."""
        return self.taken * self.rows.itemsize == 8

    @property
    def column_step(self) -> int:
        """The elements of a panel that one column takes in one step."""
        return self.scales.itemsize + (self.zero is None) + self.block * self.bits // 8 if self.block else self.group

    @property
    def is_narrowed(self) -> bool:
        """Whether the panels must be widened to float32 before they can be multiplied."""
        return self.rows == FLOAT32 != self.panels

    def load_row(self, place: Pointer, lanes: int) -> Value:
        """32 bits of a row, or one wider number, in every lane."""
        return place.builder.spread(self.load_steps(place, 1), lanes)

    def load_steps(self, place: Pointer, count: int) -> Value:
        """Neighbouring steps of a row, one in each lane."""
        if self.block or self.group == 1:
            return place.load(count)
        return place.load(count * self.group).view(INT64 if self.pairs_rows else INT32)

    def read_step(self, panel: Pointer, width: int, lanes: int, vectors: int, use: UseOfColumns) -> None:
        """Call `use(offset along the rows, vectors of columns)` for each part of the step at `panel`."""
        builder, starts = panel.builder, range(0, vectors * lanes, lanes)
        if self.pairs_rows:
            return use(0, [self._load(panel + start * self.group, 2) for start in range(0, vectors * lanes, 2)])
        if not self.block:
            return use(0, [self._load(panel + start * self.group, lanes) for start in starts])
        scales, zeros = self.scale_vectors(panel, starts, lanes), self.zero_points(panel, width, starts, lanes)
        offsets = [-(zero.to(FLOAT32) * scale) for zero, scale in zip(zeros, scales, strict=True)]
        count = 32 // self.bits
        with builder.loop(0, self.block // count) as number:
            words = [(self.code_words(panel, width) + (number * width + start)).load(lanes) for start in starts]
            for index in range(count):
                shift = index % 4 * 8 + index // 4 * self.bits
                codes = [(word >> shift & (1 << self.bits) - 1).to(FLOAT32) for word in words]
                use(number * count + index, list(map(builder.multiply_add, codes, scales, offsets)))

    def scale_vectors(self, panel: Pointer, starts: range, lanes: int) -> list[Value]:
        scales = panel.of(scalar.memory_type(self.scales))
        return [scalar.from_memory((scales + start).load(lanes), self.scales) for start in starts]

    def zero_points(self, panel: Pointer, width: int, starts: range, lanes: int) -> list[Value]:
        if self.zero is not None:
            return [panel.builder.constant(self.zero, INT32, lanes) for _ in starts]
        return [(panel + (self.scales.itemsize * width + start)).load(lanes).to(INT32) for start in starts]

    def code_words(self, panel: Pointer, width: int) -> Pointer:
        return (panel + (self.scales.itemsize + (self.zero is None)) * width).of(INT32)

    def _load(self, place: Pointer, lanes: int) -> Value:
        value = place.load(lanes * self.group)
        if self.group == 1:
            return scalar.from_memory(value, self.panels)
        return (value.to(INT16) if self.rows == INT16 else value).view(INT32)

    def multiply_add(self, row: Value, panel: Value, total: Value) -> Value:
        builder, target = row.builder, row.builder.target
        if self.rows == self.sums:
            return builder.multiply_add(row, panel, total)
        result, bits = (self.sums, total.lanes), 32 * total.lanes
        if self.group == 1:  # LLVM joins this and the sum into `smlal`.
            return total + builder.call("llvm.aarch64.neon.smull.v4i32", result, panel.to(INT16), row)
        a, b = row.view(self.rows), panel.view(INT8 if self.rows == UINT8 else self.rows)
        if target.is_arm and not target.emulated:
            # The dot products can take their last operand from a lane, so that is the row.
            return builder.call(
                f"llvm.aarch64.neon.{_NEON[self]}", result, total, *((a, b) if self.pairs_rows else (b, a))
            )
        if target.is_x86 and not target.emulated:
            if self.saturates:
                name = {128: "ssse3.pmadd.ub.sw.128", 256: "avx2.pmadd.ub.sw", 512: "avx512.pmaddubs.w.512"}[bits]
                a = builder.call(f"llvm.x86.{name}", (INT16, 2 * total.lanes), a, b)
                b = builder.constant(1, INT16, a.lanes)
            elif self.rows == UINT8:
                return builder.call(f"llvm.x86.avx512.vpdpbusd.{bits}", result, total, a, b)
            if self.rows == BFLOAT16:
                return builder.call(f"llvm.x86.avx512bf16.dpbf16ps.{bits}", result, total, a, b)
            name = {128: "sse2.pmadd.wd", 256: "avx2.pmadd.wd", 512: "avx512.pmaddw.d.512"}[bits]
            return total + builder.call(f"llvm.x86.{name}", result, a, b)
        if self.rows == BFLOAT16:
            a, b = (scalar.from_memory(x.view(UINT16), BFLOAT16) for x in (row, panel))
        products = a.to(self.sums) * b.to(self.sums)
        for first in range(self.group):
            total = total + products.pick(range(first, products.lanes, self.group))
        return total


# None of the integer forms saturates: four products of bytes, or two of 16-bit numbers this small, fit in 32 bits.
BYTE_QUADS = GemmTypes(INT32, UINT8, INT8)
SHORT_PAIRS = GemmTypes(INT32, INT16, INT16)
BFLOAT_PAIRS = GemmTypes(FLOAT32, BFLOAT16, BFLOAT16)
SINGLE_SHORTS = GemmTypes(INT32, INT16, INT16, taken=1)
SIGNED_QUADS = GemmTypes(INT32, INT8, INT8)
SIGNED_OCTETS = GemmTypes(INT32, INT8, INT8, taken=8)
BFLOAT_QUADS = GemmTypes(FLOAT32, BFLOAT16, BFLOAT16, taken=4)
# This one can, so `saturation.py` handles such pairs of weights apart.
BYTE_PAIRS = GemmTypes(INT32, UINT8, INT8, saturates=True)

_NEON = {
    SIGNED_QUADS: "sdot.v4i32.v16i8",
    SIGNED_OCTETS: "smmla.v4i32.v16i8",
    BFLOAT_PAIRS: "bfdot.v4f32.v8bf16",
    BFLOAT_QUADS: "bfmmla",
}


def has_byte_quads(target: Target) -> bool:
    if target.emulated:
        return target.vector_bytes == 64
    if target.is_arm:
        return target.has("dotprod")
    return target.has("avx512vnni") if target.vector_bytes == 64 else target.has("avxvnni")


def has_bfloat_pairs(target: Target) -> bool:
    if _is_neon(target):
        return target.has("bf16")
    return target.vector_bytes == 64 and (target.emulated or target.has("avx512bf16"))


def _is_neon(target: Target) -> bool:
    return target.is_arm and not target.emulated


# `run` is how many numbers of a row lie side by side. The wider forms are for runs that they need not pad.


def byte_arithmetic(target: Target, run: Size) -> GemmTypes:
    if not _is_neon(target):
        return BYTE_QUADS
    return SIGNED_OCTETS if target.has("i8mm") and isinstance(run, int) and run % 8 == 0 else SIGNED_QUADS


def bfloat_arithmetic(target: Target, run: Size) -> GemmTypes:
    return BFLOAT_QUADS if _is_neon(target) and run % 4 == 0 else BFLOAT_PAIRS


def short_arithmetic(target: Target) -> GemmTypes:
    return SINGLE_SHORTS if _is_neon(target) else SHORT_PAIRS
