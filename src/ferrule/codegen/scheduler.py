"""The native code that shares a step among threads. `runtime.abi` has the layout of what they share.

A step is cut into tasks, and each thread is dealt an even run of them, so that it meets the same data from step to
step. One that runs out steals from the far end of the others'. The caller works too, and waits for finished tasks,
never for threads: a worker that is asleep or has lost its core costs only its share.

Callers count among the pool's threads, and at each step the remaining workers are divided evenly among them.
"""

from __future__ import annotations

from ferrule.ir.types import INT32, INT64
from ferrule.llvm.builder import Builder, Index, Pointer, Value, Variable
from ferrule.llvm.target import Target
from ferrule.runtime.abi import MAX_CALLERS, Frame, Job, Pool, Record, Worker

# Handing work to another core costs about a microsecond, so a task should be several times that, in cycles.
TASK_CYCLES = 6000
TASKS_PER_THREAD = 16
# A pause is 10 to 50 ns, so a worker stays awake for about 100 microseconds.
SPINS = 5000
SPINS_PER_YIELD = 256
_LOW = (1 << 32) - 1


def _pause(f: Builder, pool: Pointer, spins: Value) -> None:
    if f.target.is_x86:
        f.call("llvm.x86.sse2.pause", None)
    elif f.target.is_arm:
        f.call("llvm.aarch64.isb", None, f.constant(15, INT32))
    with f.when((spins % SPINS_PER_YIELD).equals(SPINS_PER_YIELD - 1)):
        f.call_address(pool[Pool.YIELD])


def _range(job: Pointer, thread: Index) -> Pointer:
    return job + (thread * int(Job.RANGE_SIZE) + int(Job.RANGES))


def _thread_of(job: Pointer, member: Value) -> Value:
    return job.builder.select(member.equals(0), 0, job[Job.FIRST] + (member - 1) * job[Job.STEP])


def _has_tasks(word: Value) -> Value:
    return (word & _LOW) < (word >> 32)


def call_kernel(record: Pointer, frame: Pointer, first: Index, end: Index, member: Index) -> None:
    scratch = frame[record[Record.SCRATCH]] + frame[record[Record.SCRATCH_STRIDE]] * member
    record.builder.call_address(record[Record.KERNEL], record, frame, first, end, scratch)


