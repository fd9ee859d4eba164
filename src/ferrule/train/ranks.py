"""The processes that train together. Under `mpiexec` each takes a share of every batch."""

from __future__ import annotations

import atexit
import os
import sys
import time
from collections.abc import Callable
from functools import cache
from typing import Any, TypeVar

import numpy as np

from ferrule.errors import FerruleError, RunError, UnsupportedError
from ferrule.ir import Array
from ferrule.runtime.system import usable_cores

T = TypeVar("T")
# How Open MPI, MPICH and its relatives, and Slurm tell a process the size of its job.
SIZE_VARIABLES = ("OMPI_COMM_WORLD_SIZE", "PMI_SIZE", "MV2_COMM_WORLD_SIZE")


class Ranks:
    """A process on its own."""

    rank, size = 0, 1
    threads: int | None = None

    def total(self, array: Array) -> Array:
        return array

    def from_first(self, function: Callable[[], T]) -> T:
        """Call it on the first rank only, and give everyone its result or its error."""
        return function()

    def share(self, count: int) -> slice:
        return slice(-(-count * self.rank // self.size), -(-count * (self.rank + 1) // self.size))


class _World(Ranks):
    def __init__(self, mpi: Any) -> None:
        self.communicator = mpi.COMM_WORLD.Dup()
        from mpi4py.util import pkl5

        # A plain broadcast of a pickle ends at 2 GiB before MPI 4. This one sends arrays apart, and in blocks.
        self._large = pkl5.Intracomm(self.communicator)
        self.rank, self.size = self.communicator.rank, self.communicator.size
        # Ranks that may run on the same processors divide them, or their spinning threads would fight.
        allowed = os.sched_getaffinity(0) if hasattr(os, "sched_getaffinity") else {0}
        neighbors = self.communicator.Split_type(mpi.COMM_TYPE_SHARED).allgather(allowed)
        self.threads = max(usable_cores() // sum(bool(allowed & other) for other in neighbors), 1)
        report = sys.excepthook

        def end_all(*error: Any) -> None:  # The others would wait for ever in their next sum.
            report(*error)
            sys.stderr.flush()
            time.sleep(0.2)  # The launcher drops whatever it has not yet passed on when a rank aborts.
            mpi.COMM_WORLD.Abort(1)

        sys.excepthook = end_all
        # `sys.exit` and an early return pass no hook, so a rank that ends says so to those that still wait for it.
        self._process, self._gone = os.getpid(), 0
        atexit.register(self._leave)
        # MPI_Finalize deletes this attribute first, which covers a program that calls it.
        mpi.COMM_SELF.Set_attr(mpi.Comm.Create_keyval(delete_fn=lambda *_: self._leave()), True)

    def _count_gone(self, leaving: bool) -> None:
        if not self._gone:
            count = np.empty(1, np.int32)
            self.communicator.Allreduce(np.array([leaving], np.int32), count)
            self._gone = int(count[0])

    def _leave(self) -> None:
        if os.getpid() == self._process:  # A forked child is no rank.
            sys.stdout.flush()
            self._count_gone(leaving=True)

    def _require_all(self) -> None:
        self._count_gone(leaving=False)
        if self._gone:
            raise RunError(
                f"{self._gone} of the {self.size} MPI ranks ended while rank {self.rank} was still training; "
                "see their messages, and let every rank make the same calls"
            )

    def total(self, array: Array) -> Array:
        self._require_all()
        result = np.empty_like(array)
        self.communicator.Allreduce(array, result)
        return result

    def from_first(self, function: Callable[[], T]) -> T:
        result: Any = None
        if self.rank == 0:
            try:
                result = function()
            except (FerruleError, OSError) as error:
                result = error
        self._require_all()
        result = self._large.bcast(result)
        if isinstance(result, Exception):
            raise result
        return result


@cache
def _world() -> Ranks:
    announced = max(int(size) if (size := os.environ.get(name, "")).isdigit() else 1 for name in SIZE_VARIABLES)
    try:
        from mpi4py import MPI
    except (ImportError, RuntimeError) as error:
        if announced == 1:
            return Ranks()
        raise UnsupportedError(
            f"this is one of {announced} MPI processes, but MPI cannot be used ({error}); "
            "pip install mpi4py, or pass distributed=False to train each apart"
        ) from None
    if MPI.COMM_WORLD.size == 1 < announced:
        raise UnsupportedError(
            f"{announced} processes were started, but MPI sees only one; use the mpiexec of the MPI that mpi4py loads"
        )
    return _World(MPI) if MPI.COMM_WORLD.size > 1 else Ranks()


def ranks(distributed: bool = True) -> Ranks:
    launched = any(os.environ.get(name, "1") != "1" for name in SIZE_VARIABLES) or "PMIX_RANK" in os.environ
    return _world() if distributed and (launched or "mpi4py.MPI" in sys.modules) else Ranks()
