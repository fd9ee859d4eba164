"""An artifact that runs on this process's own cores."""

from __future__ import annotations

import math
import sys
import time
from collections.abc import Callable, Sequence
from functools import cache, partial
from operator import call
from typing import Any

import numpy as np

from ferrule.errors import RunError
from ferrule.runtime.abi import INSTRUCTION_WORDS, Frame, Status
from ferrule.runtime.artifact import Artifact
from ferrule.runtime.executable import SIGNAL_BUDGET, Executable, Run, StopTest, Trace, Workspace
from ferrule.runtime.image import LoadedImage
from ferrule.runtime.pool import Scheduler, shared_pool
from ferrule.runtime.system import allocate, require_memory, usable_memory

ALIGNMENT = 64
# A smaller result would not earn back the microsecond that aligning and recycling it take.
LEAST_RECYCLED_BYTES = 32 << 10
# A result that is fed to the next run is still in use while that run's is written.
BLOCKS_A_RESULT = 2
GUARD_BYTES, GUARD_PATTERN = 256, 0xFD

_BUDGET, _POSITION = int(Frame.BUDGET), int(Frame.POSITION)
# The count of references to a block that only its spare holds. Every view of a result refers to the block.
_UNUSED = sys.getrefcount((_spare := (np.empty(0), 0))[0])


class CpuExecutable(Executable):
    has_own_memory = False

    def __init__(self, artifact: Artifact, threads: int) -> None:
        super().__init__(artifact)
        self.image, self.pool, self.threads = LoadedImage(artifact.image), shared_pool(), threads
        positions, entries = np.array(artifact.functions, np.int64).reshape(-1, 2).T
        self.table[positions] = np.array(self.image.entries, np.int64)[entries]
        for slot, weight in artifact.weights:
            self.frame[slot] = weight.content.ctypes.data
        self.frame[Frame.POOL], self.frame[Frame.THREADS] = self.pool.address, threads
        self.runner = self.scheduler.run

    def __call__(self, arguments: Sequence[Any], should_stop: StopTest = None, trace: Trace | None = None) -> list[Any]:
        if should_stop is not None or trace is not None:
            return super().__call__(arguments, should_stop, trace)
        # Most runs end in one native call, and a small model's takes less time than a few lines of Python.
        work = self.take(arguments)
        try:
            registers: Any = (*arguments, *map(call, work.makers), *self.spare)
            work.slots[_BUDGET] = SIGNAL_BUDGET
            if status := self.runner(work.address, self.artifact.start, registers):
                run = Run(work, registers := list(registers))
                while status in self.handlers:
                    handler, details = self.handlers[status]
                    handler(self, run, *details)
                    status = self.runner(work.address, work.slots[_POSITION], tuple(registers))
                if status:
                    self.resume(run, work.slots[_POSITION], status)
        finally:
            self.release(work)
        return self.results(registers)

    def maker(self, shape: tuple[int, ...], dtype: np.dtype[Any], spares: list[Any]) -> Callable[[], Any]:
        if 0 < (size := math.prod(shape) * dtype.itemsize) < LEAST_RECYCLED_BYTES:
            spares.clear()
            return partial(np.empty, shape, dtype)
        require_memory(size or math.prod(filter(None, shape)) >> 24)  # NumPy refuses even an empty array of some sizes.
        spares[:] = [each for each in spares if size <= len(each[0]) - ALIGNMENT <= 2 * size]
        return partial(_recycled, spares, size, shape, dtype)

    def grow(self, run: Run, number: int, size: int) -> int:
        """With room to spare, which costs nothing until it is touched."""
        work, block = run.work, self.artifact.blocks[number]
        old = work.blocks[number] if block.is_kept else None
        work.blocks[number] = None
        work.blocks[number] = memory = allocate(2 * size if 4 * size < usable_memory() else size)
        if old is not None:
            memory[: min(len(old), size)] = old[:size]
        work.slots[block.address] = memory.ctypes.data
        return len(memory)

    def start_workers(self) -> None:
        self.pool.start(self.threads, self.scheduler.worker)

    def advance(self, run: Run, position: int) -> int:
        slots = run.work.slots
        slots[Frame.RECORD] = -1
        status = self.runner(run.work.address, position, tuple(run.registers))
        if run.trace is not None and status == Status.PAUSED and slots[Frame.RECORD] >= 0:
            end, ticks = time.perf_counter(), slots[Frame.ENDED] - slots[Frame.STARTED]
            run.trace.append((self.step_info(run.work), end - ticks * _tick_seconds(self.scheduler), end))
        return status


