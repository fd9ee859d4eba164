"""All that depends on the operating system, each with a fallback that works anywhere."""

from __future__ import annotations

import ctypes
import math
import mmap
import os
import re
import sys
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from functools import cache
from itertools import takewhile
from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np

from ferrule.errors import LimitError
from ferrule.runtime import cgroups

if TYPE_CHECKING:
    from numpy.typing import NDArray

HUGE_PAGE = 2 << 20


def allowed_processors() -> set[int]:
    """Those of the whole process. Linux keeps a set for each thread, and OpenMP may have pinned the caller to one."""
    if sys.platform != "linux":
        return set(range(os.cpu_count() or 1))
    allowed = os.sched_getaffinity(0)
    if len(allowed) != os.cpu_count():
        with suppress(OSError):
            allowed |= _openmp_places()
            for thread in os.listdir("/proc/self/task"):
                with suppress(ProcessLookupError):
                    allowed |= os.sched_getaffinity(int(thread))
    return allowed


def _openmp_places() -> set[int]:
    """GNU OpenMP pins a thread as soon as it is loaded, and then it alone remembers what the process was given."""
    processors: set[int] = set()
    for path in set(re.findall(rb" (/.*/libgomp[^/\n]*)", Path("/proc/self/maps").read_bytes())):
        with suppress(OSError, AttributeError):
            library = ctypes.CDLL(os.fsdecode(path), os.RTLD_NOLOAD)
            for place in range(library.omp_get_num_places()):
                members = (ctypes.c_int * library.omp_get_place_num_procs(place))()
                library.omp_get_place_proc_ids(place, members)
                processors.update(members)
    return processors


@contextmanager
def unpinned() -> Iterator[None]:
    """A thread inherits its starter's processors. Those that start in this block get all of the process's."""
    if sys.platform != "linux" or (own := os.sched_getaffinity(0)) == (allowed := allowed_processors()):
        yield
        return
    try:
        with suppress(OSError):
            os.sched_setaffinity(0, allowed)
        yield
    finally:
        with suppress(OSError):
            os.sched_setaffinity(0, own)


def usable_cores() -> int:
    """The least of the processors that this process may use, the physical cores among them, and its quota."""
    allowed = allowed_processors()
    count = len(allowed)
    with suppress(OSError):
        topology = "/sys/devices/system/cpu/cpu{}/topology/thread_siblings_list"
        count = len({Path(topology.format(processor)).read_text() for processor in allowed})
    return math.ceil(min(count, cgroups.cpu_quota()))


@cache
def usable_memory() -> float:
    """The lesser of the machine's memory and this process's quota."""
    try:
        installed: float = os.sysconf("SC_PAGE_SIZE") * os.sysconf("SC_PHYS_PAGES")
    except (AttributeError, OSError, ValueError):
        installed = math.inf
    return min(installed, cgroups.memory_quota())


def require_memory(size: int) -> None:
    """Systems promise more memory than they have, and kill the process that takes them at their word."""
    if size > usable_memory():
        raise LimitError(
            f"the run needs {size / 2**30:.1f} GiB and this process may use {usable_memory() / 2**30:.1f} GiB; "
            "check the sizes of the inputs"
        )


def allocate(size: int) -> NDArray[np.uint8]:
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
    if sys.platform == "linux" and (trim := getattr(ctypes.CDLL(None), "malloc_trim", None)):
        trim(0)


# What Linux calls the optional instructions that a code generator may use unasked, or that kernels ask for.
_INSTRUCTIONS = re.compile(
    r"\b(?:s?sse|avx|amx|fma|f16c|bmi|gfni|vaes|v?pclmul|popcnt|abm|movbe|adx|xop|tbm|apx|cx16|lahf|3dnow)\w*"
)


@cache
def _first_processor() -> dict[str, str]:
    with suppress(OSError), open("/proc/cpuinfo", encoding="ascii", errors="replace") as lines:
        return {key.strip(): rest.strip() for key, _, rest in (x.partition(":") for x in takewhile(str.strip, lines))}
    return {}


def instruction_sets() -> str | None:
    """A name for all that this processor can run, found without LLVM. None where the system does not tell."""
    facts = _first_processor()
    found = _INSTRUCTIONS.findall(facts["flags"]) if "flags" in facts else facts.get("Features", "").split()
    return " ".join([os.uname().machine, *sorted(found)]) if found else None


def processor_name() -> str:
    facts = _first_processor()
    return " ".join(facts[key] for key in ("model name", "cpu family", "model", "CPU part") if key in facts)


def second_level_cache() -> int | None:
    """Its bytes for each core that shares it, where the system tells."""
    with suppress(OSError, ValueError, ZeroDivisionError):
        core = Path("/sys/devices/system/cpu/cpu0")
        for folder in core.glob("cache/index*"):
            if (folder / "level").read_text() == "2\n":
                masks = folder / "shared_cpu_map", core / "topology/thread_siblings"
                sharers, threads = (int(mask.read_text().replace(",", ""), 16).bit_count() for mask in masks)
                return (int((folder / "size").read_text().rstrip("K\n")) << 10) // max(sharers // threads, 1)
    return None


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
