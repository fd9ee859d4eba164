"""Timing a program, and describing the machine that the times belong to."""

from __future__ import annotations

import math
import platform
import statistics
import time
from collections.abc import Callable, Mapping
from contextlib import suppress
from dataclasses import dataclass
from importlib.metadata import version
from pathlib import Path
from typing import Any, TypeVar

import numpy as np

from ferrule.ir.types import is_float
from ferrule.runtime.system import usable_cores
from ferrule.version import __version__

LEAST_RUNS = 5

Result = TypeVar("Result")


@dataclass(frozen=True)
class Latency:
    """In seconds."""

    median: float
    fastest: float
    slow_tenth: float
    runs: int


def timed(work: Callable[[], Result]) -> tuple[float, Result]:
    start = time.perf_counter()
    result = work()
    return time.perf_counter() - start, result


def measure(run: Callable[[], object], seconds: float) -> Latency:
    """Time calls for about `seconds`, after one that warms the caches."""
    run()
    times: list[float] = []
    end = time.perf_counter() + seconds
    while (start := time.perf_counter()) < end or len(times) < LEAST_RUNS:
        run()
        times.append(time.perf_counter() - start)
    slow_tenth = statistics.quantiles(times, n=10, method="inclusive")[-1]
    return Latency(statistics.median(times), min(times), slow_tenth, len(times))


def largest_error(results: Mapping[str, Any], exact: Mapping[str, Any]) -> float:
    """Among the floating-point outputs, as a share of each one's largest value."""
    errors = [0.0]
    for name, wanted in exact.items():
        if isinstance(wanted, np.ndarray) and wanted.size and is_float(wanted.dtype):
            if results[name].shape != wanted.shape:
                return math.inf
            found, wanted = results[name].astype(np.float64), wanted.astype(np.float64)
            finite = np.isfinite(wanted)
            errors.append(
                np.abs(found[finite] - wanted[finite]).max(initial=0) / (np.abs(wanted[finite]).max(initial=0) or 1)
            )
    return float(np.max(errors))


def describe_device(device: str, threads: int | None) -> str:
    used = "NumPy's own" if device == "reference" else threads or usable_cores()
    return f"{device}, threads: {used}, {_processor()}"


def _processor() -> str:
    with suppress(OSError):
        for line in Path("/proc/cpuinfo").read_text().splitlines():
            if line.startswith("model name"):
                return line.partition(":")[2].strip()
    return platform.processor() or platform.machine()


def versions() -> str:
    libraries = [f"{name} {version(name)}" for name in ("llvmlite", "numpy", "onnx")]
    return ", ".join([f"ferrule {__version__}", *libraries, f"Python {platform.python_version()}"])
