"""The order of a self-test. This process never opens the device: workers do."""

from __future__ import annotations

import os
import platform
import tempfile
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from pathlib import Path

from ferrule.compiler.options import Options
from ferrule.errors import FerruleError, UnsupportedError
from ferrule.tooling import benchmark
from ferrule.tooling.selftest import race
from ferrule.tooling.selftest.cases import Case, check
from ferrule.tooling.selftest.report import Outcome, Report
from ferrule.tooling.selftest.worker import START_SECONDS, Failure, Worker

# After so many crashes and hangs on end, the device is taken to be down.
MAX_LOST = 5
# A network gets this many times a case's limit, since torch.compile takes minutes.
RACE_FACTOR = 10
_SETTINGS = ("CUDA_VISIBLE_DEVICES", "FERRULE_GUARD", "FERRULE_OPENCL_KERNELS", "FERRULE_TUNING")


class Suite:
    """The report is written after each outcome that matters, so that it outlives even a machine that freezes."""

    def __init__(self, device: str, path: Path, seconds: float, show: Callable[[Outcome], None]) -> None:
        if Options(device).family not in ("cuda", "opencl"):
            raise UnsupportedError(f"the self-test is for GPUs, and {device!r} is none; choose cuda or opencl")
        self.device, self.path, self.seconds, self.show = device, path, seconds, show
        facts = {"Device": device, "Versions": benchmark.versions(), "System": platform.platform()}
        self.report = Report(facts | {name: os.environ[name] for name in _SETTINGS if name in os.environ})

    def run(self, cases: Callable[[], Sequence[Case]], networks: Mapping[str, race.NetworkMaker]) -> Report:
        """`cases` is called once the device is known to work, since it is slow."""
        with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as folder:
            log = Path(folder, "log")
            # Thousands of kernels that no model needs stay out of the user's cache.
            with Worker(log, {"FERRULE_CACHE_DIR": str(Path(folder, "cache"))}) as worker:
                is_open = self._open(worker)
                chosen = cases() if is_open else ()
                self.report.planned += len(chosen)
                self.report.write(self.path)
                try:
                    if is_open and self._check(worker, chosen):
                        worker.stop()
                        for name, make in networks.items():
                            self._race(log, name, make)
                        self.report.unfinished = None
                finally:
                    self.report.write(self.path)
        return self.report

    def _open(self, worker: Worker) -> bool:
        try:
            found = worker.call(partial(_describe, self.device), max(self.seconds, START_SECONDS))
        except Failure as failure:
            self.report.planned, self.report.unfinished = 1, "the device cannot be opened"
            self._add(Outcome("opening the device", failure.verdict, str(failure)))
            return False
        if isinstance(found, FerruleError):
            raise found
        self.report.facts.update(found)
        return True

    def _check(self, worker: Worker, cases: Sequence[Case]) -> bool:
        lost = 0
        for case in cases:
            try:
                outcome = worker.call(partial(check, case, self.device), self.seconds)
            except Failure as failure:
                outcome = Outcome(case.name, failure.verdict, str(failure))
            self._add(outcome)
            if (lost := lost + 1 if outcome.verdict in ("crashed", "hung") else 0) >= MAX_LOST:
                self.report.unfinished = f"{lost} cases on end crashed or hung"
                return False
        return True

    def _add(self, outcome: Outcome) -> None:
        self.report.cases.append(outcome)
        if outcome.is_fault or not len(self.report.cases) % 20:
            self.report.write(self.path)
        self.show(outcome)

    def _race(self, log: Path, network: str, make: race.NetworkMaker) -> None:
        """Each engine has a process to itself, and so the whole card."""
        outcomes, wanted, seconds = self.report.races.setdefault(network, {}), None, self.seconds * RACE_FACTOR
        for engine, is_installed in race.installed_engines().items():
            name = f"{network} on {engine}"
            outcome = Outcome(name, "skipped", "not installed")
            if is_installed:
                try:
                    with Worker(log, race.ENVIRONMENT) as worker:
                        wanted = worker.call(partial(race.expected, make), seconds) if wanted is None else wanted
                        timing = worker.call(partial(race.measure, engine, make, self.device, wanted), seconds)
                except Failure as failure:
                    outcome = Outcome(name, failure.verdict, str(failure))
                else:
                    detail = f"{timing.median * 1e3:.3f} ms, with an error of {timing.error:.1e} ({timing.setting})"
                    verdict = "passed" if timing.error <= race.MAX_ERROR else "wrong"
                    outcome = Outcome(name, verdict, detail, timing=timing)
            outcomes[engine] = outcome
            self.report.write(self.path)
            self.show(outcome)


def _describe(device: str) -> dict[str, str] | FerruleError:
    """A device that is merely missing is the user's to mend, and needs no report."""
    from ferrule.backends.gpu.cuda.driver import CudaDriver
    from ferrule.backends.gpu.device import Gpu

    try:
        gpu = Options(device).open_device()
    except UnsupportedError as error:
        return error
    assert isinstance(gpu, Gpu)
    driver, target = gpu.driver, gpu.target
    facts = {"Driver": driver.name}
    if isinstance(driver, CudaDriver):
        card, (major, rest) = driver.card, divmod(driver.context.cuda.version, 1000)
        facts["Driver"] += f", CUDA {major}.{rest // 10}"
        facts["Card"] = "capability {}.{}, {} units, {} MB".format(*card.capability, card.processors, card.memory >> 20)
    facts["Limits"] = (
        f"groups of {target.max_group}, {target.local_bytes} bytes of local memory, "
        f"{'with' if target.has_float64 else 'no'} float64, {'processor' if target.is_processor else 'GPU'} kernels"
    )
    return facts
