"""The runner: native code that interprets a table. `runtime.abi` defines the instructions."""

from __future__ import annotations

import struct
from functools import cache

from ferrule.codegen.scheduler import TASK_CYCLES, Caller, call_kernel, worker
from ferrule.ir.types import INT64
from ferrule.llvm import jit
from ferrule.llvm.builder import Builder, Index, Pointer, Value
from ferrule.llvm.target import Target
from ferrule.runtime.abi import INSTRUCTION_WORDS, Frame, Opcode, Record, Status
from ferrule.runtime.image import Image

LARGEST = (1 << 63) - 1
# What a step or a trip of a loop counts for against the budget, apart from its work. A launch takes longer.
STEP_CYCLES, LAUNCH_CYCLES = 100, 10_000
# The words at which a tuple's items start, and at which an array has the address of its elements.
TUPLE_ITEMS, ARRAY_DATA = (kind.__basicsize__ // struct.calcsize("P") for kind in (tuple, object))


def saturating_product(f: Builder, a: Value, b: Value) -> Value:
    f.declarations["declare {i64, i1} @llvm.smul.with.overflow.i64(i64, i64)"] = None
    pair = f.name(f"call {{i64, i1}} @llvm.smul.with.overflow.i64({a}, {b})")
    exact, overflows = f.field(pair, 0), f.field(pair, 1)
    return f.select(overflows, ((a ^ b) >> 63) ^ LARGEST, exact)


def _floor_quotient(f: Builder, a: Value, b: Value) -> Value:
    # The processor would trap on a divisor of 0, and on the lowest number over -1.
    a, divisor = f.greatest(a, -LARGEST), f.select(b.equals(0), 1, b)
    quotient = a.binary("sdiv", divisor)
    rounds_up = (quotient * divisor).differs(a) & ((a ^ divisor) < 0)
    return f.select(b.equals(0), 0, quotient - rounds_up.to(INT64))


class _Runner:
    def __init__(self, target: Target) -> None:
        self.f = f = Builder(target, 3)
        self.frame, self.registers = f.pointer(f.arguments[0], INT64), f.pointer(f.arguments[2], INT64)
        self.table = f.pointer(self.frame[Frame.TABLE], INT64)
        self.position, self.status = f.variable(f.arguments[1]), f.variable(int(Status.PAUSED))
        self.budget, self.caller = f.variable(self.frame[Frame.BUDGET]), Caller(f, self.frame)
        self.loop = ""

    def text(self) -> str:
        f, frame = self.f, self.frame
        frame[Frame.SITE] = 0
        with f.forever() as self.loop:
            instruction = self.table + self.position.value
            self.position.value += INSTRUCTION_WORDS
            for opcode in f.cases(instruction[0], list(Opcode)):
                self.interpret(opcode, instruction)
        with f.when(frame[Frame.BUDGET].equals(0)):
            frame[Frame.ENDED] = self.clock()
        self.caller.leave()
        frame[Frame.POSITION] = self.position.value
        f.finish(self.status.value, f.constant(True, bool))
        return f.text()

    def clock(self) -> Value:
        return self.f.call("llvm.readcyclecounter", (INT64, 1))

    def stop(self, status: Index, condition: Value) -> None:
        self.status.value = status
        self.f.leave(self.loop, condition)

    def spend(self, cycles: Index) -> None:
        self.budget.value -= cycles
        self.stop(int(Status.PAUSED), self.budget.value < 0)

    def interpret(self, opcode: Opcode, words: Pointer) -> None:
        f, frame = self.f, self.frame

        def slot(number: int) -> Value:
            return frame[words[number]]

        match opcode:
            case Opcode.END:
                self.stop(int(Status.DONE), f.constant(True, bool))
            case Opcode.MULTIPLY_ADD:
                frame[words[1]] = f.intrinsic("sadd.sat", saturating_product(f, slot(2), slot(3)), slot(4))
            case Opcode.DIVIDE:
                frame[words[1]] = _floor_quotient(f, slot(2), slot(3))
            case Opcode.MIN:
                frame[words[1]] = f.least(slot(2), slot(3))
            case Opcode.MAX:
                frame[words[1]] = f.greatest(slot(2), slot(3))
            case Opcode.IF_ZERO:
                frame[words[1]] = f.select(slot(2).equals(0), slot(3), slot(4))
            case Opcode.READ:
                frame[words[1]] = f.pointer(slot(2) + slot(3), INT64).load()
            case Opcode.ADDRESS:
                # Asking Python for an array's address takes longer than a small model's whole run.
                array = f.pointer(self.registers[words[2] + TUPLE_ITEMS], INT64)
                frame[words[1]] = array[ARRAY_DATA]
            case Opcode.JUMP_IF_ZERO:
                with f.when(slot(1).equals(0)):
                    self.position.value = words[2]
                    self.spend(STEP_CYCLES)
            case Opcode.YIELD:
                self.stop(words[2] + int(Status.EVENTS), slot(1).differs(0))
            case Opcode.KERNEL:
                self.kernel(words[1])
            case Opcode.LAUNCH:
                self.launch(words[1], words[2])

    def again(self, status: Status, condition: Value) -> None:
        """If `condition` holds, return so that this instruction comes first when the run goes on."""
        with self.f.when(condition, rarely=True):
            self.position.value -= INSTRUCTION_WORDS
            self.stop(int(status), condition)

    def kernel(self, position: Value) -> None:
        f, frame, record = self.f, self.frame, self.table + position
        units = frame[record[Record.UNITS]]
        with f.when(units > 0):
            cycles = f.least(f.greatest(saturating_product(f, units, frame[record[Record.COST]]), 0), 1 << 48)
            is_shared = f.variable(0)
            with f.when(frame[Frame.BUDGET].equals(0)):
                frame[Frame.STARTED] = self.clock()
            with f.when((cycles >= 2 * TASK_CYCLES) & (units > 1) & (frame[Frame.THREADS] > 1)):
                self.again(Status.NEEDS_WORKERS, self.caller.join())
                is_shared.value = self.caller.share(record, units, cycles)
            with f.when(is_shared.value.equals(0)):
                call_kernel(record, frame, 0, units, 0)
            self.budget.value -= cycles + STEP_CYCLES
            has_failed = frame[Frame.SITE].differs(0)
            with f.when(is_last := has_failed | (self.budget.value < 0), rarely=True):
                frame[Frame.RECORD] = position
                self.stop(f.select(has_failed, int(Status.FAILED), int(Status.PAUSED)), is_last)

    def launch(self, position: Value, count: Value) -> None:
        f, frame = self.f, self.frame
        log = f.pointer(frame[Frame.LOG], INT64)
        self.again(Status.PAUSED, (log + count).address() > frame[Frame.LOG_END])
        with f.loop(0, count) as number:
            log[number] = frame[self.table[position + number]]
        frame[Frame.LOG], frame[Frame.RECORD] = (log + count).address(), position
        self.spend(LAUNCH_CYCLES)


def runner(target: Target) -> str:
    """`main(frame, position, tuple of registers)`, which returns a `Status`."""
    return _Runner(target).text()


@cache
def scheduler_image(target: Target) -> Image:
    with jit.Batch(target) as batch:
        batch.add(runner(target))
        batch.add(worker(target))
        return batch.image()
