"""Threads that a signal cannot leave waiting for good.

`threading.Condition` takes and gives back its lock inside Python methods, and Ctrl-C can land between the two. The lock
then stays held. Events, futures and `Thread.start` are built on it, and llvmlite's lock is written the same way. So the
main thread uses only `Lock`, `RLock` and `SimpleQueue`, which are written in C, and leaves the rest to other threads.
"""

from __future__ import annotations

import _thread
import atexit
import threading
from collections.abc import Callable
from queue import Empty, SimpleQueue
from typing import Any, TypeVar

Result = TypeVar("Result")

# How long a worker waits for another job.
IDLE_SECONDS = 0.5

_is_ending = False


def _is_main() -> bool:
    return threading.get_ident() == threading.main_thread().ident


def _waited_for(launch: Callable[[Callable[[], None]], object], function: Callable[[], Result]) -> Result:
    """What `function` returns or raises on the thread that `launch` gives it."""
    outcome: SimpleQueue[tuple[Any, BaseException | None]] = SimpleQueue()

    def call() -> None:
        try:
            outcome.put((function(), None))
        except BaseException as error:
            outcome.put((None, error))

    launch(call)
    result, error = outcome.get()
    if error is not None:
        raise error
    return result


def start_thread(thread: threading.Thread) -> None:
    """`thread.start()`, which the main thread leaves to a bare one."""
    return _waited_for(lambda call: _thread.start_new_thread(call, ()), thread.start) if _is_main() else thread.start()


def uninterrupted(function: Callable[..., Result], *arguments: Any) -> Result:
    """Call a function off the main thread, the only one that handles signals. Ctrl-C ends only the wait."""
    if not _is_main():
        return function(*arguments)
    # A bare thread that ran just any code could stay among `threading.enumerate()` for good.
    return _waited_for(
        lambda call: start_thread(threading.Thread(target=call, name="ferrule-call")), lambda: function(*arguments)
    )


class _Worker(threading.Thread):
    pass


@atexit.register
def _end_workers() -> None:
    """A daemon thread may still submit jobs, and native code must not run on while its library is unloaded."""
    global _is_ending
    _is_ending = True
    for thread in threading.enumerate():
        if isinstance(thread, _Worker) and thread.is_alive():
            thread.join()


class Workers:
    """A pool for one thread's jobs. Unlike `ThreadPoolExecutor`, it also serves once the main thread has returned.

    Idle workers end by themselves, so that the process can end even if `close` was interrupted.
    """

    def __init__(self, most: int, name: str) -> None:
        self.most, self.name = most, name
        self.jobs: SimpleQueue[Callable[[], None] | None] = SimpleQueue()
        self.outcomes: SimpleQueue[BaseException | None] = SimpleQueue()
        self.threads: list[threading.Thread] = []
        # Under the lock a worker decides to end, so that no job is left with none.
        self.lock, self.running, self.is_closed = threading.Lock(), 0, False

    def submit(self, job: Callable[[], None]) -> None:
        with self.lock:
            self.jobs.put(job)
            if self.running == self.most:
                return
            self.running += 1
        thread = _Worker(target=self._work, name=self.name, daemon=False)
        start_thread(thread)
        self.threads.append(thread)

    def wait_for_one(self) -> None:
        """Wait until one more job has ended, and raise what it raised."""
        if (error := self.outcomes.get()) is not None:
            raise error

    def close(self) -> None:
        """Wait for the jobs that have begun, and drop the others."""
        self.is_closed = True
        for _ in range(self.most):
            self.jobs.put(None)
        for thread in self.threads:
            thread.join()

    def _work(self) -> None:
        while True:
            try:
                job = self.jobs.get(timeout=IDLE_SECONDS)
            except Empty:
                with self.lock:
                    if self.jobs.empty():
                        self.running -= 1
                        return
                continue
            if job is None or self.is_closed:
                return
            try:
                if _is_ending:
                    raise RuntimeError("no job can start while the interpreter ends")
                job()
                self.outcomes.put(None)
            except BaseException as error:
                self.outcomes.put(error)
