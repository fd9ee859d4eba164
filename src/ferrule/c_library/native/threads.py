"""A handle's pool, as in `runtime.pool`, on POSIX threads and semaphores."""

from __future__ import annotations

from ferrule.c_library.layout import Model
from ferrule.c_library.native.handle import OPEN_FLAGS, THREAD_WORDS, Context, Handle
from ferrule.ir.types import UINT8
from ferrule.llvm.module import Module
from ferrule.runtime.abi import MAX_THREADS, Frame, Pool, Worker

_SIG_SETMASK = 2
# Of a `sigset_t` and of a `cpu_set_t`.
_SET_WORDS = 16
_THREAD = THREAD_WORDS - 1
_TEXT_WORDS = 16
_SIBLINGS = "/sys/devices/system/cpu/cpu%lld/topology/thread_siblings_list"


def emit_threads(context: Context) -> None:
    # Returns 1 if the thread has started. It blocks signals, so that they reach the program's own threads.
    with context.module.function("start_thread", 3) as f:
        place, function, argument = f.arguments
        f.libc("sigfillset", every := f.local(_SET_WORDS))
        f.libc("pthread_sigmask", _SIG_SETMASK, every, before := f.local(_SET_WORDS))
        refusal = f.libc("pthread_create", place, 0, function, argument, returns_int=True)
        f.libc("pthread_sigmask", _SIG_SETMASK, before, 0)
        f.give(f.select(refusal.equals(0), 1, 0))

    _emit_thread_count(context.module)

    # If the system refuses a thread, the pool has fewer.
    with context.module.function("start_workers", 2) as f:
        handle, threads = Handle(context, f), f.arguments[1]
        pool, entry = handle.pool, f.symbol("scheduler").address() + context.artifact.scheduler.entries[1]
        for word, name in ((Pool.ACQUIRE, "sem_wait"), (Pool.RELEASE, "sem_post"), (Pool.YIELD, "sched_yield")):
            pool[word] = f.libc_address(name)
        pool[Pool.THREADS], handle.words[Model.PROCESS] = 1, f.libc("getpid", returns_int=True)
        with f.loop(1, threads):
            number = pool[Pool.THREADS]
            worker = pool + (number * int(Worker.SIZE) + int(Pool.WORKERS))
            f.libc("sem_init", own := handle.part("threads") + number * THREAD_WORDS, 0, 0)
            worker[Worker.JOB], worker[Worker.POOL] = (pool + Pool.JOBS).address(), pool.address()
            worker[Worker.LOCK], worker[Worker.NUMBER] = own.address(), number
            pool[Pool.THREADS] = number + f.own("start_thread", own + _THREAD, entry, worker)
        handle.frame[Frame.THREADS] = pool[Pool.CORES] = pool[Pool.THREADS]
        handle.frame[Frame.POOL] = pool.address()

    # A forked child has none of the workers.
    with context.module.function("stop_workers", 1) as f:
        handle = Handle(context, f)
        f.finish(0, f.libc("getpid", returns_int=True).differs(handle.words[Model.PROCESS]))
        (handle.pool + Pool.IS_CLOSED).update_atomic("xchg", 1)
        with f.loop(1, handle.pool[Pool.THREADS]) as number:
            f.libc("sem_post", own := handle.part("threads") + number * THREAD_WORDS)
            f.libc("pthread_join", own[_THREAD], 0)
            f.libc("sem_destroy", own)


def _emit_thread_count(module: Module) -> None:
    # `read_numbers(path, two words)` gives how many of them start the file.
    with module.function("read_numbers", 2) as f:
        (name, place), text = f.arguments, f.local(_TEXT_WORDS)
        file = f.libc("open", name, OPEN_FLAGS, returns_int=True, fixed=2)
        f.finish(0, file < 0)
        text.of(UINT8)[f.greatest(f.libc("read", file, text, 8 * _TEXT_WORDS - 1), 0)] = 0
        f.libc("close", file)
        f.give(f.libc("sscanf", text, "%lld %lld", place, place + 8, returns_int=True, fixed=2))

    # As `runtime.system.usable_cores`, but of quotas it knows only a container's own.
    with module.function("thread_count", 1) as f:
        (asked,), allowed, cores, count = f.arguments, f.local(_SET_WORDS), f.local(_SET_WORDS), f.variable(0)
        path, numbers = f.local(_TEXT_WORDS), f.local(2)
        f.finish(f.least(asked, MAX_THREADS), asked > 0)
        f.finish(1, f.libc("sched_getaffinity", 0, 8 * _SET_WORDS, allowed, returns_int=True).differs(0))
        f.libc("memset", cores, 0, 8 * _SET_WORDS)
        with f.loop(0, 64 * _SET_WORDS) as number, f.when((allowed[number // 64] >> number % 64 & 1).equals(1)):
            f.libc("snprintf", path, 8 * _TEXT_WORDS, _SIBLINGS, number, fixed=3)
            is_known = f.own("read_numbers", path, numbers) > 0
            first = f.select(is_known, numbers[0], number) % (64 * _SET_WORDS)
            cores[first // 64] |= f.constant(1) << first % 64
        with f.loop(0, _SET_WORDS) as word:
            count.value += f.intrinsic("ctpop", cores[word])
        with f.when(f.own("read_numbers", "/sys/fs/cgroup/cpu.max", numbers).equals(2)):
            quota, period = numbers[0], f.greatest(numbers[1], 1)
            count.value = f.least(count.value, (quota + period - 1) // period)
        f.give(f.greatest(f.least(count.value, MAX_THREADS), 1))
