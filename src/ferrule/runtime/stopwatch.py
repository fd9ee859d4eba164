"""Timing the steps of a run from inside native code, where a call back into Python would outlast a small step."""

from __future__ import annotations

import time
from collections.abc import Iterator
from functools import cache

import numpy as np

from ferrule.ir.types import INT64
from ferrule.llvm import jit
from ferrule.llvm.builder import Builder
from ferrule.llvm.target import Target
from ferrule.runtime.scheduler import Record

# Steps after this many in one run are not recorded.
MAX_STAMPS = 1 << 20


@cache
def _stamp_kernel(target: Target) -> int:
    """Appends its step's number and the processor's counter to a log, whose first word counts the entries."""
    f = Builder(target, 5)
    record = f.pointer(f.arguments[0], INT64)
    log = f.pointer(record[Record.ARGUMENTS], INT64)
    count = log[0]
    with f.when(count < MAX_STAMPS):
        log[0], log[count * 2 + 1] = count + 1, record[Record.ARGUMENTS + 1]
        log[count * 2 + 2] = f.call("llvm.readcyclecounter", (INT64, 1))
    return jit.address(jit.load(f.text(), target))


class Stopwatch:
    def __init__(self, target: Target) -> None:
        self.kernel, self.log = _stamp_kernel(target), np.zeros(2 * MAX_STAMPS + 1, np.int64)
        self.first = 0, 0.0

    def record(self, number: int, distance_to_next: int) -> list[int]:
        """The words of a step that notes the end of step `number`."""
        return [self.kernel, 1, 1, distance_to_next, self.log.ctypes.data, number]

    def _now(self) -> tuple[int, float]:
        log = np.zeros(3, np.int64)
        record = np.array([0, 0, 0, 0, log.ctypes.data, 0], np.int64)
        jit.function(self.kernel, 5)(record.ctypes.data, 0, 0, 0, 0)
        return int(log[2]), time.perf_counter()

    def start(self) -> None:
        self.log[:4096] = 0  # So that no step is charged for the first touch of these pages.
        self.first = self._now()

    def intervals(self) -> Iterator[tuple[int, float, float]]:
        """Each step's number, start and end, on the clock of `time.perf_counter`."""
        (first_tick, first_second), (last_tick, last_second) = self.first, self._now()
        numbers, ticks = self.log[1 : 2 * self.log[0] + 1].reshape(-1, 2).T
        ends = first_second + (ticks - first_tick) * (last_second - first_second) / max(last_tick - first_tick, 1)
        return zip(numbers.tolist(), [first_second, *ends[:-1].tolist()], ends.tolist(), strict=False)
