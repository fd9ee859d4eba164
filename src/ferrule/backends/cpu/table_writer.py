"""Compiling a plan's kernels, and writing its table of steps."""

from __future__ import annotations

import numpy as np
from numpy.lib.array_utils import byte_bounds
from numpy.lib.stride_tricks import as_strided

from ferrule.backends.cpu.codegen import Generator, Launch
from ferrule.backends.cpu.table import StepTable
from ferrule.backends.profile import step_info
from ferrule.ir import Size
from ferrule.llvm.target import Target
from ferrule.lower.memory import lifetimes
from ferrule.lower.steps import End, Kernel, Plan, Repeat
from ferrule.lower.views import Address, Buffer
from ferrule.runtime.scheduler import Frame, Record, Table


class _Writer:
    def __init__(self, plan: Plan) -> None:
        self.table = table = StepTable()
        self.numbers: dict[Size, int] = {}
        self.constants: dict[tuple[int, int], int] = {}
        self.size(0)
        arrays = [*plan.inputs, *(view.address.buffer for view in plan.outputs)]
        loops = [step.action for step in plan.steps if isinstance(step.action, Repeat)]
        cursors = [cursor for loop in loops for cursor, _, _ in loop.cursors]
        self.bases = {buffer: base for base, buffer in enumerate([*arrays, *cursors], Frame.ARRAYS)}
        table.arrays, table.bases = len(arrays), Frame.ARRAYS + len(self.bases)
        self.temporaries: dict[Buffer, int] = {}
        table.events = [
            (starts, self.temporaries.setdefault(buffer, len(self.temporaries)))
            for starts, buffer in lifetimes(plan.steps)
        ]
        table.temporaries = [self.size(buffer.count * buffer.dtype.itemsize) for buffer in self.temporaries]
        table.outputs = [(tuple(map(self.size, view.shape)), view.dtype) for view in plan.outputs]
        self.put(*[0] * Table.STEPS)

    def size(self, size: Size) -> int:
        if size not in self.numbers:
            self.numbers[size] = len(self.table.sizes)
            self.table.sizes.append(size)
        return self.numbers[size]

    def put(self, *sizes: Size, temporary: int = -1) -> None:
        self.table.words += [(s, 0, temporary) if isinstance(s, int) else (0, self.size(s), temporary) for s in sizes]

    def set(self, position: int, word: int) -> None:
        self.table.words[position] = (word, 0, -1)

    def function(self, key: str) -> None:
        self.table.functions.append((len(self.table.words), key))
        self.put(0)

    def pointer(self, address: Address) -> None:
        buffer, offset, table = address.buffer, address.offset * address.dtype.itemsize, self.table
        if (array := buffer.array) is not None:
            low, high = span = byte_bounds(array)
            if span not in self.constants:
                self.constants[span] = len(table.constants)
                corner = array[tuple(slice(-1, None) if step < 0 else slice(1) for step in array.strides)]
                table.constants.append(as_strided(np.reshape(corner, -1).view(np.uint8), (high - low,), (1,)))
            table.constant_uses.append((len(table.words) + 1, self.constants[span]))
            self.put(Frame.ABSOLUTE, offset + (array.ctypes.data - low))
        elif buffer.kind == "temporary":
            self.put(Frame.ARENA)
            self.put(offset, temporary=self.temporaries[buffer])
        else:
            self.put(self.bases[buffer], offset)

    def launch(self, launch: Launch) -> None:
        here = len(self.table.words)
        self.table.launches.append((here, self.size(launch.cost), self.size(launch.scratch_bytes)))
        self.table.sites[here] = launch.sites
        self.function(launch.function)
        self.put(launch.units, 0, 0)
        for argument in launch.arguments:
            if isinstance(argument, Address):
                self.pointer(argument)
            elif isinstance(argument, str):
                self.function(argument)
            else:
                self.put(argument)


def write_table(plan: Plan, target: Target) -> StepTable:
    writer, generator = _Writer(plan), Generator(target)
    words = writer.table.words
    loop = 0
    for step in plan.steps:
        here, action = len(words), step.action
        if isinstance(action, End):
            writer.put(0, 0, 0, loop - here)
            writer.set(loop + Record.ARGUMENTS, len(words) - loop)
            continue
        if isinstance(action, Kernel):
            writer.launch(generator.launch(action))
            writer.table.work.append(step_info(action, step))
        else:
            loop = here
            writer.put(0, action.trips, len(action.cursors), 0, 0)
            for cursor, start, stride in action.cursors:
                writer.put(writer.bases[cursor])
                writer.pointer(start)
                writer.put(stride * cursor.dtype.itemsize)
        writer.set(here + Record.NEXT, len(words) - here)
    writer.put(0, 0, 0, 0)
    return writer.table
