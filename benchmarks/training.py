"""The time and peak memory of a training step, batching included, against PyTorch's eager mode and torch.compile.

python benchmarks/training.py --check
python benchmarks/training.py minilm resnet18 lora --engines ferrule eager
python benchmarks/training.py resnet18 --profile
"""

import argparse
import sys
from collections import defaultdict
from collections.abc import Callable
from contextlib import ExitStack

import numpy as np
import training_workloads
from training_workloads import WORKLOADS
from workers import Worker, machine, medians

CASES = ("mlp", "cnn", "kipf")
TIMES_EAGER = {"mlp": 2.0, "cnn": 1.5, "kipf": 2.0}
# A real workload must be this many times as fast as the faster peer, with no more memory.
TIMES_PEERS = 1.3
# "whole" compiles a small network's update with its loss, as one graph.
ENGINES = ("ferrule", "eager", "compile", "whole")
# Enough to pass a short last batch, so that nothing is compiled while the clock runs.
WARM_STEPS = 70
WORKLOAD_STEPS = 4


def step_and_batches(case: str, engine: str, threads: int, dynamic: bool) -> tuple:
    if case in WORKLOADS:
        if engine == "ferrule":
            return training_workloads.ferrule_step(case, threads, dynamic), training_workloads.batches(case)
        return training_workloads.torch_step(case, threads, engine), training_workloads.batches(case)
    from training_cases import data, endless_batches, ferrule_step, network, torch_step

    samples = data(case)
    model = network(case, samples)
    step = ferrule_step(case, model, threads) if engine == "ferrule" else torch_step(case, model, threads, engine)
    return step, endless_batches(samples)


def prepare(case: str, engine: str, threads: int, dynamic: bool) -> Callable:
    step, batches = step_and_batches(case, engine, threads, dynamic)
    first_losses = [step(*next(batches)) for _ in range(WORKLOAD_STEPS if case in WORKLOADS else WARM_STEPS)][:10]

    def run() -> list[float]:
        step(*next(batches))
        return first_losses

    return run


def print_profile(case: str, threads: int, dynamic: bool) -> None:
    from ferrule.tooling.profile import profile

    step, batches = step_and_batches(case, "ferrule", threads, dynamic)
    step(*next(batches))
    times, _ = profile(step.program, step.last_feeds(), 3)
    total = sum(each.seconds for each in times)
    print(f"\n{case}: {total * 1e3:.1f} ms in {len(times)} kernels")
    for describe in (lambda work: work.kernel, lambda work: f"{work.kernel} {list(work.shape)}"):
        groups = defaultdict(lambda: np.zeros(4))
        for each in times:
            groups[describe(each.work)] += [each.seconds, 1, each.work.operations, each.work.traffic]
        print("\n| Kernel | Count | ms | Share | GFLOP/s | GB/s |\n" + "| --- " * 6 + "|")
        for name, (seconds, count, operations, traffic) in sorted(groups.items(), key=lambda pair: -pair[1][0])[:30]:
            rates = " | ".join(f"{amount / max(seconds, 1e-9) / 1e9:.0f}" for amount in (operations, traffic))
            print(f"| {name} | {count:.0f} | {seconds * 1e3:.2f} | {seconds / total:.1%} | {rates} |")


def compare(case: str, options: argparse.Namespace) -> bool:
    """Print a row for each engine. Returns whether the case's target holds against those that ran."""
    engines = [name for name in ENGINES if name in options.engines and not (name == "whole" and case in WORKLOADS)]
    with ExitStack() as stack:
        workers = [
            stack.enter_context(Worker(prepare, case, engine, options.threads, options.dynamic)) for engine in engines
        ]
        rounds = options.rounds if options.rounds is not None else 5 if case in WORKLOADS else 15
        times = medians(workers, rounds) if rounds else [np.nan] * len(workers)
    first, holds, label = workers[0], engines[0] == "ferrule" and len(engines) > 1, case
    if case in CASES:
        from training_cases import has_real_data

        label += "" if has_real_data(case) else " (random data)"
    for engine, worker, seconds in zip(engines, workers, times, strict=True):
        difference, ratio = np.max(abs(np.divide(worker.result, first.result) - 1)), seconds / times[0]
        needed = TIMES_PEERS if case in WORKLOADS else TIMES_EAGER[case] if engine == "eager" else 1
        is_leaner = case not in WORKLOADS or first.megabytes <= worker.megabytes
        faults = {"the losses differ": not difference <= 1e-3, "too slow": ratio < needed, "more memory": not is_leaner}
        missed = [] if worker is first else [fault for fault, is_there in faults.items() if is_there]
        holds &= not missed and bool(rounds)
        verdict = "" if worker is first else ", ".join(missed) or ("holds" if rounds else "not timed")
        print(
            f"| {label} | {engine} | {seconds * 1e3:.3f} | {ratio:.2f} | {worker.megabytes:.0f} | {difference:.0e} "
            f"| {verdict} |",
            flush=True,
        )
    return holds


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("cases", nargs="*", help=f"some of {', '.join(CASES + WORKLOADS)}; by default all")
    parser.add_argument("--engines", nargs="+", choices=ENGINES, default=ENGINES)
    parser.add_argument("--threads", type=int, default=2)
    parser.add_argument("--rounds", type=int, help="turns that each engine takes; 0 compares only losses and memory")
    parser.add_argument("--dynamic", action="store_true", help="compile ferrule's real workloads for any size")
    parser.add_argument("--profile", action="store_true", help="only print ferrule's time by kernel")
    parser.add_argument("--check", action="store_true", help="exit with 1 unless every target holds")
    options = parser.parse_args()
    if unknown := set(options.cases) - {*CASES, *WORKLOADS}:
        parser.error(f"there is no case {min(unknown)!r}")
    cases = options.cases or CASES + WORKLOADS

    if options.profile:
        for case in cases:
            print_profile(case, options.threads, options.dynamic)
        return 0
    print(machine(options.threads, "ferrule", "torch"))
    print("| Network | Engine | Step, ms | Times the first | Peak, MB | Difference in losses | Target |")
    print("| --- " * 7 + "|")
    results = [compare(case, options) for case in cases]
    return int(options.check and not all(results))


if __name__ == "__main__":
    sys.exit(main())
