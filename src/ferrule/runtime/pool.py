"""The one pool of worker threads that serves every program in the process.

Workers are native threads that never hold the interpreter's lock. They start and sleep through the thread functions of
Python's stable C interface, which exist on every system that Python runs on.
"""

from __future__ import annotations

import ctypes
import os
import threading
from collections.abc import Callable
from functools import cache
from typing import Any

import numpy as np

from ferrule.errors import UnsupportedError
from ferrule.runtime.abi import MAX_CALLERS, MAX_THREADS, Job, Pool, Worker
from ferrule.runtime.image import Image, LoadedImage
from ferrule.runtime.system import function_address, unpinned, usable_cores, yield_function


def _python_function(name: str, result: Any, *arguments: Any) -> Any:
    return ctypes.PYFUNCTYPE(result, *arguments)((name, ctypes.pythonapi))


class Scheduler:
    """The runner and the worker, loaded for good: workers are still inside their code while the interpreter ends."""

    def __init__(self, image: Image) -> None:
        if not _has_usual_layout():
            raise UnsupportedError(
                "this Python lays out arrays unlike 64-bit CPython; use CPython or device='reference'"
            )
        self.image = LoadedImage(image)
        _python_function("Py_IncRef", None, ctypes.py_object)(self.image.memory)
        runner, self.worker = self.image.entries
        signature = ctypes.CFUNCTYPE(ctypes.c_int64, ctypes.c_size_t, ctypes.c_size_t, ctypes.py_object)
        # Takes a frame's address, a position in its table and a tuple of registers, and returns a `Status`.
        self.run: Callable[[int, int, tuple[Any, ...]], int] = signature(runner)


load_scheduler = cache(Scheduler)


def _has_usual_layout() -> bool:
    """Whether tuples and arrays keep their contents where the runner reads them."""
    array = np.zeros(1)
    holder = (array,)
    item = ctypes.c_size_t.from_address(id(holder) + tuple.__basicsize__).value
    return item == id(array) and ctypes.c_size_t.from_address(item + object.__basicsize__).value == array.ctypes.data


class ThreadPool:
    def __init__(self) -> None:
        # Never freed, for the same reason.
        calloc = _python_function("PyMem_RawCalloc", ctypes.c_size_t, ctypes.c_size_t, ctypes.c_size_t)
        block = calloc(Pool.SIZE + 16, 8)
        self.address: int = block + -block % 128
        self.words = np.asarray((ctypes.c_int64 * Pool.SIZE).from_address(self.address))
        self.words[Pool.ACQUIRE] = function_address(ctypes.pythonapi.PyThread_acquire_lock)
        self.words[Pool.RELEASE] = function_address(ctypes.pythonapi.PyThread_release_lock)
        self.words[Pool.YIELD] = yield_function()
        self._forget_threads()
        if hasattr(os, "register_at_fork"):
            os.register_at_fork(after_in_child=self._forget_threads)

    def _forget_threads(self) -> None:
        for number in range(MAX_CALLERS):
            if self.words[Pool.CALLERS] >> number & 1:
                self.words[Pool.JOBS + number * Job.SIZE :][: Job.SIZE] = 0
        self.words[Pool.CALLERS : Pool.JOBS] = 0
        self.words[Pool.THREADS], self.words[Pool.CORES] = 1, 1
        self.starting = threading.Lock()

    def start(self, threads: int, entry: int) -> None:
        """Have enough threads for callers that use this many each. If the system refuses one, others take its tasks."""
        allocate = _python_function("PyThread_allocate_lock", ctypes.c_size_t)
        acquire = _python_function("PyThread_acquire_lock", ctypes.c_int, ctypes.c_size_t, ctypes.c_int)
        start = _python_function("PyThread_start_new_thread", ctypes.c_ulong, ctypes.c_size_t, ctypes.c_size_t)
        words = self.words
        with self.starting, unpinned():
            words[Pool.CORES] = cores = min(usable_cores(), MAX_THREADS)
            # The runner asks again only if there are threads enough for one caller, and more callers have come.
            present = int(words[Pool.THREADS])
            for number in range(present, threads if present < threads else min(present + threads, cores)):
                worker = Pool.WORKERS + Worker.SIZE * number
                acquire(lock := allocate(), 0)  # Held, so that the worker sleeps when it next asks for it.
                words[worker + Worker.JOB] = self.address + 8 * Pool.JOBS
                words[worker + Worker.LOCK], words[worker + Worker.POOL] = lock, self.address
                words[worker + Worker.NUMBER], words[Pool.THREADS] = number, number + 1
                start(entry, self.address + 8 * worker)


@cache
def shared_pool() -> ThreadPool:
    return ThreadPool()
