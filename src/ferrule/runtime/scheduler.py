"""The native code that walks a table of steps and shares each step among threads.

A step is cut into tasks, and each thread is dealt an even run of them, so that it meets the same data from step to
step. One that runs out steals from the far end of the others'. The caller works too, and waits for finished tasks,
never for threads: a worker that is asleep or has lost its core costs only its share.

Everything here is in 64-bit words.
"""

from __future__ import annotations

import ctypes
import struct
from enum import IntEnum

import numpy as np

from ferrule.ir.types import INT32, INT64
from ferrule.llvm.builder import Builder, Index, Pointer, Value
from ferrule.llvm.target import Target


class Table(IntEnum):
    """The header of a table of steps."""

    POOL, THREADS, ARRAYS, SCRATCH, SCRATCH_STRIDE, STEPS = range(6)


class Record(IntEnum):
    """One step. Its kernel is called as `kernel(record, frame, first unit, end unit, scratch)`.

    A pointer among the arguments is two words: which base of the frame, and a byte offset. `NEXT` is the distance to
    the next record, and 0 ends the table. A record with no kernel repeats those after it `UNITS` times: its arguments
    are the distance to the record after the loop, then `TASKS` cursors of (base to set, pointer, bytes a trip).
    """

    KERNEL, UNITS, TASKS, NEXT, ARGUMENTS = range(5)


class Frame(IntEnum):
    """The start of an arena: what a failed check reports, then base addresses: 0, the arena, arrays and cursors."""

    SITE, VALUE, EXTENT, ABSOLUTE, ARENA, ARRAYS = range(6)


class Pool(IntEnum):
    """The state that threads share. What is written often has a cache line to itself."""

    ACQUIRE, RELEASE, YIELD = range(3)
    BUSY = 16
    RECORD, FRAME, SCRATCH, SCRATCH_STRIDE, THREADS = range(32, 37)
    DONE = 48
    SEATS = 64


class WorkerSlot(IntEnum):
    """One thread's part of the pool. `RANGE` holds its next task in the low half, and its end in the high half."""

    RANGE, ASLEEP, LOCK, POOL = 0, 8, 9, 10
    SIZE = 16


# A pause is 10 to 50 ns, so a worker stays awake for about 100 microseconds.
SPINS = 5000
SPINS_PER_YIELD = 256
_LOW = (1 << 32) - 1
_WORD = struct.calcsize("P")


def _pause(f: Builder, pool: Pointer, spins: Value) -> None:
    if f.target.is_x86:
        f.call("llvm.x86.sse2.pause", None)
    elif f.target.is_arm:
        f.call("llvm.aarch64.isb", None, f.constant(15, INT32))
    with f.when((spins % SPINS_PER_YIELD).equals(SPINS_PER_YIELD - 1)):
        f.call_address(pool[Pool.YIELD])


def _seat(pool: Pointer, thread: Index) -> Pointer:
    return pool + (thread * int(WorkerSlot.SIZE) + int(Pool.SEATS))


def _has_tasks(word: Value) -> Value:
    return (word & _LOW) < (word >> 32)


def _work(f: Builder, pool: Pointer, thread: Index) -> None:
    """Run tasks until none is left. The job is read only while a task of it is held, so it cannot change meanwhile."""
    finished, distance, victim = f.variable(0), f.variable(0), f.variable(thread)
    with f.forever() as loop:
        place = _seat(pool, victim.value) + WorkerSlot.RANGE
        word, own = place.load_atomic(), distance.value.equals(0)
        available = _has_tasks(word)
        with f.when(available), f.when(place.swap_if(word, f.select(own, word + 1, word - (1 << 32)))):
            task = f.select(own, word & _LOW, (word >> 32) - 1)
            record = f.pointer(pool[Pool.RECORD], INT64)
            units, tasks = record[Record.UNITS], record[Record.TASKS]
            scratch = pool[Pool.SCRATCH] + pool[Pool.SCRATCH_STRIDE] * thread
            first, end = task * units // tasks, (task + 1) * units // tasks
            f.call_address(record[Record.KERNEL], record, pool[Pool.FRAME], first, end, scratch)
            finished.value += 1
        with f.when(~available):
            if not isinstance(thread, int):  # A worker that holds nothing may be looking at a job that is not for it.
                f.leave(loop, finished.value.equals(0))
            distance.value += 1
            f.leave(loop, distance.value >= pool[Pool.THREADS])
            victim.value = (victim.value + 1) % pool[Pool.THREADS]
    with f.when(finished.value > 0):
        (pool + Pool.DONE).update_atomic("add", finished.value)


