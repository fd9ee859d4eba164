"""A table of launches made runnable. Binding it to sizes lays out the arena and lists every command of a run."""

from __future__ import annotations

import math
import threading
import time
import weakref
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cache, cached_property
from typing import Any

from ferrule.backends.device import DeviceArray, Trace
from ferrule.backends.gpu.arrays import REPORT_BYTES, GpuArray, Reports
from ferrule.backends.gpu.driver import Command, Driver, Memory
from ferrule.backends.gpu.emitter import MAX_POSITIONS
from ferrule.backends.gpu.table import Entry, LaunchTable, Loop, Place
from ferrule.cache import digest
from ferrule.errors import LimitError
from ferrule.ir import Array
from ferrule.ir.sizes import Call, Size, Symbol, substitute
from ferrule.lower.memory import place

# A run's bases are these two, its inputs, its outputs and its constants. Only guarded runs have more.
ARENA, REPORTS, ARRAYS = 0, 1, 2
# A recurrent layer is written out trip by trip.
MAX_COMMANDS = 1 << 22
SPARE_BYTES = 16 << 20


@dataclass(eq=False)
class _Weight:
    memory: Memory


class GpuContext:
    """What the executables of one program share. Runs follow each other in one queue, so one arena serves all."""

    def __init__(self, driver: Driver, guarded: bool) -> None:
        # If `guarded`, each temporary is an allocation of its own, so that a memory checker sees where it ends.
        self.driver, self.guarded = driver, guarded
        self.lock = threading.Lock()
        self.weights: weakref.WeakValueDictionary[str, _Weight] = weakref.WeakValueDictionary()
        self.arena: Memory = None
        self.arena_bytes = -1
        # If set, timed runs add each launch's seconds to it, under its tuning key.
        self.timings: dict[str, float] | None = None

    def weight(self, content: Array) -> _Weight:
        """Variants that pack a weight alike share it on the device."""
        if (weight := self.weights.get(key := digest(content.data))) is None:
            weight = self.weights[key] = _Weight(self.driver.upload(content))
        return weight

    def arena_of(self, size: int) -> Memory:
        """One that has grown gets room to spare, since a cache needs a little more for each token."""
        if size > self.arena_bytes:
            room = size if self.arena is None else size + min(size // 4, SPARE_BYTES)
            self.arena, self.arena_bytes = None, -1
            self.arena, self.arena_bytes = self.driver.allocate(room), room
        return self.arena


class GpuExecutable:
    def __init__(self, table: LaunchTable, machine: GpuContext) -> None:
        self.table, self.machine = table, machine
        codes = list(dict.fromkeys(entry.code for entry in table.entries()))
        self.functions = dict(zip(codes, machine.driver.load(codes), strict=True))
        self.weights = [machine.weight(content) for content in table.constants]

    def bind(self, sizes: Mapping[Symbol, int]) -> GpuCall:
        return GpuCall(self, sizes)

    def saved(self) -> LaunchTable:
        return self.table


class GpuCall:
    def __init__(self, executable: GpuExecutable, sizes: Mapping[Symbol, int]) -> None:
        self.executable, self.machine, table = executable, executable.machine, executable.table
        memo: dict[Call, Size] = {}
        number: Any = cache(lambda size: substitute(size, sizes, memo))
        self.number: Callable[[Size], int] = number
        if (most := max(map(self.number, table.limited), default=0)) > MAX_POSITIONS:
            raise LimitError(
                f"a kernel would cover {most} positions, and the limit is {MAX_POSITIONS}; split the batch"
            )
        self.results = [(tuple(map(self.number, shape)), dtype) for shape, dtype in table.outputs]
        self.needs = [self.number(size) for size in table.temporaries]
        self.offsets, self.arena_bytes = ([], 0) if self.machine.guarded else place(table.events, self.needs)
        outputs = ARRAYS + table.inputs
        constants = outputs + len(table.outputs)
        self.first_bases = {"input": ARRAYS, "output": outputs, "constant": constants}
        self.first_bases["temporary"] = constants + len(executable.weights)
        self.cursors: dict[int, tuple[int, int]] = {}
        self.launches = [(entry, command) for entry in self._trips() if (command := self._command(entry)).groups > 0]

    def _trips(self) -> Iterator[Entry]:
        """Each entry as often as it runs, with `cursors` set for it."""
        for step in self.executable.table.steps:
            if not isinstance(step, Loop):
                yield step
                continue
            if (trips := self.number(step.trips)) * len(step.body) > MAX_COMMANDS:
                raise LimitError(f"a layer's {trips} trips need over {MAX_COMMANDS} launches; split the sequence")
            for trip in range(trips):
                for cursor, start, stride in step.cursors:
                    base, offset = self._located(start)
                    self.cursors[cursor] = base, offset + trip * self.number(stride)
                yield from step.body

    def _located(self, where: Place) -> tuple[int, int]:
        if where.kind == "cursor":
            base, start = self.cursors[where.number]
        elif where.kind == "report":
            base, start = REPORTS, where.number * REPORT_BYTES
        elif where.kind == "temporary" and not self.machine.guarded:
            base, start = ARENA, self.offsets[where.number]
        else:
            base, start = self.first_bases[where.kind] + where.number, 0
        return base, start + self.number(where.offset)

    def _command(self, entry: Entry) -> Command:
        arguments = [self._located(each) if isinstance(each, Place) else self.number(each) for each in entry.arguments]
        return Command(self.executable.functions[entry.code], self.number(entry.groups), tuple(arguments))

    @cached_property
    def enqueue(self) -> Callable[[Sequence[Memory]], None]:
        return self.machine.driver.prepare([command for _, command in self.launches])

    def __call__(self, inputs: Sequence[Array | DeviceArray]) -> list[GpuArray]:
        return self._run(inputs, lambda bases: self.enqueue(bases))

    def timed(self, inputs: Sequence[Array | DeviceArray], trace: Trace) -> list[GpuArray]:
        """Waits for each launch, so its times include the driver's delay."""
        driver, number = self.machine.driver, self.number

        def one_by_one(bases: Sequence[Memory]) -> None:
            for entry, command in self.launches:
                enqueue, work = driver.prepare([command]), entry.work
                driver.finish()
                start = time.perf_counter()
                enqueue(bases)
                driver.finish()
                end, shape = time.perf_counter(), tuple(map(number, work.shape))
                work = replace(work, shape=shape, operations=number(work.operations), traffic=number(work.traffic))
                trace.append((work, start, end))
                if (timings := self.machine.timings) is not None:
                    timings[entry.key] = timings.get(entry.key, 0) + end - start

        return self._run(inputs, one_by_one)

    def _run(
        self, inputs: Sequence[Array | DeviceArray], enqueue: Callable[[Sequence[Memory]], None]
    ) -> list[GpuArray]:
        machine, driver, sites = self.machine, self.machine.driver, self.executable.table.reports
        given = [GpuArray.of(driver, value) for value in inputs]
        own = [Reports(driver, sites)] if sites else []
        reports = tuple(dict.fromkeys([*(each for array in given for each in array.reports), *own]))
        outputs = [
            GpuArray(driver, driver.allocate(math.prod(shape) * dtype.itemsize), shape, dtype, reports)
            for shape, dtype in self.results
        ]
        arrays = [each.memory for each in (*given, *outputs, *self.executable.weights)]  # type: ignore[attr-defined]
        if machine.guarded:
            arrays += map(driver.allocate, self.needs)
        with machine.lock:
            enqueue([machine.arena_of(self.arena_bytes), own[0].memory if own else None, *arrays])
        return outputs
