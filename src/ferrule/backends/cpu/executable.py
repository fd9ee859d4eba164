"""A table of steps made runnable. Binding it to sizes lays out the arena and fills the table's holes."""

from __future__ import annotations

import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import numpy as np

from ferrule.backends.cpu.table import StepTable
from ferrule.backends.device import Trace, compiling
from ferrule.errors import DivisionError, IndexRangeError, LimitError, RunError
from ferrule.ir import Array, DType
from ferrule.ir.sizes import Call, Expression, Size, Symbol, substitute
from ferrule.llvm import jit
from ferrule.llvm.target import Target
from ferrule.lower.memory import ALIGNMENT, aligned, place
from ferrule.ops.indexing import index_error
from ferrule.runtime.arenas import Arenas
from ferrule.runtime.pool import native_runner, shared_pool
from ferrule.runtime.scheduler import Record, Table
from ferrule.runtime.stopwatch import Stopwatch
from ferrule.runtime.system import require_memory

# Handing work to another core costs about a microsecond, so a task should be several times that, in cycles.
TASK_CYCLES = 6000
TASKS_PER_THREAD = 16
# A smaller result would not earn back the microsecond that aligning it takes.
LEAST_ALIGNED_BYTES = 128 << 10
GUARD_BYTES, GUARD_PATTERN = 256, 0xFD


@dataclass(frozen=True)
class CpuContext:
    target: Target
    threads: int
    arenas: Arenas
    # Surround every buffer with a pattern, and check it after each run.
    guarded: bool


@dataclass(frozen=True)
class ArenaPlan:
    """Places for temporaries of up to `room` bytes each. The last offset is 0, for words that name none."""

    room: Array
    offsets: Array
    total: int


