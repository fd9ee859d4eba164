"""Each byte replaced by its entry in a table of 256. Source and result are flat.

for each chunk (parallel):
    for each vector of bytes: shuffle the table's rows by it
"""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

import numpy as np

from ferrule.backends.cpu.emitter import CpuEmitter
from ferrule.ir.sizes import ceil_divide
from ferrule.llvm.builder import Pointer, Value
from ferrule.lower.steps import InPlaceKernel
from ferrule.lower.views import View

CHUNK_BYTES, ROW_BYTES = 8192, 16


@dataclass(frozen=True)
class ByteLookupKernel(InPlaceKernel):
    label = "ByteLookup"

    source: View
    table: View


def _on_x86(table: Pointer, x: Value) -> Value:
    """`pshufb` picks from a row by the low four bits, and each high bit then halves the rows."""
    builder, repeated, low = x.builder, [lane % ROW_BYTES for lane in range(x.lanes)], x & 15
    name = "llvm.x86.avx512.pshuf.b.512" if x.lanes == 64 else "llvm.x86.avx2.pshuf.b"
    is_set = {half: (x & half).differs(0) for half in (16, 32, 64, 128)}

    def among(start: int, count: int) -> Any:
        if count == ROW_BYTES:
            return builder.call(name, (x.dtype, x.lanes), (table + start).load(ROW_BYTES).pick(repeated), low)
        half = count // 2
        return builder.select(is_set[half], among(start + half, half), among(start, half))

    return among(0, 256)


def _on_arm(table: Pointer, x: Value) -> Value:
    """`tbx` picks from four rows, and keeps the lanes whose index lies beyond them."""
    builder, found = x.builder, x
    for start in range(0, 256, 4 * ROW_BYTES):
        rows = [(table + (start + row * ROW_BYTES)).load(ROW_BYTES) for row in range(4)]
        found = builder.call("llvm.aarch64.neon.tbx4.v16i8", (x.dtype, x.lanes), found, *rows, x - start)
    return found


def emit_byte_lookup(kernel: ByteLookupKernel, emitter: CpuEmitter) -> None:
    builder, target, (size,) = emitter.builder, emitter.target, kernel.source.shape
    views = (kernel.source, kernel.table, kernel.store.view)
    source, table, result = (emitter.pointer(view.address).of(np.uint8) for view in views)
    shuffle, lanes = (_on_arm, 16) if target.is_arm else (_on_x86, 64 if target.has("avx512bw") else 32)
    with emitter.each_unit((ceil_divide(size, CHUNK_BYTES),), CHUNK_BYTES // 2) as (chunk,):
        rest = start = chunk * CHUNK_BYTES
        end = builder.least(start + CHUNK_BYTES, emitter.size(size))
        if target.has("neon") or target.has("avx2"):
            with builder.loop(start, rest := end // lanes * lanes, lanes) as place:
                result[place] = shuffle(table, (source + place).load(lanes))
        with builder.loop(rest, end) as place:
            result[place] = table[source[place].to(np.int64)]
