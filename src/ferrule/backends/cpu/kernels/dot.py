"""The instructions that multiply 32 bits of one row by 32 bits of each column, and add the products to a sum."""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np

from ferrule.backends.cpu import scalar
from ferrule.ir import DType
from ferrule.ir.types import BFLOAT16, FLOAT32, INT32
from ferrule.llvm.builder import UINT8, Pointer, Value
from ferrule.llvm.target import Target

INT8: DType = np.dtype(np.int8)
INT16: DType = np.dtype(np.int16)


@dataclass(frozen=True)
class Arithmetic:
    """Element types: of the sums, of the rows, and of the panels as they lie in memory.

    Rows that are narrower than the sums are taken `group` at a time, and panels are interleaved to match.
    """

    sums: DType
    rows: DType
    panels: DType

    @staticmethod
    def plain(dtype: DType) -> Arithmetic:
        return Arithmetic(dtype, dtype, dtype)

    @property
    def group(self) -> int:
        return self.sums.itemsize // self.rows.itemsize

    def load_row(self, place: Pointer, lanes: int) -> Value:
        """One group of a row, in every lane."""
        value = place.load(self.group)
        return place.f.spread(value if self.group == 1 else value.view(INT32), lanes)

    def load_panel(self, place: Pointer, lanes: int) -> Value:
        value = place.load(lanes * self.group)
        if self.group == 1:
            return scalar.from_memory(value, self.panels)
        return (value.to(INT16) if self.rows == INT16 else value).view(INT32)

    def multiply_add(self, row: Value, panel: Value, total: Value) -> Value:
        f, target = row.f, row.f.target
        if self.group == 1:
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
