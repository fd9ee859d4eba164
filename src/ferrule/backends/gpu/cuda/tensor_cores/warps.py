"""Warp-level building blocks: copies to shared memory, fragment loads, `mma` instructions and the epilogue.

A chunk is 16 bytes, or eight 16-bit floats. A square is a 16 x 16 operand fragment. In a 16 x 8 fragment of sums, lane
`l` holds rows `l // 4` and `l // 4 + 8` of the columns `l % 4 * 2` and the next.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

from ferrule.backends.gpu.cuda.printer import ALIGNMENT, PtxBuilder, aligned
from ferrule.backends.gpu.cuda.ptx import is_turing
from ferrule.backends.gpu.emitter import GpuEmitter
from ferrule.codegen.formulas import EpilogueWriter
from ferrule.ir import DType, Size
from ferrule.ir.sizes import product
from ferrule.ir.types import FLOAT16, FLOAT32, INT64, UINT8, UINT32
from ferrule.llvm.builder import Pointer, Value, Variable
from ferrule.lower.formula import Load
from ferrule.lower.steps import Store
from ferrule.lower.views import Address

LANES = 32
# Short floats in the 16 bytes that a thread copies at once, and in one line of what `ldmatrix` reads.
CHUNK = 8
# The rows and the depth of one `mma`.
SIDE = 16

# One lane's share of a 16 by 8 block of sums.
Sums = list[Variable]


def results_bytes(warps: int, columns: int) -> int:
    """The shared memory that `Warps.finish` needs."""
    return warps * SIDE * (columns + CHUNK) * FLOAT32.itemsize


def _walked_in_chunks(store: Store) -> list[Address]:
    """The addresses past which the store moves only whole chunks, at multiples of a chunk."""
    verdicts: dict[Address, bool] = {}
    for load in (Load(store.view.address, store.view.strides), *store.epilogue.loads):
        if isinstance(load.source, Address):
            steps = (*load.strides[:-1], *(step for _, step in load.indexed))
            is_even = load.strides[-1] == 1 and all(step % CHUNK == 0 for step in steps)
            verdicts[load.source] = verdicts.get(load.source, True) and is_even
    return [address for address, is_even in verdicts.items() if is_even]


@dataclass(frozen=True)
class SharedTile:
    """Rows of short floats, `start` bytes into shared memory."""

    start: Any
    rows: int
    width: int

    @property
    def end(self) -> Any:
        return self.start + 2 * self.rows * self.width

    def place(self, row: Any, chunk: Any) -> Any:
        """A chunk's byte offset. Rows are swizzled by XOR, so that a column of eight chunks hits different banks."""
        chunks = self.width // CHUNK
        kinds = math.gcd(chunks, 8)
        return self.start + (row * chunks + (row // (8 // kinds) % kinds ^ chunk)) * 16


class Warps:
    """The warps of one group. Numbers of threads and places in shared memory are uint32."""

    def __init__(self, emitter: GpuEmitter, dtype: DType, shared_bytes: int) -> None:
        assert isinstance(emitter.builder, PtxBuilder)
        self.emitter, self.builder, self.dtype = emitter, emitter.builder, dtype
        self.thread = self.builder.local_id().to(UINT32)
        self.warp, self.lane = self.thread // LANES, self.thread % LANES
        self.memory = aligned(self.builder.local_array(UINT8, shared_bytes))
        self.base = self.memory.address().to(UINT32)

    # From global to shared memory

    def shares(self, tile: SharedTile) -> Iterator[tuple[Value, Value, Value | bool]]:
        """The row and the chunk of each copy that this thread makes to fill a tile, and whether it has that copy."""
        chunks, group = tile.width // CHUNK, self.builder.group
        for first in range(0, count := tile.rows * chunks, group):
            index = self.thread + first
            yield index // chunks, index % chunks, first + group <= count or index < count

    def copy(self, place: Value, start: Pointer, offset: Any, is_there: Value) -> None:
        """Begin to copy the chunk `offset` elements past `start`, or zeros if it is not there."""
        builder = self.builder
        source = start + builder.select(is_there, builder.value(offset), 0)
        if is_turing(builder.target):
            (self.memory + place.to(INT64)).of(UINT32).store(
                builder.select(is_there, aligned(source).of(UINT32).load(4), 0)
            )
        else:
            count = builder.select(is_there, builder.constant(16, UINT32), 0)
            builder.assembly(
                "cp.async.cg.shared.global [$0], [$1], 16, $2;", [], self.base + place, source.address(), count
            )

    def commit(self) -> None:
        """End a batch of copies."""
        if not is_turing(self.builder.target):
            self.builder.assembly("cp.async.commit_group;", [])

    def wait(self, unfinished: int) -> None:
        """Wait until every thread's batches have arrived, except for the latest few."""
        if not is_turing(self.builder.target):
            self.builder.assembly(f"cp.async.wait_group {unfinished};", [])
        self.builder.barrier()

    # From shared memory to registers

    def square(self, tile: SharedTile, row: Any, column: int, transposed: bool = False) -> list[Value]:
        """16 by 16 elements, as four 8 by 8 quarters: upper left, lower left, upper right, lower right."""
        place = tile.place(self.lane % SIDE + row, self.lane // SIDE + column // CHUNK)
        text = f"ldmatrix.sync.aligned.m8n8.x4{'.trans' * transposed}.shared.b16 {{$0, $1, $2, $3}}, [$4];"
        return self.builder.assembly(text, [UINT32] * 4, self.base + place)

    def zeros(self, columns: int) -> list[Sums]:
        return [
            [self.builder.variable(self.builder.constant(0, FLOAT32)) for _ in range(4)]
            for _ in range(columns // CHUNK)
        ]

    def multiply(self, sums: Sums, left: Sequence[Value], right: Sequence[Value]) -> None:
        """Add the product of a square and 16 by 8 elements. `right` holds their first 8 terms, then their last."""
        kind = "f16" if self.dtype == FLOAT16 else "bf16"
        if is_turing(self.builder.target):
            depth, operands = 8, "{$4, $5}, {$6}, {$7, $8, $9, $10}"
            steps = [(*left[:2], right[0]), (*left[2:], right[1])]
        else:
            depth, operands, steps = 16, "{$4, $5, $6, $7}, {$8, $9}, {$10, $11, $12, $13}", [(*left, *right)]
        text = f"mma.sync.aligned.m16n8k{depth}.row.col.f32.{kind}.{kind}.f32 {{$0, $1, $2, $3}}, {operands};"
        for factors in steps:
            results = self.builder.assembly(text, [FLOAT32] * 4, *factors, *(each.value for each in sums), memory=False)
            for variable, result in zip(sums, results, strict=True):
                variable.value = result

    def multiply_by_rows(self, sums: Sequence[Sums], left: Sequence[Value], right: Sequence[Value]) -> None:
        """Add to two blocks the product of one square with the transpose of another."""
        self.multiply(sums[0], left, right[0::2])
        self.multiply(sums[1], left, right[1::2])

    def pair(self, low: Value, high: Value) -> Value:
        """Two float32 numbers, rounded and side by side."""
        if self.dtype == FLOAT16:
            return self.builder.vector([low, high]).to(FLOAT16).view(UINT32)
        return self.builder.assembly("cvt.rn.bf16x2.f32 $0, $1, $2;", [UINT32], high, low, memory=False)[0]

    def across_row(self, combine: Callable[[Value, Value], Value], value: Value) -> Value:
        """Combine what the four lanes hold that share a row of sums."""
        for distance in (1, 2):
            (other,) = self.builder.assembly(f"shfl.sync.bfly.b32 $0, $1, {distance}, 31, -1;", [FLOAT32], value)
            value = combine(value, other)
        return value

    # From registers to the store

    def finish(self, store: Store, batch: list[Any], sums: list[list[Sums]], top: Any, left: Any) -> None:
        """Write a warp's sums, whose first is at `top` and `left` in the matrix that follows the store's `batch`.

        They go through shared memory 16 rows at a time, so that lanes write whole rows and the epilogue is one loop.
        """
        emitter, builder, width = self.emitter, self.builder, len(sums[0]) * CHUNK
        rows, columns, pitch = store.view.shape[len(batch) : -1], store.view.shape[-1], width + CHUNK
        lane = self.lane.to(INT64)
        slab = self.memory.of(FLOAT32) + self.warp.to(INT64) * (SIDE * pitch)
        mine = slab + (lane // 4 * pitch + lane % 4 * 2)

        def write(first: Any, run: int) -> None:
            with builder.loop(0, SIDE * width // run, LANES) as step:
                row, column = (lane + step) // (width // run), (lane + step) % (width // run) * run
                with builder.when(
                    (first + row < emitter.size(product(rows))) & (left + column < emitter.size(columns))
                ):
                    writer = EpilogueWriter(emitter, store, [*batch, *emitter.unflatten(first + row, rows)])
                    writer.write(left + column, run, (slab + (row * pitch + column)).load(run))

        self.wait(0)
        pointers = {address: emitter.pointer(address) for address in _walked_in_chunks(store)}
        in_chunks = self._are_aligned(list(pointers.values()), columns)
        with builder.loop(0, len(sums)) as part:
            for number, blocks in enumerate(sums):
                with builder.when(builder.value(part).equals(number)):
                    for index, block in enumerate(blocks):
                        mine[index * CHUNK] = builder.vector([block[0].value, block[1].value])
                        mine[index * CHUNK + 8 * pitch] = builder.vector([block[2].value, block[3].value])
            self._meet()
            with builder.when(in_chunks):
                emitter.loaded.update({address: aligned(pointer) for address, pointer in pointers.items()})
                write(top + part * SIDE, CHUNK)
                emitter.loaded.update(pointers.items())
            with builder.when(~in_chunks):
                write(top + part * SIDE, 1)
            self._meet()

    def _are_aligned(self, pointers: list[Pointer], columns: Size) -> Value:
        """Known only in the run, since kernels that differ in their addresses share code."""
        stray = self.builder.value(self.emitter.size(columns)) % CHUNK
        for pointer in pointers:
            stray = stray | pointer.address() % ALIGNMENT
        return stray.equals(0)

    def _meet(self) -> None:
        """Unlike the group's barrier, this may follow a lane's stop at a bad index."""
        self.builder.call("llvm.nvvm.bar.warp.sync", None, self.builder.constant(-1, UINT32))