def _work(f: Builder, job: Pointer, thread: Index) -> None:
    """Run tasks until none is left. The job is read only while a task of it is held, so it cannot change meanwhile."""
    finished, distance, victim, member = f.variable(0), f.variable(0), f.variable(thread), f.variable(0)
    with f.forever() as loop:
        place = _range(job, victim.value)
        word, own = place.load_atomic(), distance.value.equals(0)
        available = _has_tasks(word)
        with f.when(available), f.when(place.swap_if(word, f.select(own, word + 1, word - (1 << 32)))):
            if not isinstance(thread, int):
                with f.when(finished.value.equals(0)):
                    member.value = (thread - job[Job.FIRST]) // job[Job.STEP] + 1
            task = f.select(own, word & _LOW, (word >> 32) - 1)
            record, frame = f.pointer(job[Job.RECORD], INT64), f.pointer(job[Job.FRAME], INT64)
            units, tasks = frame[record[Record.UNITS]], job[Job.TASKS]
            call_kernel(record, frame, task * units // tasks, (task + 1) * units // tasks, member.value)
            finished.value += 1
        with f.when(~available):
            if not isinstance(thread, int):  # A worker that holds nothing may be looking at a job that is not for it.
                f.leave(loop, finished.value.equals(0))
            distance.value += 1
            f.leave(loop, distance.value >= job[Job.MEMBERS])
            victim.value = _thread_of(job, (member.value + distance.value) % job[Job.MEMBERS])
    with f.when(finished.value > 0):
        (job + Job.DONE).update_atomic("add", finished.value)


def worker(target: Target) -> str:
    """`main(worker)`, which returns only once the pool is closed."""
    f = Builder(target, 1)
    own = f.pointer(f.arguments[0], INT64)
    pool, thread, spins = f.pointer(own[Worker.POOL], INT64), own[Worker.NUMBER], f.variable(0)

    def watched() -> Pointer:
        return f.pointer((own + Worker.JOB).load_atomic(), INT64)

    with f.forever():
        with f.when(_has_tasks(_range(job := watched(), thread).load_atomic())):
            _work(f, job, thread)
            spins.value = 0
        _pause(f, pool, spins.value)
        spins.value += 1
        with f.when(spins.value > SPINS):
            (own + Worker.ASLEEP).update_atomic("xchg", 1)
            # Whoever clears the flag decides: if a caller did, it has released the lock, which must be taken again.
            must_wait = f.variable(1)
            with f.when(_has_tasks(_range(watched(), thread).load_atomic())):
                must_wait.value = 1 - (own + Worker.ASLEEP).update_atomic("xchg", 0)
            with f.when(must_wait.value.equals(1)):
                f.call_address(pool[Pool.ACQUIRE], own[Worker.LOCK], 1)
                f.finish(0, (pool + Pool.IS_CLOSED).load_atomic().differs(0))
            spins.value = 0
    return f.text()


class Caller:
    """The runner's side of the pool. It holds a job from the first step that is worth sharing until it returns."""

    def __init__(self, f: Builder, frame: Pointer) -> None:
        self.f, self.frame, self.pool = f, frame, f.pointer(frame[Frame.POOL], INT64)
        # Its bit among the pool's callers, or 0.
        self.bit: Variable = f.variable(0)

    def _count(self, bits: Value) -> Value:
        return self.f.intrinsic("ctpop", bits)

    def join(self) -> Value:
        """Take a job if one is free, and return whether the pool should have more threads."""
        f, pool, callers = self.f, self.pool, self.pool + Pool.CALLERS
        with f.forever() as loop:
            f.leave(loop, self.bit.value.differs(0))
            taken = callers.load_atomic()
            free = ~taken & (taken + 1)
            f.leave(loop, free >= 1 << MAX_CALLERS)
            with f.when(callers.swap_if(taken, taken | free)):
                self.bit.value = free
        threads = self.frame[Frame.THREADS]
        wanted = f.least(threads * self._count(callers.load_atomic()), pool[Pool.CORES])
        return pool[Pool.THREADS] < f.greatest(wanted, threads)

    def leave(self) -> None:
        with self.f.when(self.bit.value.differs(0)):
            (self.pool + Pool.CALLERS).update_atomic("add", -self.bit.value)

    def share(self, record: Pointer, units: Value, cycles: Value) -> Value:
        """Run a step with this caller's part of the workers. Returns 0, having done nothing, if it has none."""
        f, pool, bit = self.f, self.pool, self.bit.value
        is_done, taken = f.variable(0), (pool + Pool.CALLERS).load_atomic()
        callers, rank = f.greatest(self._count(taken), 1), self._count(taken & (bit - 1))
        members = f.least(1 + f.greatest(pool[Pool.THREADS] - 1 - rank, 0) // callers, self.frame[Frame.THREADS])
        with f.when(bit.differs(0) & (members > 1)):
            tasks = f.least(cycles // TASK_CYCLES, members * TASKS_PER_THREAD)
            tasks = f.least(f.select(tasks > members, tasks - tasks % members, tasks), units)
            job = pool + (self._count(bit - 1) * int(Job.SIZE) + int(Pool.JOBS))
            job[Job.RECORD], job[Job.FRAME], job[Job.TASKS] = record.address(), self.frame.address(), tasks
            job[Job.MEMBERS], job[Job.FIRST], job[Job.STEP] = (members := f.least(members, tasks)), rank + 1, callers
            job[Job.DONE] = 0
            with f.loop(0, members) as member:
                thread = _thread_of(job, member)
                dealt = tasks * member // members | (tasks * (member + 1) // members) << 32
                _range(job, thread).update_atomic("xchg", dealt)
                with f.when(member > 0):
                    self._wake(pool + (thread * int(Worker.SIZE) + int(Pool.WORKERS)), job)
            _work(f, job, 0)
            spins = f.variable(0)
            with f.forever() as waiting:
                f.leave(waiting, (job + Job.DONE).load_atomic().equals(tasks))
                _pause(f, pool, spins.value)
                spins.value += 1
            is_done.value = 1
        return is_done.value

    def _wake(self, worker: Pointer, job: Pointer) -> None:
        f, asleep = self.f, worker + Worker.ASLEEP
        with f.when((worker + Worker.JOB).load_atomic().differs(job.address())):
            (worker + Worker.JOB).update_atomic("xchg", job.address())
        with f.when(asleep.load_atomic().equals(1)), f.when(asleep.update_atomic("xchg", 0).equals(1)):
            f.call_address(self.pool[Pool.RELEASE], worker[Worker.LOCK])
