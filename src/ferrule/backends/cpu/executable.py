"""A plan with its code. Binding it to sizes lays out the arena and fills the table that one native call walks."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from ferrule.backends.cpu.codegen import Generator, Launch
from ferrule.errors import DivisionError, IndexRangeError, RunError
from ferrule.ir import Array, DType, Size
from ferrule.ir.sizes import Call, Symbol, substitute
from ferrule.llvm.target import Target
from ferrule.lower.memory import aligned, lifetimes, place
from ferrule.lower.steps import End, Kernel, Plan, Repeat
from ferrule.lower.views import Address, Buffer
from ferrule.ops.indexing import index_error
from ferrule.runtime.arenas import Arenas
from ferrule.runtime.pool import native_runner, shared_pool
from ferrule.runtime.scheduler import Frame, Record, Table
from ferrule.runtime.system import require_memory

# Handing work to another core costs about a microsecond, so a task should be several times that, in cycles.
TASK_CYCLES = 6000
TASKS_PER_THREAD = 16
GUARD_BYTES, GUARD_PATTERN = 256, 0xFD


@dataclass(frozen=True)
class Machine:
    target: Target
    threads: int
    arenas: Arenas
    # Surround every buffer with a pattern, and check it after each run.
    guarded: bool


class CpuExecutable:
    def __init__(self, plan: Plan, machine: Machine) -> None:
        self.machine, self.outputs = machine, plan.outputs
        generator = Generator(machine.target)
        self.steps = [generator.launch(s.action) if isinstance(s.action, Kernel) else s.action for s in plan.steps]
        self.events = lifetimes(plan.steps)
        self.arrays = [*plan.inputs, *(view.address.buffer for view in plan.outputs)]
        cursors = [cursor for step in self.steps if isinstance(step, Repeat) for cursor, _, _ in step.cursors]
        self.bases = {buffer: base for base, buffer in enumerate([*self.arrays, *cursors], Frame.ARRAYS)}
        self.runner = native_runner(machine.target)
        shared_pool().prepare(machine.target)

    def bind(self, sizes: Mapping[Symbol, int]) -> BoundCall:
        known: dict[Size, Any] = {}
        memo: dict[Call, Size] = {}

        def number(size: Size) -> int:
            if type(size) is int:
                return size
            return known[size] if size in known else known.setdefault(size, substitute(size, sizes, memo))

        return (GuardedCall if self.machine.guarded else BoundCall)(self, number)


class BoundCall:
    gap = 0

    def __init__(self, executable: CpuExecutable, number: Callable[[Size], int]) -> None:
        self.executable, self.number = executable, number
        machine = executable.machine
        self.runner, self.arenas, self.pool = executable.runner, machine.arenas, shared_pool()
        self.results: list[tuple[tuple[int, ...], DType]] = [
            (tuple(map(number, view.shape)), view.dtype) for view in executable.outputs
        ]
        launches = [step for step in executable.steps if isinstance(step, Launch)]
        self.scratch_bytes = max((number(launch.scratch_bytes) for launch in launches), default=0)
        self.scratch_start = aligned(8 * (Frame.ARRAYS + len(executable.bases))) + self.gap
        self.scratch_stride = aligned(self.scratch_bytes + self.gap, 128)
        self.start = self.scratch_start + self.scratch_stride * machine.threads
        self.sizes = {buffer: number(buffer.count) * buffer.dtype.itemsize for _, buffer in executable.events}
        self.offsets, total = self.lay_out()
        self.size = self.start + total
        require_memory(self.size + sum(number(v.address.buffer.count) * v.dtype.itemsize for v in executable.outputs))
        self.threads = 1
        self.launch_at: dict[int, Launch] = {}
        self.table = np.array(self._table(), np.int64)
        self.table_address = self.table.ctypes.data

    def lay_out(self) -> tuple[dict[Buffer, int], int]:
        return place(self.executable.events, self.sizes)

    def _pointer(self, address: Address) -> tuple[int, int]:
        buffer, offset = address.buffer, self.number(address.offset) * address.dtype.itemsize
        if buffer.array is not None:
            return Frame.ABSOLUTE, buffer.array.ctypes.data + offset
        if buffer.kind == "temporary":
            return Frame.ARENA, self.start + self.offsets[buffer] + offset
        return self.executable.bases[buffer], offset

    def _table(self) -> list[int]:
        number, executable, threads = self.number, self.executable, self.executable.machine.threads
        words = [self.pool.address, threads, len(executable.arrays), self.scratch_start, self.scratch_stride]
        assert len(words) == Table.STEPS
        loop = 0
        for step in executable.steps:
            here = len(words)
            if isinstance(step, End):
                words += [0, 0, 0, loop - here]
                words[loop + Record.ARGUMENTS] = len(words) - loop
                continue
            if isinstance(step, Repeat):
                loop = here
                words += [0, number(step.trips), len(step.cursors), 0, 0]
                for cursor, start, stride in step.cursors:
                    words += [executable.bases[cursor], *self._pointer(start), number(stride) * cursor.dtype.itemsize]
            else:
                units = number(step.units)
                tasks = min(units, units * number(step.cost) // TASK_CYCLES, threads * TASKS_PER_THREAD)
                tasks = (
                    1
                    if threads == 1 or tasks < 2
                    else tasks
                    if tasks in (units, 2) or tasks < threads
                    else tasks - tasks % threads
                )
                self.threads = max(self.threads, min(tasks, threads))
                self.launch_at[here] = step
                words += [step.function, units, tasks, 0]
                for argument in step.arguments:
                    words += self._pointer(argument) if isinstance(argument, Address) else [number(argument)]
            words[here + Record.NEXT] = len(words) - here
        return [*words, 0, 0, 0, 0]

    def __call__(self, inputs: Sequence[Array]) -> list[Array]:
        outputs = [np.empty(shape, dtype) for shape, dtype in self.results]
        arena = self.arenas.take(self.size)
        try:
            self.run(arena, (*inputs, *outputs))
        finally:
            self.arenas.idle.append(arena)
        return outputs

    def run(self, arena: tuple[int, int, Array], arrays: tuple[Array, ...]) -> None:
        if self.pool.threads < self.threads:
            self.pool.start(self.threads)
        if position := self.runner(self.table_address, arena[0], arrays):
            number, value, extent = arena[2][:24].view(np.int64).tolist()
            site = self.launch_at[position].sites[number - 1]
            if extent < 0:
                raise DivisionError(f"{site.label}: an integer was divided by zero")
            raise IndexRangeError(f"{site.label}: {index_error(value, site.axis, extent)}")


class GuardedCall(BoundCall):
    """For tests. No memory is shared between buffers, and whatever lies between them must stay as it was."""

    gap = GUARD_BYTES

    def lay_out(self) -> tuple[dict[Buffer, int], int]:
        events = sorted(self.executable.events, key=lambda event: not event[0])
        return place(events, {buffer: size + self.gap for buffer, size in self.sizes.items()})

    def __call__(self, inputs: Sequence[Array]) -> list[Array]:
        arena = self.arenas.take(self.size)
        memory = arena[2][: self.size]
        memory[:] = GUARD_PATTERN
        sizes = [int(np.prod(shape)) * dtype.itemsize for shape, dtype in self.results]
        blocks = [np.full(size + 2 * self.gap, GUARD_PATTERN, np.uint8) for size in sizes]
        outputs = [b[self.gap : -self.gap].view(t).reshape(s) for b, (s, t) in zip(blocks, self.results, strict=True)]
        self.run(arena, (*inputs, *outputs))
        memory[: self.scratch_start - self.gap] = GUARD_PATTERN
        for start in range(self.scratch_start, self.start, self.scratch_stride):
            memory[start : start + self.scratch_bytes] = GUARD_PATTERN
        for buffer, offset in self.offsets.items():
            memory[self.start + offset : self.start + offset + self.sizes[buffer]] = GUARD_PATTERN
        for guard in (memory, *(block[: self.gap] for block in blocks), *(block[-self.gap :] for block in blocks)):
            if (guard != GUARD_PATTERN).any():
                raise RunError("a kernel wrote outside its buffer; this is a fault in ferrule, please report it")
        return [output.copy() for output in outputs]
