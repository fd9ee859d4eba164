"""Engines in processes of their own, which take turns so that a noisy machine slows them all alike."""

import multiprocessing
import os
import platform
import re
import resource
import statistics
import threading
import time
from collections.abc import Callable, Sequence
from importlib.metadata import version
from itertools import pairwise
from pathlib import Path

os.environ.update(ORT_DISABLE_TELEMETRY="1", OPENVINO_TELEMETRY_OPTOUT="1", HF_HUB_DISABLE_TELEMETRY="1")

TURN_SECONDS = 0.15
# Thread pools spin for a while after their last task, and must have stopped before the next engine starts.
REST_SECONDS = 0.06


def peak_megabytes() -> float:
    status = Path("/proc/self/status")
    if status.exists():  # Unlike the other figure, this one is not inherited from the parent.
        return int(status.read_text().partition("VmHWM:")[2].split()[0]) / 1024
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 2**20


def _work(pipe, prepare: Callable, arguments: Sequence) -> None:
    began = time.perf_counter()
    run = prepare(*arguments)
    result = run()
    first = time.perf_counter() - began, peak_megabytes(), result
    for thread in threading.enumerate():  # Writing the cache would take time from whichever engine's turn it is.
        if thread.name == "ferrule-cache":
            thread.join()
    pipe.send(first)
    while seconds := pipe.recv():
        run()
        stamps = [time.perf_counter()]
        while stamps[-1] < stamps[0] + seconds:
            run()
            stamps.append(time.perf_counter())
        pipe.send([end - start for start, end in pairwise(stamps)])


class Worker:
    """A process that calls `prepare(*arguments)`, and then times the function which that returns."""

    def __init__(self, prepare: Callable, *arguments) -> None:
        context = multiprocessing.get_context("spawn")
        self.pipe, far_end = context.Pipe()
        self.process = context.Process(target=_work, args=(far_end, prepare, arguments), daemon=True)
        self.process.start()
        far_end.close()
        self.first_seconds, self.megabytes, self.result = self.pipe.recv()

    def __enter__(self) -> "Worker":
        return self

    def __exit__(self, *_) -> None:
        self.pipe.send(0)
        self.process.join()


def medians(workers: Sequence[Worker], rounds: int) -> list[float]:
    times: list[list[float]] = [[] for _ in workers]
    for _ in range(rounds):
        for worker, own in zip(workers, times, strict=True):
            time.sleep(REST_SECONDS)
            worker.pipe.send(TURN_SECONDS)
            own += worker.pipe.recv()
    return [statistics.median(own) for own in times]


def machine(threads: int, *packages: str) -> str:
    cpuinfo = Path("/proc/cpuinfo")
    named = cpuinfo.read_text().partition("model name")[2].partition("\n")[0].strip(":\t ") if cpuinfo.exists() else ""
    facts = dict(re.findall(r"^(cpu family|model)\s*: (\d+)", cpuinfo.read_text(), re.M)) if cpuinfo.exists() else {}
    named += f" (family {facts['cpu family']}, model {facts['model']})" if len(facts) == 2 else ""
    versions = ", ".join(f"{name} {version(name)}" for name in packages)
    return f"{named or platform.processor()}; threads: {threads}; {versions}"
