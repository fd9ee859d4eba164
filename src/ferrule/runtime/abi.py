"""What generated code and Python agree on. Everything is in 64-bit words.

A compiled model is a *table* of instructions, which the native *runner* interprets. Each run has a *frame* of numbered
*slots*, which hold sizes and addresses. Operands are numbers of slots, so the table itself never changes.
"""

from __future__ import annotations

from enum import IntEnum

INSTRUCTION_WORDS = 5
MAX_THREADS = 256
# Further callers at one time work alone.
MAX_CALLERS = 62


class Opcode(IntEnum):
    """An instruction is an opcode and the operands a, b, c and d. Arithmetic saturates, and never fails."""

    END = 0
    MULTIPLY_ADD = 1  # a = b * c + d
    DIVIDE = 2  # a = b // c, or 0 if c is 0
    MIN = 3  # a = min(b, c)
    MAX = 4  # a = max(b, c)
    IF_ZERO = 5  # a = c if b == 0 else d
    READ = 6  # a = the int64 at the address b + c
    ADDRESS = 7  # a = the address of the array in register number b
    JUMP_IF_ZERO = 8  # If a is 0, go on at position b.
    YIELD = 9  # Unless a is 0, have Python handle event number b, and go on afterwards.
    KERNEL = 10  # Run the record at position a, on as many threads as it is worth.
    LAUNCH = 11  # Append to the log the slots that the b words from position a name. A GPU's driver runs the log.


class Status(IntEnum):
    """Why the runner returned. It can go on from `Frame.POSITION`. Event number n is `EVENTS + n`."""

    DONE, PAUSED, FAILED, NEEDS_WORKERS, EVENTS = range(5)


class Frame(IntEnum):
    """The first slots."""

    # What a kernel that failed reports: the number of its site plus one, the value, and the extent or -1.
    SITE, VALUE, EXTENT = range(3)
    TABLE, POOL, THREADS = range(3, 6)
    # The runner pauses once it has done about this many cycles of work. With 0 it times one kernel and pauses.
    BUDGET = 6
    POSITION, RECORD, STARTED, ENDED = range(7, 11)
    # The next free word of the log, and its end.
    LOG, LOG_END = range(11, 13)
    SLOTS = 16


class Record(IntEnum):
    """One step on the CPU. Its kernel is called as `kernel(record, frame, first unit, end unit, scratch)`.

    `KERNEL` is an address and the other words name slots. Among the arguments, a function is its address, a size is a
    slot, and a pointer is two slots: a base and a byte offset.
    """

    KERNEL, UNITS, COST, SCRATCH, SCRATCH_STRIDE, ARGUMENTS = range(6)


class Worker(IntEnum):
    """One thread of the pool. `JOB` is the address of the job that it watches."""

    JOB, ASLEEP, LOCK, POOL, NUMBER = range(5)
    SIZE = 16


class Job(IntEnum):
    """One caller's present step. Member 0 is the caller, and member m is worker `FIRST + (m - 1) * STEP`.

    From `RANGES` on, each thread has a word with its next task in the low half and its end in the high half.
    """

    RECORD, FRAME, TASKS, MEMBERS, FIRST, STEP = range(6)
    DONE = 16
    RANGES = 32
    RANGE_SIZE = 16
    SIZE = RANGES + RANGE_SIZE * MAX_THREADS


class Pool(IntEnum):
    """The state that threads share. What is written often has a cache line to itself."""

    ACQUIRE, RELEASE, YIELD, THREADS, CORES = range(5)
    # Unless it is 0, a worker returns when it wakes.
    IS_CLOSED = 5
    # A bit for each job that a caller holds.
    CALLERS = 16
    WORKERS = 32
    JOBS = WORKERS + Worker.SIZE * MAX_THREADS
    SIZE = JOBS + Job.SIZE * MAX_CALLERS


# What a failing kernel leaves in `Frame.EXTENT` if its site's label is the whole message, or if `Frame.VALUE` ends it.
# A division by zero leaves -1.
FAILED_ASSERTION, FAILED_ON_VALUE = -2, -3