def worker(target: Target) -> str:
    """`main(seat)`, which never returns."""
    f = Builder(target, 1)
    seat = f.pointer(f.arguments[0], INT64)
    pool = f.pointer(seat[WorkerSlot.POOL], INT64)
    thread = (seat.address() - _seat(pool, 0).address()) // (8 * WorkerSlot.SIZE)
    spins = f.variable(0)
    with f.forever():
        with f.when(_has_tasks((seat + WorkerSlot.RANGE).load_atomic())):
            _work(f, pool, thread)
            spins.value = 0
        _pause(f, pool, spins.value)
        spins.value += 1
        with f.when(spins.value > SPINS):
            (seat + WorkerSlot.ASLEEP).update_atomic("xchg", 1)
            # Whoever clears the flag decides: if a caller did, it has released the lock, which must be taken again.
            must_wait = f.variable(1)
            with f.when(_has_tasks((seat + WorkerSlot.RANGE).load_atomic())):
                must_wait.value = 1 - (seat + WorkerSlot.ASLEEP).update_atomic("xchg", 0)
            with f.when(must_wait.value.equals(1)):
                f.call_address(pool[Pool.ACQUIRE], seat[WorkerSlot.LOCK], 1)
            spins.value = 0
    return f.text()


def _share(f: Builder, table: Pointer, pool: Pointer, record: Pointer, frame: Pointer, scratch: Value) -> None:
    tasks = record[Record.TASKS]
    threads = f.least(table[Table.THREADS], tasks)
    pool[Pool.RECORD], pool[Pool.FRAME], pool[Pool.THREADS] = record.address(), frame.address(), threads
    pool[Pool.SCRATCH], pool[Pool.SCRATCH_STRIDE] = scratch, table[Table.SCRATCH_STRIDE]
    pool[Pool.DONE] = 0
    with f.loop(0, threads) as thread:
        seat = _seat(pool, thread)
        (seat + WorkerSlot.RANGE).update_atomic(
            "xchg", tasks * thread // threads | (tasks * (thread + 1) // threads) << 32
        )
        asleep = seat + WorkerSlot.ASLEEP
        with f.when(asleep.load_atomic().equals(1)), f.when(asleep.update_atomic("xchg", 0).equals(1)):
            f.call_address(pool[Pool.RELEASE], seat[WorkerSlot.LOCK])
    _work(f, pool, 0)
    spins = f.variable(0)
    with f.forever() as waiting:
        f.leave(waiting, (pool + Pool.DONE).load_atomic().equals(tasks))
        _pause(f, pool, spins.value)
        spins.value += 1


def _repeat(f: Builder, record: Pointer, frame: Pointer, trip: Value) -> None:
    with f.loop(0, record[Record.TASKS]) as number:
        cursor = record + (number * 4 + (Record.ARGUMENTS + 1))
        frame[cursor[0]] = frame[cursor[1]] + cursor[2] + cursor[3] * trip


def runner(target: Target) -> str:
    """`main(table, arena, tuple of arrays)`. Returns 0, or the position of the record whose check failed."""
    f = Builder(target, 3)
    table, frame, arrays = (f.pointer(argument, INT64) for argument in f.arguments)
    frame[Frame.SITE], frame[Frame.ABSOLUTE], frame[Frame.ARENA] = 0, 0, frame.address()
    with f.loop(0, table[Table.ARRAYS]) as number:
        # Asking Python for an array's address takes longer than a small model's whole run.
        array = f.pointer(arrays[number + tuple.__basicsize__ // _WORD], INT64)
        frame[number + int(Frame.ARRAYS)] = array[object.__basicsize__ // _WORD]
    pool, scratch = f.pointer(table[Table.POOL], INT64), frame.address() + table[Table.SCRATCH]
    position, trip = f.variable(int(Table.STEPS)), f.variable(0)
    with f.forever() as steps:
        here = position.value
        record = table + here
        f.leave(steps, record[Record.NEXT].equals(0))
        position.value = here + record[Record.NEXT]
        kernel, units = record[Record.KERNEL], record[Record.UNITS]
        with f.when(kernel.equals(0) & (record[Record.NEXT] > 0)):
            _repeat(f, record, frame, trip.value)
            more = trip.value < units
            position.value = f.select(more, position.value, here + record[Record.ARGUMENTS])
            trip.value = f.select(more, trip.value + 1, 0)
        with f.when(kernel.differs(0) & (units > 0)):
            shared = f.variable(0)
            # A caller that finds the pool busy works alone: the other cores are in use anyway.
            with f.when(record[Record.TASKS] > 1), f.when((pool + Pool.BUSY).swap_if(0, 1)):
                _share(f, table, pool, record, frame, scratch)
                (pool + Pool.BUSY).update_atomic("xchg", 0)
                shared.value = 1
            with f.when(shared.value.equals(0)):
                f.call_address(kernel, record, frame, 0, units, scratch)
            f.finish(here, frame[Frame.SITE].differs(0))
    return f.text()


def check_object_layout() -> bool:
    """Whether tuples and arrays keep their contents where `runner` reads them."""
    array = np.zeros(1)
    holder = (array,)
    item = ctypes.c_size_t.from_address(id(holder) + tuple.__basicsize__).value
    return item == id(array) and ctypes.c_size_t.from_address(item + object.__basicsize__).value == array.ctypes.data
