"""Every op that ONNX Runtime has too, beside it, the slowest first. It needs the `benchmark` extra."""

import argparse
import re
import statistics
import sys
import time
from collections.abc import Callable
from pathlib import Path

from workers import machine

import onnxruntime  # isort: skip
from op_cases import FAMILIES, UNTIMED, Case

from ferrule import ort

TURN_SECONDS = 0.03


def median_seconds(run: Callable[[], object]) -> float:
    run()
    times, end = [], time.perf_counter() + TURN_SECONDS
    while len(times) < 3 or time.perf_counter() < end:
        start = time.perf_counter()
        run()
        times.append(time.perf_counter() - start)
    return statistics.median(times)


def race(case: Case, threads: int, rounds: int) -> tuple[float, float]:
    """The engines take turns. ONNX Runtime's session is dropped after each, since its threads would go on spinning."""
    model, feeds, settings = case.model(), case.feeds, onnxruntime.SessionOptions()
    settings.intra_op_num_threads, settings.log_severity_level = threads, 4
    ours, turns = (
        ort.InferenceSession(model, ort.SessionOptions(intra_op_num_threads=threads, log_severity_level=4)),
        [],
    )
    for _ in range(rounds):
        theirs = onnxruntime.InferenceSession(model, settings)
        their_time = median_seconds(lambda session=theirs: session.run(None, feeds))
        del theirs
        turns.append((median_seconds(lambda: ours.run(None, feeds)), their_time))
    return sorted(turns, key=lambda pair: pair[1] / pair[0])[rounds // 2]


def without_a_case(cases: list[Case]) -> set[str]:
    manual = (Path(__file__).parent.parent / "docs" / "ops.md").read_text(encoding="utf-8")
    kernels = onnxruntime.capi.onnxruntime_pybind11_state.get_all_opkernel_def()
    theirs = {kernel.op_name for kernel in kernels if kernel.provider == "CPUExecutionProvider"}
    return theirs.intersection(re.findall(r"^\| (\w+) ", manual, re.M)) - {case.op for case in cases} - UNTIMED


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("patterns", nargs="*", default=[""], help="time only the cases whose names match one of these")
    parser.add_argument("--threads", type=int, default=2)
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--below", type=float, default=float("inf"), help="list only those with a smaller lead")
    parser.add_argument("--floor", type=float, default=0, help="fail if any lead is smaller")
    options = parser.parse_args()
    cases = [case for family in FAMILIES for case in family()]
    if missing := without_a_case(cases):
        parser.error(f"op_cases.py has no case for {', '.join(sorted(missing))}")
    chosen = [case for case in cases if any(re.search(pattern, case.name) for pattern in options.patterns)]
    rows = [(*race(case, options.threads, options.rounds), case.name) for case in chosen]
    print(machine(options.threads, "ferrule", "onnxruntime"), end="\n\n")
    print("| Case | ferrule, µs | ONNX Runtime, µs | Lead |\n| --- | ---: | ---: | ---: |")
    for ours, theirs, name in sorted(rows, key=lambda row: row[1] / row[0]):
        if theirs / ours < options.below:
            print(f"| {name} | {ours * 1e6:.0f} | {theirs * 1e6:.0f} | {theirs / ours:.2f} |")
    leads = [theirs / ours for ours, theirs, _ in rows]
    print(f"| **Geometric mean of {len(rows)}** | | | **{statistics.geometric_mean(leads):.2f}** |")
    return int(min(leads) < options.floor)


if __name__ == "__main__":
    sys.exit(main())
