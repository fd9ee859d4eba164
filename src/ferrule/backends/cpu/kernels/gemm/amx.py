"""GEMM of bytes or bfloat16 on Intel AMX, whose eight tile registers each hold 16 lines of 64 bytes.

    for each block of MC rows and chunk of NC columns (parallel):
        pack the block's rows, with all their taps side by side
        for each panel of NR = 32 columns, and each tile of MR = 32 rows:
            for each 64 bytes of K: load 2 registers of A and 2 of B, and multiply into 4 of sums
            epilogue and store

A is packed because AMX loads rows at a constant stride. B has the same layout as for vector dot products.
"""

from __future__ import annotations

import itertools
from dataclasses import dataclass
from functools import cache
from typing import Any

import numpy as np

from ferrule.backends.cpu.emitter import CpuEmitter
from ferrule.backends.cpu.kernels.gemm.driver import Gemm, GemmIndexer
from ferrule.backends.cpu.kernels.gemm.microkernel import MicroTile
from ferrule.backends.cpu.kernels.gemm.types import BFLOAT_PAIRS, BYTE_QUADS, GemmTypes
from ferrule.codegen.formulas import CACHE_LINE, formula_cost
from ferrule.ir.sizes import ceil_divide, fixed, product
from ferrule.ir.types import INT8, INT32, UINT8
from ferrule.llvm import jit
from ferrule.llvm.builder import Builder, Index, Pointer, Value
from ferrule.llvm.target import Target

LINES, LINE_BYTES = 16, 64
SIDE = 2 * LINES
_REGISTERS = 8
_ROWS, _COLUMNS = 4, 6  # The first of the two registers for each.


def amx_tile(arithmetic: GemmTypes) -> MicroTile:
    return MicroTile(
        arithmetic, SIDE, 2, LINES, arithmetic.group, SIDE * arithmetic.group, step_multiple=LINES, is_amx=True
    )


@dataclass(frozen=True)
class AmxGemm(Gemm):
    label = "AmxGemm"


class _Unit:
    """The instructions. `memory` is aligned room for the configuration."""

    def __init__(self, builder: Builder, memory: Pointer) -> None:
        self.builder, self.memory = builder, memory

    def _call(self, name: str, registers: list[int], *rest: Any) -> None:
        self.builder.call(
            f"llvm.x86.{name}", None, *(self.builder.constant(number, INT8) for number in registers), *rest
        )

    def configure(self) -> None:
        # The palette, then from byte 16 the 16-bit width of each register, and from byte 48 its number of lines.
        settings = [1, *[0] * 15, *[LINE_BYTES, 0] * _REGISTERS, *[0] * 16, *[LINES] * _REGISTERS, *[0] * 8]
        self.memory.store(self.builder.vector([self.builder.constant(byte, UINT8) for byte in settings]))
        self._call("ldtilecfg", [], self.memory)

    def release(self) -> None:
        self._call("tilerelease", [])

    def clear(self, register: int) -> None:
        self._call("tilezero", [register])

    def load(self, register: int, place: Pointer, stride: Index) -> None:
        self._call("tileloadd64", [register], place, self.builder.value(stride))

    def store(self, register: int, place: Pointer, stride: Index) -> None:
        self._call("tilestored64", [register], place, self.builder.value(stride))

    def multiply_add(self, arithmetic: GemmTypes, sums: int, rows: int, columns: int) -> None:
        self._call("tdpbusd" if arithmetic == BYTE_QUADS else "tdpbf16ps", [sums, rows, columns])


class _EmulatedUnit(_Unit):
    """What those instructions do, on registers in `memory`, so that everything around them can be tested anywhere."""

    def _line(self, register: int, line: Any) -> Pointer:
        return self.memory + (line + register * LINES) * LINE_BYTES

    def configure(self) -> None:
        pass

    release = configure

    def clear(self, register: int) -> None:
        with self.builder.loop(0, LINES) as line:
            self._line(register, line).store(self.builder.constant(0, UINT8, LINE_BYTES))

    def load(self, register: int, place: Pointer, stride: Index) -> None:
        with self.builder.loop(0, LINES) as line:
            self._line(register, line).store((place + line * stride).load(LINE_BYTES))

    def store(self, register: int, place: Pointer, stride: Index) -> None:
        with self.builder.loop(0, LINES) as line:
            (place + line * stride).store(self._line(register, line).load(LINE_BYTES))

    def multiply_add(self, arithmetic: GemmTypes, sums: int, rows: int, columns: int) -> None:
        with self.builder.loop(0, LINES) as row, self.builder.loop(0, LINES) as step:
            total = self._line(sums, row).of(arithmetic.sums)
            left = self.builder.spread(self._line(rows, row).of(INT32)[step], LINES)
            total.store(
                arithmetic.multiply_add(left, self._line(columns, step).of(INT32).load(LINES), total.load(LINES))
            )


def _unit(builder: Builder, memory: Pointer) -> _Unit:
    return (_EmulatedUnit if builder.target.emulated else _Unit)(builder, memory)


