"""All that depends on the operating system, each with a fallback that works anywhere."""

from __future__ import annotations

import ctypes
import gc
import math
import mmap
import os
import sys
from contextlib import suppress
from functools import cache
from pathlib import Path

import numpy as np

from ferrule.errors import LimitError
from ferrule.ir import Array

HUGE_PAGE = 2 << 20


def usable_cores() -> int:
    """The least of the processors that this process may use, the physical cores among them, and its quota."""
    allowed = os.sched_getaffinity(0) if hasattr(os, "sched_getaffinity") else set(range(os.cpu_count() or 1))
    count = len(allowed)
    with suppress(OSError):
        topology = "/sys/devices/system/cpu/cpu{}/topology/thread_siblings_list"
        count = len({Path(topology.format(processor)).read_text() for processor in allowed})
    for files in (["cpu.max"], ["cpu/cpu.cfs_quota_us", "cpu/cpu.cfs_period_us"]):
        with suppress(OSError, ValueError):
            quota, period = map(int, " ".join(Path("/sys/fs/cgroup", name).read_text() for name in files).split())
            count = min(count, math.ceil(quota / period)) if quota > 0 else count
    return max(count, 1)


@cache
def physical_memory() -> float:
    try:
        return os.sysconf("SC_PAGE_SIZE") * os.sysconf("SC_PHYS_PAGES")
    except (AttributeError, OSError, ValueError):
        return math.inf


def require_memory(size: int) -> None:
    """Systems promise more memory than they have, and kill the process that takes them at their word."""
    if size > physical_memory():
        raise LimitError(
            f"the run needs {size / 2**30:.1f} GiB and this machine has {physical_memory() / 2**30:.1f} GiB; "
            "check the sizes of the inputs"
        )


def allocate(size: int) -> Array:
    """Zeroed, page-aligned bytes that cost nothing until touched. Large blocks ask for huge pages."""
    require_memory(size)
    huge = size >= HUGE_PAGE // 2 and hasattr(mmap, "MADV_HUGEPAGE")
    length = max(size, 1) + 2 * HUGE_PAGE * huge
    try:
        if sys.platform == "win32":
            block = mmap.mmap(-1, length)
        else:  # Private, so that a forked child gets its own copy.
            block = mmap.mmap(-1, length, flags=mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS)
    except (OSError, OverflowError) as error:
        raise LimitError(
            f"{size / 2**30:.1f} GiB cannot be allocated; check the sizes of the inputs. {error}"
        ) from None
    array = np.frombuffer(block, np.uint8)
    if huge:
        with suppress(OSError):
            block.madvise(mmap.MADV_HUGEPAGE)
        array = array[-array.ctypes.data % HUGE_PAGE :]
    return array[:size]


def release_free_memory() -> None:
    """Give back what the C library keeps of freed arrays, which would otherwise still count against the process."""
    gc.collect()
    if sys.platform == "linux" and (trim := getattr(ctypes.CDLL(None), "malloc_trim", None)):
        trim(0)


@cache
def may_use_matrix_registers() -> bool:
    """Linux on x86-64 saves them only for a process that asks: arch_prctl(ARCH_REQ_XCOMP_PERM, XFEATURE_XTILEDATA)."""
    return sys.platform == "linux" and ctypes.CDLL(None).syscall(*map(ctypes.c_long, (158, 0x1023, 18))) == 0


def function_address(function: object) -> int:
    return ctypes.cast(function, ctypes.c_void_p).value or 0  # type: ignore[arg-type]


def yield_function() -> int:
    """The address of a native function that lets another thread have this core."""
    if sys.platform == "win32":
        return function_address(ctypes.windll.kernel32.SwitchToThread)
    return function_address(ctypes.CDLL(None).sched_yield)
