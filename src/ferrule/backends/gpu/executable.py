"""An artifact that runs on a GPU. The runner works out sizes and lists launches, and the driver enqueues the list."""

from __future__ import annotations

import math
import threading
import time
import weakref
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np

from ferrule.backends.gpu.arrays import GpuArray, Reports
from ferrule.backends.gpu.driver import Code, Command, Driver, Memory, Rows
from ferrule.cache import digest
from ferrule.ir import Array, DType
from ferrule.runtime.abi import Frame, Status
from ferrule.runtime.artifact import Artifact, Port
from ferrule.runtime.executable import Executable, Run, StopTest, Trace, Workspace
from ferrule.runtime.values import DeviceArray
from ferrule.runtime.weights import Weight

# The base that stands for a run's `Reports`. No slot of this number names other memory.
REPORTS = 1
LOG_WORDS = 1 << 18
# Lists of launches that a workspace keeps ready.
MOST_PREPARED = 64
SPARE_BYTES = 16 << 20


@dataclass(eq=False)
class _Uploaded:
    memory: Memory
    size: int


class GpuContext:
    """What the executables of one program share."""

    def __init__(self, driver: Driver, is_guarded: bool) -> None:
        self.driver, self.is_guarded = driver, is_guarded
        self.lock = threading.Lock()
        self.weights: weakref.WeakValueDictionary[str, _Uploaded] = weakref.WeakValueDictionary()
        self.functions: dict[Code, Any] = {}

    def weight(self, weight: Weight) -> _Uploaded:
        if (uploaded := self.weights.get(key := weight.digest or digest(weight.content.data))) is None:
            uploaded = self.weights[key] = _Uploaded(self.driver.upload(weight.content), len(weight.content))
        return uploaded

    def load(self, artifact: Artifact) -> list[Any]:
        codes = [Code(*source) for source in artifact.sources]
        if new := [code for code in codes if code not in self.functions]:
            self.functions.update(zip(new, self.driver.load(new), strict=True))
        return [self.functions[code] for code in codes]


class GpuWorkspace(Workspace):
    """Runs follow each other in one queue, so the next may take it as soon as the last is enqueued."""

    def __init__(self, frame: Array, blocks: int, log_words: int) -> None:
        super().__init__(frame, blocks)
        self.log = np.empty(log_words, np.int64)
        self.log_start = self.slots[Frame.LOG] = self.log.ctypes.data
        self.slots[Frame.LOG_END] = self.log_start + self.log.nbytes
        # By the content of a log: what enqueues it, and the slots of the memory that it needs.
        self.prepared: dict[bytes, tuple[Callable[[Sequence[Memory]], None], list[int]]] = {}
        # The newest of those for each sequence of kernels.
        self.newest: weakref.WeakValueDictionary[tuple[int, ...], Any] = weakref.WeakValueDictionary()


@dataclass
class GpuRun(Run):
    own_reports: Reports | None = None
    # The arrays of registers on the device, by slot.
    arrays: dict[int, GpuArray] = field(default_factory=dict)

    def reports(self) -> tuple[Reports, ...]:
        """Of all the work so far that could fail."""
        earlier = [each for array in self.arrays.values() for each in array.reports if each is not self.own_reports]
        return tuple(dict.fromkeys([*earlier, *filter(None, [self.own_reports])]))


