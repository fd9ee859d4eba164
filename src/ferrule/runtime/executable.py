"""A loaded artifact. The native runner does the work, and returns to Python for what only Python can do.

    bind the inputs' sizes, and run the prologue unless the last run had the same
    until the runner is done: run it, then handle its event or see whether to stop

What differs from device to device is where arrays live, which subclasses say.
"""

from __future__ import annotations

import threading
import time
from abc import ABC, abstractmethod
from collections import defaultdict
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from ferrule.errors import DivisionError, LimitError, RunError, ShapeError, index_error
from ferrule.runtime.abi import FAILED_ASSERTION, FAILED_ON_VALUE, Frame, Status
from ferrule.runtime.artifact import Artifact, Port, StepRecord
from ferrule.runtime.pool import load_scheduler
from ferrule.runtime.values import content_digest, dtype_named, is_array, on_host, row_major, unshared

# Cycles of work between two looks at `should_stop`, and between two chances for Python to handle a signal.
STOP_BUDGET, SIGNAL_BUDGET, NO_BUDGET = 1 << 23, 1 << 27, 1 << 62
# Working memory is given back if so many runs on end have needed under half of it, and that frees enough.
RUNS_A_REVIEW, LEAST_SURPLUS = 32, 8 << 20

_BUDGET, _POSITION = int(Frame.BUDGET), int(Frame.POSITION)


@dataclass(frozen=True)
class StepInfo:
    """One step. `operations` counts two for each multiply-add of the direct form; `traffic` is its buffers' bytes."""

    kernel: str
    shape: tuple[int, ...]
    origins: tuple[str, ...]
    operations: int
    traffic: int
    # Which of its program's executables it belongs to, which of that one's kernels it is, and its name in tuning files.
    part: int | None = None
    number: int = 0
    key: str = ""


# Steps as they ran, each with the times at which it started and ended.
Trace = list[tuple[StepInfo, float, float]]
StopTest = Callable[[], bool] | None
HostFunction = Callable[[Sequence[Any], StopTest, Trace | None], Sequence[Any]]


class Mismatch(Exception):
    """These inputs need other code. `ir.constraints.Check` has the kinds."""

    def __init__(self, kind: str, reason: str) -> None:
        super().__init__(reason)
        self.kind = kind


class NeedsRoom(ShapeError):
    def __init__(self, reason: str, length: int) -> None:
        super().__init__(reason)
        self.length = length


class Workspace:
    """A frame and its memory, which one run at a time may use."""

    def __init__(self, frame: Any, blocks: int) -> None:
        self.frame = frame.copy()
        self.slots: Any = self.frame.data.cast("B").cast("q")
        self.address: int = self.frame.ctypes.data
        # Each block's memory, and the most of it that was ever needed.
        self.blocks: list[Any] = [None] * blocks
        self.touched = [0] * blocks
        # The forms of the inputs that the prologue last ran for, and functions that make the outputs for those.
        self.key: Any = None
        self.makers: list[Callable[[], Any]] = []
        self.spares: dict[int, list[Any]] = defaultdict(list)
        self.last_run = 0


@dataclass(slots=True)
class Run:
    work: Workspace
    registers: list[Any]
    should_stop: StopTest = None
    trace: Trace | None = None