class CpuExecutable:
    def __init__(self, table: StepTable, machine: CpuContext) -> None:
        self.table, self.machine = table, machine
        self.words, self.word_sizes, self.word_temporaries = np.array(table.words, np.int64).T.copy()
        self.records, self.costs, self.scratch = np.array(table.launches, np.int64).reshape(-1, 3).T
        for position, key in table.functions:
            self.words[position] = jit.address(key)
        addresses = [constant.ctypes.data for constant in table.constants]
        for position, number in table.constant_uses:
            self.words[position] += addresses[number]
        self.open_sizes = [(number, size) for number, size in enumerate(table.sizes) if isinstance(size, Expression)]
        self.fixed_sizes = np.array([0 if isinstance(size, Expression) else size for size in table.sizes], np.int64)
        self.temporaries = np.array(table.temporaries, np.int64)
        self.layout: ArenaPlan | None = None
        self.runner = native_runner(machine.target)
        shared_pool().prepare(machine.target)

    def bind(self, sizes: Mapping[Symbol, int]) -> BoundCall:
        numbers: Any = self.fixed_sizes.copy()
        memo: dict[Call, Size] = {}
        try:
            for number, size in self.open_sizes:
                numbers[number] = substitute(size, sizes, memo)
        except OverflowError:
            raise LimitError("a size in this run is beyond 64 bits; check the inputs that decide sizes") from None
        return (GuardedCall if self.machine.guarded else BoundCall)(self, numbers, sizes)

    def saved(self) -> StepTable:
        return self.table

    def lay_out(self, needs: Array) -> ArenaPlan:
        """Open sizes get room to grow, so that a cache that gains one entry a call seldom needs a new layout."""
        layout = self.layout
        if layout is None or (needs > layout.room).any() or 2 * needs.sum() < layout.room.sum():
            room = np.where(self.fixed_sizes[self.temporaries] == 0, needs + needs // 4, needs)
            offsets, total = place(self.table.events, room.tolist())
            layout = self.layout = ArenaPlan(room, np.array([*offsets, 0], np.int64), total)
        return layout


def _maker(shape: tuple[int, ...], dtype: DType) -> Callable[[], Array]:
    """NumPy aligns to 16 bytes, where every wide vector would straddle two cache lines."""
    size = math.prod(shape) * dtype.itemsize
    if size < LEAST_ALIGNED_BYTES:
        return partial(np.empty, shape, dtype)

    def make() -> Array:
        memory = np.empty(size + ALIGNMENT, np.uint8)
        return np.ndarray(shape, dtype, memory, -memory.ctypes.data % ALIGNMENT)

    return make


class BoundCall:
    gap = 0

    def __init__(self, executable: CpuExecutable, numbers: Array, sizes: Mapping[Symbol, int]) -> None:
        self.executable, self.sizes = executable, sizes
        table, threads = executable.table, executable.machine.threads
        self.runner, self.arenas, self.pool = executable.runner, executable.machine.arenas, shared_pool()
        listed = numbers.tolist()
        self.results = [(tuple([listed[n] for n in shape]), dtype) for shape, dtype in table.outputs]
        self.makers = [_maker(shape, dtype) for shape, dtype in self.results]
        self.needs = numbers[executable.temporaries]
        require_memory(int(self.needs.max(initial=0)))
        self.layout = self.lay_out()
        self.scratch_bytes = int(numbers[executable.scratch].max(initial=0))
        self.scratch_start = aligned(8 * table.bases) + self.gap
        self.scratch_stride = aligned(self.scratch_bytes + self.gap, 128)
        self.start = self.scratch_start + self.scratch_stride * threads
        self.size = self.start + self.layout.total
        require_memory(self.size + sum([math.prod(shape) * dtype.itemsize for shape, dtype in self.results]))

        places = executable.word_temporaries
        words = (
            executable.words + numbers[executable.word_sizes] + self.layout.offsets[places] + self.start * (places >= 0)
        )
        words[: Table.STEPS] = self.pool.address, threads, table.arrays, self.scratch_start, self.scratch_stride
        units = words[executable.records + Record.UNITS]
        worth = units * (numbers[executable.costs] / TASK_CYCLES)
        tasks = np.clip(worth, 1, threads * TASKS_PER_THREAD if threads > 1 else 1).astype(np.int64)
        tasks = np.minimum(np.where(tasks > threads, tasks - tasks % threads, tasks), units)
        words[executable.records + Record.TASKS] = tasks
        self.threads = min(int(tasks.max(initial=1)), threads)
        self.words, self.address = words, words.ctypes.data

    def lay_out(self) -> ArenaPlan:
        return self.executable.lay_out(self.needs)

    def __call__(self, inputs: Sequence[Array]) -> list[Array]:
        outputs = [make() for make in self.makers]
        arena = self.arenas.take(self.size)
        try:
            self.run(self.address, arena, (*inputs, *outputs))
        finally:
            self.arenas.idle.append(arena)
        return outputs

    def run(self, table: int, arena: tuple[int, int, Array], arrays: tuple[Array, ...]) -> None:
        if self.pool.threads < self.threads:
            self.pool.start(self.threads)
        if position := self.runner(table, arena[0], arrays):
            number, value, extent = arena[2][:24].view(np.int64).tolist()
            site = self.executable.table.sites[position][number - 1]
            if extent < 0:
                raise DivisionError(f"{site.label}: an integer was divided by zero")
            raise IndexRangeError(f"{site.label}: {index_error(value, site.axis, extent)}")

    def timed(self, inputs: Sequence[Array], trace: Trace) -> list[Array]:
        executable = self.executable
        # After each step the table takes a detour through a record whose kernel reads the clock.
        with compiling():
            stamps, words = Stopwatch(executable.machine.target), self.words.tolist()
        for number, here in enumerate(executable.records.tolist()):
            detour = len(words)
            words += stamps.record(number, here + words[here + Record.NEXT] - detour)
            words[here + Record.NEXT] = detour - here
        table = np.array(words, np.int64)
        outputs = [make() for make in self.makers]
        arena = self.arenas.take(self.size)
        stamps.start()
        self.run(table.ctypes.data, arena, (*inputs, *outputs))
        self.arenas.idle.append(arena)
        for number, start, end in stamps.intervals():
            work = executable.table.work[number]
            sizes = [substitute(size, self.sizes) for size in (work.operations, work.traffic, *work.shape)]
            trace.append((replace(work, operations=sizes[0], traffic=sizes[1], shape=tuple(sizes[2:])), start, end))
        return outputs


class GuardedCall(BoundCall):
    """For tests. No memory is shared between buffers, and whatever lies between them must stay as it was."""

    gap = GUARD_BYTES

    def lay_out(self) -> ArenaPlan:
        ends = np.cumsum([0, *(aligned(need + self.gap) for need in self.needs.tolist())])
        return ArenaPlan(self.needs, np.array([*ends[:-1], 0], np.int64), int(ends[-1]))

    def __call__(self, inputs: Sequence[Array]) -> list[Array]:
        arena = self.arenas.take(self.size)
        memory = arena[2][: self.size]
        memory[:] = GUARD_PATTERN
        sizes = [math.prod(shape) * dtype.itemsize for shape, dtype in self.results]
        blocks = [np.full(size + 2 * self.gap, GUARD_PATTERN, np.uint8) for size in sizes]
        outputs = [b[self.gap : -self.gap].view(t).reshape(s) for b, (s, t) in zip(blocks, self.results, strict=True)]
        self.run(self.address, arena, (*inputs, *outputs))
        memory[: self.scratch_start - self.gap] = GUARD_PATTERN
        for start in range(self.scratch_start, self.start, self.scratch_stride):
            memory[start : start + self.scratch_bytes] = GUARD_PATTERN
        for offset, need in zip(self.layout.offsets + self.start, self.needs, strict=False):
            memory[offset : offset + need] = GUARD_PATTERN
        for guard in (memory, *(block[: self.gap] for block in blocks), *(block[-self.gap :] for block in blocks)):
            if (guard != GUARD_PATTERN).any():
                raise RunError("a kernel wrote outside its buffer; this is a fault in ferrule, please report it")
        return [output.copy() for output in outputs]