def _recycled(spares: list[Any], size: int, shape: tuple[int, ...], dtype: np.dtype[Any]) -> Any:
    """An array in the memory of an earlier result that nothing refers to any more, since fresh pages are slow to touch.

    It is aligned to a cache line. NumPy aligns to 16 bytes, where every wide vector would straddle two.
    """
    for spare in spares:
        if sys.getrefcount(spare[0]) == _UNUSED:
            return np.ndarray(shape, dtype, *spare)
    block = np.empty(size + size // 8 + ALIGNMENT, np.uint8)  # A cache that grows by a token still fits next time.
    spares[:] = [*spares[1 - BLOCKS_A_RESULT :], (block, -block.ctypes.data % ALIGNMENT)]
    return np.ndarray(shape, dtype, *spares[-1])


@cache
def _tick_seconds(scheduler: Scheduler) -> float:
    """The length of a tick of the counter with which the runner times kernels."""
    table, frame = np.zeros(INSTRUCTION_WORDS, np.int64), np.zeros(Frame.SLOTS, np.int64)
    frame[Frame.TABLE], address = table.ctypes.data, frame.ctypes.data

    def now() -> tuple[float, int, float]:
        before = time.perf_counter()
        scheduler.run(address, 0, ())
        return time.perf_counter() - before, int(frame[Frame.ENDED]), before

    _, first_tick, first_second = min(now() for _ in range(5))
    time.sleep(0.005)
    _, last_tick, last_second = min(now() for _ in range(5))
    return (last_second - first_second) / max(last_tick - first_tick, 1)


class GuardedExecutable(CpuExecutable):
    """For tests. Each buffer is a block of its own, and what lies around it must stay as it was."""

    def __call__(self, arguments: Sequence[Any], should_stop: StopTest = None, trace: Trace | None = None) -> list[Any]:
        work = self.take(arguments)
        run = Run(work, [*arguments, *[make() for make in work.makers], *self.spare], should_stop, trace)
        self.resume(run, self.artifact.start, Status.PAUSED)
        filled = [value for value in run.registers if isinstance(getattr(value, "base", None), _Guarded)]
        for memory in (*work.blocks, *(value.base for value in filled)):
            if memory is not None:
                memory.check()
        return [np.array(x) if isinstance(x, np.ndarray) else x for x in self.results(run.registers)]

    def release(self, work: Workspace) -> None:
        """Workspaces are never used again, so that no block is larger than it must be."""

    def maker(self, shape: tuple[int, ...], dtype: np.dtype[Any], spares: list[Any]) -> Callable[[], Any]:
        super().maker(shape, dtype, spares)
        return lambda: np.ndarray(shape, dtype, _Guarded.of(math.prod(shape) * dtype.itemsize), GUARD_BYTES)

    def grow(self, run: Run, number: int, size: int) -> int:
        work, block = run.work, self.artifact.blocks[number]
        old, work.blocks[number] = work.blocks[number], (memory := _Guarded.of(size))
        if old is not None:
            old.check()
            memory[: len(old) - GUARD_BYTES] = old[:-GUARD_BYTES]
        work.slots[block.address] = memory.ctypes.data + GUARD_BYTES
        return size


class _Guarded(np.ndarray[Any, Any]):
    @staticmethod
    def of(size: int) -> _Guarded:
        require_memory(size)
        memory = _Guarded((size + 2 * GUARD_BYTES,), np.uint8)
        memory[:] = GUARD_PATTERN
        return memory

    def check(self) -> None:
        if (self[:GUARD_BYTES] != GUARD_PATTERN).any() or (self[-GUARD_BYTES:] != GUARD_PATTERN).any():
            raise RunError("a kernel wrote outside its buffer; this is a fault in ferrule, please report it")
