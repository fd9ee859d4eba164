"""Finding the quickest blocking, work-group and tile sizes for a model's kernels, by running it with each candidate."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from ferrule.backends.tuning import Choice, read_results, results_file, write_results
from ferrule.compiler.options import Options
from ferrule.compiler.program import Program
from ferrule.compiler.source import Source
from ferrule.errors import UnsupportedError
from ferrule.ir import Graph
from ferrule.runtime.executable import Trace

QUICK_TRIALS = 4
# Timed runs of each trial, of which the quickest counts.
REPEATS = {False: 3, True: 7}
# A smaller gain over the default may be noise.
LEAST_GAIN = 0.03


@dataclass(frozen=True)
class Finding:
    """The seconds are for all launches of the kernel in one run."""

    key: str
    choice: Choice
    seconds: float
    default_seconds: float


def tune(
    graph: Graph,
    feeds: Mapping[str, Any],
    options: Options,
    thorough: bool,
    path: Path | None = None,
    on_trial: Callable[[int, int], None] = lambda done, total: None,
) -> tuple[list[Finding], Path]:
    """Each trial gives every kernel its next candidate, so a model costs as many builds as one kernel would."""
    if options.family == "reference":
        raise UnsupportedError(f"the device {options.device!r} has nothing to tune; choose cpu, opencl or cuda")
    if (path := path or results_file()) is None:
        raise UnsupportedError("there is no cache folder for the results; name a file for them")
    # A file that is damaged or cannot be written is found before the work, not after it.
    write_results(path, read_results(path) if path.exists() else {})
    times: dict[str, dict[Choice, float]] = {}
    trial, trials = 0, 1
    while trial < trials:
        program = Program(Source.of(graph.copy()), options)
        assert program.compiler is not None
        device = program.compiler.device
        device.tuning.trial = trial
        program.prepare().run(feeds)
        for _ in range(REPEATS[thorough]):
            trace, timings = Trace(), dict[str, float]()
            program.launch(feeds, trace=trace)
            for step, start, end in trace:
                timings[step.key] = timings.get(step.key, 0) + end - start
            timings.pop("", None)  # Host ops, and kernels that have no choices.
            for key, seconds in timings.items():
                tried, choice = times.setdefault(key, {}), device.tuning.given[key]
                tried[choice] = min(seconds, tried.get(choice, seconds))
        trial, trials = trial + 1, max(device.tuning.most_candidates, 1)
        trials = trials if thorough else min(trials, QUICK_TRIALS)
        on_trial(trial, trials)
    findings = [_finding(key, tried) for key, tried in times.items()]
    results = read_results(path)
    results.setdefault(device.tuning.device, {}).update({finding.key: finding.choice for finding in findings})
    write_results(path, results)
    return findings, path


def _finding(key: str, tried: Mapping[Choice, float]) -> Finding:
    default, best = next(iter(tried)), min(tried, key=tried.__getitem__)
    choice = best if tried[best] < tried[default] * (1 - LEAST_GAIN) else default
    return Finding(key, choice, tried[choice], tried[default])
