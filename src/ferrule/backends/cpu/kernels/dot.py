"""The instructions that multiply 32 bits of one row by 32 bits of each column, and add the products to a sum."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np

from ferrule.backends.cpu import scalar
from ferrule.ir import DType
from ferrule.ir.types import BFLOAT16, FLOAT32, INT32
from ferrule.llvm.builder import UINT8, Pointer, Value
from ferrule.llvm.target import Target

INT8: DType = np.dtype(np.int8)
INT16: DType = np.dtype(np.int16)

UseOfColumns = Callable[[Any, list[Value]], None]


@dataclass(frozen=True)
class Arithmetic:
    """Element types: of the sums, of the rows, and of the panels as they lie in memory.

    One step of a product covers `group` of its depth. Rows that are narrower than the sums are taken 32 bits at a
    time, and panels are interleaved to match. If `block` is set, a step is that many codes of `bits` bits with one
    scale: the panel's bytes hold a float32 scale for each column, a zero point for each, then 32-bit words of codes.
    """

    sums: DType
    rows: DType
    panels: DType
    block: int = 0
    bits: int = 0

    @staticmethod
    def plain(dtype: DType) -> Arithmetic:
        return Arithmetic(dtype, dtype, dtype)

    @property
    def group(self) -> int:
        return self.block or self.sums.itemsize // self.rows.itemsize

    @property
    def column_step(self) -> int:
        """The elements of a panel that one column takes in one step."""
        return 5 + self.block * self.bits // 8 if self.block else self.group

    @property
    def is_narrowed(self) -> bool:
        """Whether the panels must be widened to float32 before they can be multiplied."""
        return self.rows == FLOAT32 != self.panels

    def load_row(self, place: Pointer, lanes: int) -> Value:
        """32 bits of a row, or one wider number, in every lane."""
        if self.rows == self.sums:
            return place.f.spread(place.load(), lanes)
        return place.f.spread(place.load(self.group).view(INT32), lanes)

    def read_step(self, panel: Pointer, width: int, lanes: int, vectors: int, use: UseOfColumns) -> None:
        """Call `use(offset along the rows, vectors of columns)` for each part of the step at `panel`."""
        f, starts = panel.f, range(0, vectors * lanes, lanes)
        if not self.block:
            return use(0, [self._load(panel + start * self.group, lanes) for start in starts])
        scales = [(panel.of(FLOAT32) + start).load(lanes) for start in starts]
        zeros = [(panel + (4 * width + start)).load(lanes).to(INT32).to(FLOAT32) for start in starts]
        offsets = [-(zero * scale) for zero, scale in zip(zeros, scales, strict=True)]
        count = 32 // self.bits
        with f.loop(0, self.block // count) as number:
            words = [((panel + 5 * width).of(INT32) + (number * width + start)).load(lanes) for start in starts]
            for index in range(count):
                codes = [(word >> index * self.bits & (1 << self.bits) - 1).to(FLOAT32) for word in words]
                use(number * count + index, list(map(f.multiply_add, codes, scales, offsets)))

    def _load(self, place: Pointer, lanes: int) -> Value:
        value = place.load(lanes * self.group)
        if self.group == 1:
            return scalar.from_memory(value, self.panels)
        return (value.to(INT16) if self.rows == INT16 else value).view(INT32)

    def multiply_add(self, row: Value, panel: Value, total: Value) -> Value:
        f, target = row.f, row.f.target
        if self.rows == self.sums:
            return f.multiply_add(row, panel, total)
        result, bits = (self.sums, total.lanes), 32 * total.lanes
        a, b = row.view(self.rows), panel.view(INT8 if self.rows == UINT8 else self.rows)
        if target.is_x86 and not target.emulated:
            if self.rows == UINT8:
                return f.call(f"llvm.x86.avx512.vpdpbusd.{bits}", result, total, a, b)
            if self.rows == BFLOAT16:
                return f.call(f"llvm.x86.avx512bf16.dpbf16ps.{bits}", result, total, a, b)
            name = {128: "sse2.pmadd.wd", 256: "avx2.pmadd.wd", 512: "avx512.pmaddw.d.512"}[bits]
            return total + f.call(f"llvm.x86.{name}", result, a, b)
        if self.rows == BFLOAT16:
            a, b = (scalar.from_memory(x.view(scalar.UINT16), BFLOAT16) for x in (row, panel))
        products = a.to(self.sums) * b.to(self.sums)
        for first in range(self.group):
            total = total + products.pick(range(first, products.lanes, self.group))
        return total


# None of the integer forms saturates: four products of bytes, or two of 16-bit numbers this small, fit in 32 bits.
BYTE_QUADS = Arithmetic(INT32, UINT8, INT8)
SHORT_PAIRS = Arithmetic(INT32, INT16, INT16)
BFLOAT_PAIRS = Arithmetic(FLOAT32, BFLOAT16, BFLOAT16)


def has_byte_quads(target: Target) -> bool:
    if target.emulated:
        return target.vector_bytes == 64
    return target.has("avx512vnni") if target.vector_bytes == 64 else target.has("avxvnni")


def has_bfloat_pairs(target: Target) -> bool:
    return target.vector_bytes == 64 and (target.emulated or target.has("avx512bf16"))
