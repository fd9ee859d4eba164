"""Where a run's time goes, step by step."""

from __future__ import annotations

import json
import time
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from ferrule import api, ops
from ferrule.compiler import Program
from ferrule.files import atomic_write
from ferrule.forking import no_fork
from ferrule.ir import Graph, parameter
from ferrule.runtime.executable import StepInfo, Trace
from ferrule.tooling.benchmark import LEAST_RUNS, measure

MOST_RUNS = 200
# Beyond the last cache of most processors.
STREAM_BYTES = 512 << 20


@dataclass(frozen=True)
class StepTime:
    """A step's median seconds in one run, over the `count` times that the run takes it."""

    work: StepInfo
    count: int
    seconds: float

    @property
    def operations_a_second(self) -> float:
        return self._rate(self.work.operations)

    @property
    def bytes_a_second(self) -> float:
        return self._rate(self.work.traffic)

    def _rate(self, amount: Any) -> float:
        return amount * self.count / self.seconds if self.seconds else 0.0


@dataclass(frozen=True)
class Peaks:
    operations_a_second: float
    bytes_a_second: float


def profile(program: Program, feeds: Mapping[str, Any], seconds: float) -> tuple[list[StepTime], Trace]:
    """The steps in the order in which they first run, and the trace of a run of middling length."""
    traces, end = list[Trace](), time.perf_counter() + seconds
    while len(traces) < LEAST_RUNS or (time.perf_counter() < end and len(traces) < MOST_RUNS):
        traces.append(trace := Trace())
        program.launch(feeds, trace=trace)
    spent: dict[StepInfo, list[list[float]]] = {}
    for run, trace in enumerate(traces):
        for work, start, stop in trace:
            spent.setdefault(work, [[] for _ in traces])[run].append(stop - start)
    steps = [StepTime(work, max(map(len, runs)), float(np.median([*map(sum, runs)]))) for work, runs in spent.items()]
    traces.sort(key=lambda trace: sum(stop - start for _, start, stop in trace))
    return steps, traces[len(traces) // 2]


def measure_peaks(threads: int) -> Peaks:
    """One core's best at float32 multiply-adds times the threads, and how fast those threads read memory."""
    from ferrule.backends.cpu.profile import peak_operations
    from ferrule.llvm.target import current_target

    with no_fork():
        operations = threads * peak_operations(current_target())
    numbers = np.ones((1024, STREAM_BYTES // 4096), np.float32)
    x = parameter("x", numbers.dtype, numbers.shape)
    program = api.compile(Graph([x], {"sums": ops.reduce_sum(x, 1)}), threads=threads)
    return Peaks(operations, STREAM_BYTES / measure(lambda: program.run({"x": numbers}), 0).fastest)


def write_chrome_trace(trace: Trace, path: Path) -> None:
    """Complete events in the Trace Event format, which Perfetto and chrome://tracing open. Times are microseconds."""
    events = [
        {
            "name": f"{work.kernel} {list(work.shape)}",
            "cat": work.kernel,
            "ph": "X",
            "ts": (start - trace[0][1]) * 1e6,
            "dur": (stop - start) * 1e6,
            "pid": 1,
            "tid": 1,
            "args": {"nodes": work.origins, "operations": work.operations, "bytes": work.traffic},
        }
        for work, start, stop in trace
    ]
    with atomic_write(path) as file:
        file.write(json.dumps({"traceEvents": events}).encode())
