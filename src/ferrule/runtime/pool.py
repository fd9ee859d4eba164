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
from ferrule.llvm import jit
from ferrule.llvm.target import Target
from ferrule.runtime import scheduler
from ferrule.runtime.scheduler import Pool, WorkerSlot
from ferrule.runtime.system import function_address, unpinned, yield_function

MAX_THREADS = 256


def _python_function(name: str, result: Any, *arguments: Any) -> Any:
    return ctypes.PYFUNCTYPE(result, *arguments)((name, ctypes.pythonapi))


class ThreadPool:
    def __init__(self) -> None:
        # Never freed, since workers still read it while the interpreter shuts down.
        words = Pool.SEATS + WorkerSlot.SIZE * MAX_THREADS
        block = _python_function("PyMem_RawCalloc", ctypes.c_size_t, ctypes.c_size_t, ctypes.c_size_t)(words + 16, 8)
        self.address: int = block + -block % 128
        self.words = np.ctypeslib.as_array((ctypes.c_int64 * words).from_address(self.address))
        self.words[Pool.ACQUIRE] = function_address(ctypes.pythonapi.PyThread_acquire_lock)
        self.words[Pool.RELEASE] = function_address(ctypes.pythonapi.PyThread_release_lock)
        self.words[Pool.YIELD] = yield_function()
        self.entry = 0
        self._forget_workers()
        if hasattr(os, "register_at_fork"):
            os.register_at_fork(after_in_child=self._forget_workers)

    def _forget_workers(self) -> None:
        self.words[Pool.BUSY :] = 0
        self.threads, self.starting = 1, threading.Lock()  # Seat 0 is the caller's.

    def prepare(self, target: Target) -> None:
        self.entry = self.entry or jit.address(jit.load(scheduler.worker(target), target))

    def start(self, threads: int) -> None:
        """Have this many threads, the caller included. If the system refuses one, the others take its tasks."""
        allocate = _python_function("PyThread_allocate_lock", ctypes.c_size_t)
        acquire = _python_function("PyThread_acquire_lock", ctypes.c_int, ctypes.c_size_t, ctypes.c_int)
        start = _python_function("PyThread_start_new_thread", ctypes.c_ulong, ctypes.c_size_t, ctypes.c_size_t)
        with self.starting, unpinned():
            while self.threads < threads:
                seat = Pool.SEATS + WorkerSlot.SIZE * self.threads
                self.threads += 1
                acquire(lock := allocate(), 0)  # Held, so that the worker sleeps when it next asks for it.
                self.words[seat + WorkerSlot.LOCK], self.words[seat + WorkerSlot.POOL] = lock, self.address
                start(self.entry, self.address + 8 * seat)


@cache
def shared_pool() -> ThreadPool:
    return ThreadPool()


@cache
def native_runner(target: Target) -> Callable[[int, int, tuple[Any, ...]], int]:
    if not scheduler.check_object_layout():
        raise UnsupportedError("this Python lays out arrays unlike 64-bit CPython; use CPython or device='reference'")
    signature = ctypes.CFUNCTYPE(ctypes.c_int64, ctypes.c_size_t, ctypes.c_size_t, ctypes.py_object)
    return signature(jit.address(jit.load(scheduler.runner(target), target)))