def _multiply(
    unit: _Unit, tile: MicroTile, rows: Pointer, pitch: int, panel: Pointer, steps: int, sums: Pointer, ahead: Pointer
) -> None:
    """All pointers are to bytes. `sums` gets a square of `SIDE`."""
    builder, line = unit.builder, 2 * LINE_BYTES
    for register in range(4):
        unit.clear(register)
    with builder.loop(0, steps // LINES) as number:
        for half in range(2):
            unit.load(_ROWS + half, rows + (number * LINE_BYTES + half * LINES * pitch), pitch)
            unit.load(_COLUMNS + half, panel + (number * LINES * line + half * LINE_BYTES), line)
        for i, j in itertools.product(range(2), repeat=2):
            unit.multiply_add(tile.arithmetic, 2 * i + j, _ROWS + i, _COLUMNS + j)
        for fetch in range(tile.fetches):
            (ahead + (number * tile.fetches + fetch) * CACHE_LINE).prefetch(locality=2)
    for i, j in itertools.product(range(2), repeat=2):
        unit.store(2 * i + j, sums + (i * LINES * line + j * LINE_BYTES), line)


def emit_amx_gemm(kernel: AmxGemm, emitter: CpuEmitter) -> None:
    builder, tile, right, plan = emitter.builder, kernel.tile, kernel.right, kernel.blocking
    indexer = GemmIndexer(kernel, emitter)
    panels, steps = map(fixed, right.shape[-3:-1])
    tap_bytes, row_bytes = fixed(kernel.left.shape[-1]) * kernel.left.dtype.itemsize, 4 * steps
    # An odd number of cache lines, so that a register's lines fall into different sets.
    pitch, most = (row_bytes // LINE_BYTES | 1) * LINE_BYTES, plan.block * SIDE
    unit = _unit(builder, emitter.scratch(UINT8, _REGISTERS * LINES * LINE_BYTES))
    copies, results = emitter.scratch(UINT8, most * pitch), emitter.scratch(tile.arithmetic.sums, SIDE * SIDE)
    tiles, copied = (emitter.size(indexer.rows) + SIDE - 1) // SIDE, builder.variable(-1)
    blocks, chunks = ceil_divide(indexer.rows, most), ceil_divide(panels, plan.chunk)

    def copy_tap(destination: Pointer, tap: Any, address: Value) -> None:
        source, start = builder.pointer(address, UINT8), destination + tap * tap_bytes
        emitter.each_vector(
            tap_bytes, LINE_BYTES, lambda offset, count: (start + offset).store((source + offset).load(count))
        )

    unit.configure()
    cost = plan.block * plan.chunk * (4 * steps + 2 * SIDE * formula_cost(kernel.store.epilogue))
    with emitter.each_unit((product(indexer.batch), blocks, chunks), cost) as (item, block, chunk):
        position = emitter.unflatten(item, indexer.batch)
        first, end = (n * tiles // emitter.size(blocks) for n in (block, block + 1))
        top, bottom = first * SIDE, builder.least(end * SIDE, emitter.size(indexer.rows))
        with builder.when(copied.value.differs(key := item * emitter.size(blocks) + block)):
            copied.value = key
            with builder.loop(top, bottom) as row:
                destination = copies + (row - top) * pitch
                # What pads the depth meets weights of zero, but must not be a NaN.
                destination[row_bytes - LINE_BYTES] = builder.constant(0, UINT8, LINE_BYTES)
                indexer.each_tap(position, row, lambda tap, address: copy_tap(destination, tap, address))
        with (
            builder.loop(chunk * panels // chunks, (chunk + 1) * panels // chunks) as number,
            builder.loop(first, end) as index,
        ):
            panel, row = emitter.at(right, [*position, number]).of(UINT8), index * SIDE
            share = (index - first) * (steps // LINES * tile.fetches * CACHE_LINE)
            ahead = panel + builder.least(share, steps * 2 * LINE_BYTES) + steps * 2 * LINE_BYTES
            _multiply(unit, tile, copies + (row - top) * pitch, pitch, panel, steps, results.of(UINT8), ahead)
            indexer.finish(item, row, builder.least(SIDE, bottom - row), results, number, SIDE)
    unit.release()


@cache
def gives_right_answers(target: Target) -> bool:
    """Multiply small whole numbers in both forms, so that a fault costs speed and never an answer."""
    rng = np.random.default_rng(0)
    for arithmetic in (BYTE_QUADS, BFLOAT_PAIRS):
        builder, group = Builder(target, 4), arithmetic.group
        memory, *operands = (builder.pointer(argument, UINT8) for argument in builder.arguments)
        unit = _unit(builder, memory)
        unit.configure()
        _multiply(unit, amx_tile(arithmetic), operands[0], 4 * SIDE, operands[1], SIDE, operands[2], memory)
        unit.release()
        left, right = rng.integers(0, 256, (SIDE, SIDE, group)), rng.integers(-128, 128, (SIDE, SIDE, group))
        arrays = [
            np.zeros(_REGISTERS * LINES * LINE_BYTES, UINT8),
            left.astype(arithmetic.rows),
            right.astype(arithmetic.panels),
        ]
        sums = np.zeros((SIDE, SIDE), arithmetic.sums)
        jit.function(builder.text(), target, 4)(*(array.ctypes.data for array in (*arrays, sums)))
        if not np.array_equal(sums, np.einsum("rsg,scg->rc", left, right)):
            return False
    return True