class Executable(ABC):
    """Any number of threads may call it at once."""

    # Whether values may be `DeviceArray`s.
    has_own_memory = True

    def __init__(self, artifact: Artifact) -> None:
        self.artifact = artifact
        self.scheduler = load_scheduler(artifact.scheduler)
        self.table, self.frame = artifact.table.copy(), artifact.frame.copy()
        self.frame[Frame.TABLE] = self.table.ctypes.data
        self.weight_sizes = {weight.digest or id(weight): len(weight.content) for _, weight in artifact.weights}
        # Whoever loads it sets these: its number, what serves its host calls, and the compiled functions behind those.
        self.part = 0
        self.host_functions: list[HostFunction] = []
        self.inner: list[Any] = []
        self.steps = {step.position: (number, step) for number, step in enumerate(artifact.steps)}
        self.forms = [port.dtype and (len(port.shape), dtype_named(port.dtype)) for port in artifact.inputs]
        self.size_slots = [slot for port in artifact.inputs for slot in port.shape]
        events = enumerate(artifact.events, Status.EVENTS)
        self.handlers = {status: (getattr(type(self), f"_on_{name}"), details) for status, (name, *details) in events}
        self.spare = [None] * (artifact.registers - len(artifact.inputs) - len(artifact.outputs))
        self.passed_to_host = {port.register for port in artifact.outputs} - {n for n, _ in artifact.results}
        self.idle: list[Workspace] = []
        self.runs = 0

    # What a device provides

    @abstractmethod
    def maker(self, shape: tuple[int, ...], dtype: np.dtype[Any], spares: list[Any]) -> Callable[[], Any]:
        """A function that returns a new array each time. It may keep memory for this result in `spares`."""

    @abstractmethod
    def grow(self, run: Run, number: int, size: int) -> int:
        """Give a block room for `size` bytes, and return how many it has room for."""

    @abstractmethod
    def advance(self, run: Run, position: int) -> int:
        """Call the runner, and return its status."""

    def new_workspace(self) -> Workspace:
        return Workspace(self.frame, len(self.artifact.blocks))

    def start_workers(self) -> None:
        raise AssertionError("only the CPU has workers")

    # Running

    def __call__(self, arguments: Sequence[Any], should_stop: StopTest = None, trace: Trace | None = None) -> list[Any]:
        """Arrays among `arguments` must be row-major and aligned. Each step is added to `trace`, if there is one."""
        work = self.take(arguments)
        run = Run(work, [*arguments, *[make() for make in work.makers], *self.spare], should_stop, trace)
        try:
            self.resume(run, self.artifact.start, Status.PAUSED)
        finally:
            self.release(work)
        return self.results(run.registers)

    def take(self, arguments: Sequence[Any]) -> Workspace:
        """A workspace that is ready for these inputs."""
        for index, digest in self.artifact.pinned:
            if not is_array(arguments[index]) or content_digest(arguments[index]) != digest:
                raise Mismatch("guarded", "an input that is a setting has another value")
        try:
            work = self.idle.pop()
        except IndexError:
            work = self.new_workspace()
        key = []
        for x in arguments:
            key.append((x.shape, x.dtype) if type(x) is np.ndarray or is_array(x) else None)
        if key != work.key:
            try:
                self._bind(work, key)
            except BaseException:
                self.idle.append(work)
                raise
        return work

    def _bind(self, work: Workspace, key: list[Any]) -> None:
        if [form and (len(form[0]), form[1]) for form in key] != self.forms:
            raise Mismatch("guarded", "an input has another rank or element type")
        work.key, slots = None, work.slots
        for slot, size in zip(self.size_slots, [size for form in key if form for size in form[0]], strict=True):
            slots[slot] = size
        self.resume(Run(work, []), self.artifact.prologue, Status.PAUSED)
        work.makers = [self._maker(work, port) for port in self.artifact.outputs]
        work.key = key

    def _maker(self, work: Workspace, port: Port) -> Callable[[], Any]:
        slots = work.slots
        return self.maker(
            tuple([slots[slot] for slot in port.shape]), dtype_named(port.dtype), work.spares[port.register]
        )

    def resume(self, run: Run, position: int, status: int) -> None:
        """Go on from a status that the runner returned, until it is done."""
        slots, should_stop = run.work.slots, run.should_stop
        budget = SIGNAL_BUDGET if threading.current_thread() is threading.main_thread() else NO_BUDGET
        slots[_BUDGET] = 0 if run.trace is not None else budget if should_stop is None else STOP_BUDGET
        while status:
            if status >= Status.EVENTS:
                handler, details = self.handlers[status]
                handler(self, run, *details)
            elif status == Status.NEEDS_WORKERS:
                self.start_workers()
            elif status == Status.FAILED:
                site, value, extent = slots[: Frame.EXTENT + 1]
                raise step_error(self.steps[slots[Frame.RECORD]][1], site - 1, value, extent)
            if should_stop is not None and should_stop():
                raise RunError("the run was asked to stop")
            status = self.advance(run, position)
            position = slots[_POSITION]

    def results(self, registers: Sequence[Any]) -> list[Any]:
        fresh, results = set(), []  # Plain loops, since a comprehension costs a call.
        for number in self.passed_to_host:
            fresh.add(id(registers[number]))
        for number, is_shared in self.artifact.results:
            results.append(unshared(registers, number, fresh) if is_shared else registers[number])
        return results

    def step_info(self, work: Workspace) -> StepInfo:
        """Of the kernel that ran last."""
        slots = work.slots
        number, step = self.steps[slots[Frame.RECORD]]
        shape, amounts = tuple(slots[slot] for slot in step.shape), (slots[step.operations], slots[step.traffic])
        return StepInfo(step.kernel, shape, tuple(step.origins), *amounts, self.part, number, step.key)

    # Memory

    def release(self, work: Workspace) -> None:
        work.last_run = self.runs = self.runs + 1
        if not work.last_run % RUNS_A_REVIEW:
            self._review(work)
        self.idle.append(work)

    def _review(self, work: Workspace) -> None:
        """Give back what recent runs did without: the excess of this workspace, and whole ones that lay idle."""
        slots = work.slots
        for number, block in enumerate(self.artifact.blocks):
            recent = slots[block.peak]
            work.touched[number] = most = max(work.touched[number], recent)
            slots[block.peak] = 0
            if most > 2 * recent and most - recent >= LEAST_SURPLUS:
                work.blocks[number], work.touched[number], slots[block.capacity] = None, 0, -1
        work.key = None  # The prologue notes its need again.
        for other in self.idle[:]:
            if other.last_run < self.runs - RUNS_A_REVIEW:
                try:
                    self.idle.remove(other)
                except ValueError:  # Another thread has just taken it.
                    continue

    @property
    def working_bytes(self) -> int:
        """What runs have touched of the memory that is kept for the next ones."""
        blocks = list(enumerate(self.artifact.blocks))
        return sum(max(work.touched[n], work.slots[block.peak]) for work in self.idle[:] for n, block in blocks)

    # Events

    def _on_check(self, run: Run, kind: str, message: list[str | int]) -> None:
        text = "".join(part if isinstance(part, str) else str(run.work.slots[part]) for part in message)
        if kind == "room":
            raise NeedsRoom(text, int(text.rpartition(" ")[2]))
        raise ShapeError(text) if kind == "required" else LimitError(text) if kind == "limit" else Mismatch(kind, text)

    def _on_reserve(self, run: Run, number: int) -> None:
        block, work = self.artifact.blocks[number], run.work
        work.slots[block.capacity], work.touched[number] = -1, 0
        try:
            work.slots[block.capacity] = self.grow(run, number, work.slots[block.need])
        except BaseException:
            work.slots[block.peak] = 0
            raise

    def _on_allocate(self, run: Run, port: list[Any]) -> None:
        run.registers[port[0]] = self._maker(run.work, Port(*port))()

    def _on_host(self, run: Run, number: int, arguments: list[int], ports: list[list[Any]]) -> None:
        (kind, label, _), start, registers = self.artifact.graphs[number], time.perf_counter(), run.registers
        given = []
        for register in arguments:
            given.append(registers[register])
        if self.has_own_memory and kind != "late":
            given = list(map(on_host, given))
        results = self.host_functions[number](given, run.should_stop, run.trace)
        for index, (register, dtype, shape, _) in enumerate(ports):
            registers[register] = value = row_major(results[index])
            if dtype is None:
                continue
            if not is_array(value) or (value.dtype, len(value.shape)) != (dtype_named(dtype), len(shape)):
                found = f"{value.dtype.name}{list(value.shape)}" if is_array(value) else type(value).__name__
                raise ShapeError(f"{label} gave {found} where the graph expects {dtype} with {len(shape)} axes")
            for axis, size in enumerate(value.shape):
                run.work.slots[shape[axis]] = size
        if run.trace is not None and kind in ("numpy", "source"):
            name, _, origin = label.partition(" (")
            work = StepInfo(f"Host {name}", (), (origin[:-1],) if origin else (), 0, 0)
            run.trace.append((work, start, time.perf_counter()))


def step_error(step: StepRecord, site: int, value: int, extent: int) -> RunError:
    label, axis = step.sites[site]
    if extent in (FAILED_ASSERTION, FAILED_ON_VALUE):
        return RunError(label if extent == FAILED_ASSERTION else f"{label} {value}")
    if extent < 0:
        return DivisionError(f"{label}: an integer was divided by zero")
    return index_error(value, axis, extent, f"{label}: ")
