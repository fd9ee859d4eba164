"""A plan and its code as a table of launches. It holds no address or handle, so that another process can use it."""

from __future__ import annotations

from dataclasses import dataclass, field
from typing import Literal, TypeAlias

import numpy as np
from numpy.lib.array_utils import byte_bounds
from numpy.lib.stride_tricks import as_strided

from ferrule.backends.device import StepInfo
from ferrule.backends.gpu.codegen import Generator, Launch
from ferrule.backends.gpu.driver import Code
from ferrule.backends.gpu.emitter import REPORT
from ferrule.backends.profile import step_info
from ferrule.ir import Array, DType, Shape, Size
from ferrule.lower.formula import ErrorSite
from ferrule.lower.memory import lifetimes
from ferrule.lower.steps import Kernel, Plan, Repeat
from ferrule.lower.views import Address, Buffer

Kind: TypeAlias = Literal["input", "output", "constant", "temporary", "cursor", "report"]


@dataclass(frozen=True)
class Place:
    """Some bytes past the start of a buffer, which is numbered among those of its kind."""

    kind: Kind
    number: int
    offset: Size


@dataclass(frozen=True)
class Entry:
    code: Code
    groups: Size
    arguments: tuple[Place | Size, ...]
    work: StepInfo
    key: str


@dataclass(frozen=True)
class Loop:
    """On trip `t` each numbered cursor points `t` strides, in bytes, past its start."""

    trips: Size
    cursors: tuple[tuple[int, Place, Size], ...]
    body: list[Entry]


@dataclass
class LaunchTable:
    inputs: int
    outputs: list[tuple[Shape, DType]]
    steps: list[Entry | Loop] = field(default_factory=list)
    # As bytes.
    constants: list[Array] = field(default_factory=list)
    temporaries: list[Size] = field(default_factory=list)
    events: list[tuple[bool, int]] = field(default_factory=list)
    # For each launch that can fail, in order.
    reports: list[list[ErrorSite]] = field(default_factory=list)
    limited: set[Size] = field(default_factory=set)

    def entries(self) -> list[Entry]:
        return [entry for step in self.steps for entry in (step.body if isinstance(step, Loop) else [step])]


class _Writer:
    def __init__(self, plan: Plan) -> None:
        self.table = table = LaunchTable(len(plan.inputs), [(view.shape, view.dtype) for view in plan.outputs])
        self.numbers = {buffer: number for number, buffer in enumerate(plan.inputs)}
        self.numbers |= {view.address.buffer: number for number, view in enumerate(plan.outputs)}
        self.spans: dict[tuple[int, int], int] = {}
        for starts, buffer in lifetimes(plan.steps):
            if starts:
                self.numbers[buffer] = len(table.temporaries)
                table.temporaries.append(buffer.count * buffer.dtype.itemsize)
            table.events.append((starts, self.numbers[buffer]))

    def number(self, buffer: Buffer) -> int:
        return self.numbers.setdefault(buffer, len(self.numbers))

    def place(self, address: Address) -> Place:
        buffer, offset = address.buffer, address.offset * address.dtype.itemsize
        if address == REPORT:
            return Place("report", len(self.table.reports), 0)
        if (array := buffer.array) is None:
            return Place(buffer.kind, self.number(buffer), offset)
        low, high = byte_bounds(array)
        if (low, high) not in self.spans:
            self.spans[low, high] = len(self.table.constants)
            lowest = np.flip(array, tuple(axis for axis, step in enumerate(array.strides) if step < 0))
            first = as_strided(lowest, (1,), (array.itemsize,))
            self.table.constants.append(as_strided(first.view(np.uint8), (high - low,), (1,)))
        return Place("constant", self.spans[low, high], offset + (array.ctypes.data - low))

    def entry(self, launch: Launch, work: StepInfo) -> Entry:
        arguments = tuple(self.place(each) if isinstance(each, Address) else each for each in launch.arguments)
        if REPORT in launch.arguments:
            self.table.reports.append(launch.sites)
        self.table.limited.update(launch.limited)
        return Entry(launch.code, launch.groups, arguments, work, launch.key)

    def loop(self, repeat: Repeat) -> Loop:
        cursors = [(self.number(c), self.place(start), step * c.dtype.itemsize) for c, start, step in repeat.cursors]
        return Loop(repeat.trips, tuple(cursors), [])


def write_table(plan: Plan, generator: Generator) -> LaunchTable:
    launches = {step: generator.launch(step.action) for step in plan.steps if isinstance(step.action, Kernel)}
    for step, launch in launches.items():
        step.buffers.extend(launch.scratch)
    writer, loop = _Writer(plan), None
    for step in plan.steps:
        if isinstance(step.action, Kernel):
            entry = writer.entry(launches[step], step_info(step.action, step))
            (loop.body if loop else writer.table.steps).append(entry)
        elif isinstance(step.action, Repeat):
            writer.table.steps.append(loop := writer.loop(step.action))
        else:
            loop = None
    return writer.table