class GpuExecutable(Executable):
    def __init__(self, artifact: Artifact, context: GpuContext) -> None:
        self.functions = context.load(artifact)
        super().__init__(artifact)
        self.context, self.driver = context, context.driver
        self.weights = {slot: context.weight(weight) for slot, weight in artifact.weights}
        self.can_fail = [step for step in artifact.steps if step.sites]
        ports = [*artifact.inputs, *artifact.outputs]
        for name, *details in artifact.events:
            ports += [
                Port(*port) for port in ([details[0]] if name == "allocate" else details[2] if name == "host" else ())
            ]
        self.registers = {port.address: port.register for port in ports if port.address}
        self.blocks = {block.address: number for number, block in enumerate(artifact.blocks)}

    def whole_artifact(self, copies: dict[Any, Weight]) -> Artifact:
        """With its weights read back from the device. `copies` has those that other executables share with it."""
        for each in self.weights.values():
            if each not in copies:
                copies[each] = Weight(GpuArray(self.driver, each.memory, (each.size,), np.dtype(np.uint8)).numpy())
        return replace(self.artifact, weights=[(slot, copies[each]) for slot, each in self.weights.items()])

    def new_workspace(self) -> GpuWorkspace:
        return GpuWorkspace(self.frame, len(self.artifact.blocks), max(LOG_WORDS, len(self.table)))

    def __call__(self, arguments: Sequence[Any], should_stop: StopTest = None, trace: Trace | None = None) -> list[Any]:
        work = self.take(arguments)
        try:
            run = GpuRun(work, [*arguments, *[make() for make in work.makers], *self.spare], should_stop, trace)
            run.own_reports = Reports(self.driver, self.can_fail) if self.can_fail else None
            self.resume(run, self.artifact.start, Status.PAUSED)
        finally:
            self.release(work)
        reports = run.reports()
        for register, _ in self.artifact.results:
            if isinstance(value := run.registers[register], GpuArray) and register >= len(arguments):
                value.reports = tuple(dict.fromkeys([*value.reports, *reports]))
        return self.results(run.registers)

    def maker(self, shape: tuple[int, ...], dtype: DType, spares: list[Any]) -> Callable[[], GpuArray]:
        driver, size = self.driver, math.prod(shape) * dtype.itemsize
        return lambda: GpuArray(driver, driver.allocate(size), shape, dtype)

    def grow(self, run: Run, number: int, size: int) -> int:
        """One that has grown gets room to spare, since a cache needs a little more for each token."""
        work, is_kept = run.work, self.artifact.blocks[number].is_kept
        old, work.blocks[number] = work.blocks[number], None
        spare = 0 if old is None or self.context.is_guarded else size if is_kept else min(size // 4, SPARE_BYTES)
        old = old if is_kept else None
        work.blocks[number] = (memory := self.driver.allocate(size + spare)), size + spare
        if old is not None and (kept := min(old[1], size)):
            self.driver.copy(Rows(memory, 0, kept), Rows(old[0], 0, kept), kept, 1)
        return size + spare

    def release(self, work: Workspace) -> None:
        if not self.context.is_guarded:  # Else no block may be larger than it must be.
            super().release(work)

    def advance(self, run: Any, position: int) -> int:
        work, slots = run.work, run.work.slots
        slots[Frame.LOG] = work.log_start
        status = self.scheduler.run(work.address, position, ())
        if count := (slots[Frame.LOG] - work.log_start) // 8:
            self._enqueue(run, work.log[:count])
        return status

    def _enqueue(self, run: Any, log: Array) -> None:
        prepared, key = run.work.prepared, log.tobytes()
        prepared[key] = enqueue, bases = prepared.pop(key, None) or self._prepare(run.work, log.tolist())
        if len(prepared) > MOST_PREPARED:
            del prepared[next(iter(prepared))]
        if not bases:
            return
        memories = [self._memory(run, slot) for slot in bases]
        if run.trace is not None:  # It waits for each launch, so its times include the driver's delay.
            self.driver.finish()
        start = time.perf_counter()
        with self.context.lock:
            enqueue(memories)
        if run.trace is not None:
            self.driver.finish()
            run.trace.append((self.step_info(run.work), start, time.perf_counter()))

    def _prepare(self, work: GpuWorkspace, words: list[int]) -> tuple[Callable[[Sequence[Memory]], None], list[int]]:
        commands, kernels, bases, position = [], [], dict[int, int](), 0
        while position < len(words):
            kernel, count, groups = words[position : position + 3]
            rest = iter(words[position + 3 : (position := position + 3 + 2 * count)])
            # A launch with no work keeps its place, so that all sizes give the same sequence of kernels.
            pairs = zip(rest, rest, strict=True) if groups > 0 else [(0, 0)] * count
            arguments = [(bases.setdefault(base, len(bases)), offset) if base else offset for base, offset in pairs]
            commands.append(Command(self.functions[kernel], max(groups, 0), tuple(arguments)))
            kernels.append(kernel)
        work.newest[tuple(kernels)] = enqueue = self.driver.prepare(commands, work.newest.get(tuple(kernels)))
        return enqueue, list(bases)

    def _memory(self, run: GpuRun, slot: int) -> Memory:
        if slot in self.weights:
            return self.weights[slot].memory
        if slot in self.blocks:
            return (run.work.blocks[self.blocks[slot]] or [None])[0]
        if slot == REPORTS:
            return run.own_reports and run.own_reports.memory
        register = self.registers[slot]
        value: Array | DeviceArray = run.registers[register]
        run.arrays[slot] = run.registers[register] = array = GpuArray.of(self.driver, value)
        return array.memory

    def _check(self, run: Any) -> None:
        """Python is about to rely on what kernels have computed."""
        for reports in run.reports():
            reports.check(again=True)

    def _on_read(self, run: Any, base: int, offset: int, targets: list[int]) -> None:
        slots, numbers = run.work.slots, np.empty(len(targets), np.int64)
        part, source = self.driver.allocate(numbers.nbytes), self._memory(run, slots[base])
        self.driver.copy(Rows(part, 0, numbers.nbytes), Rows(source, slots[offset], numbers.nbytes), numbers.nbytes, 1)
        self.driver.read(part, numbers)
        self._check(run)
        for slot, number in zip(targets, numbers.tolist(), strict=True):
            slots[slot] = number

    def _on_host(self, run: Run, number: int, arguments: list[int], ports: list[list[Any]]) -> None:
        self._check(run)
        super()._on_host(run, number, arguments, ports)
