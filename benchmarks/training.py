"""The time of a training step, batching included, against PyTorch's eager mode and torch.compile.

python benchmarks/training.py --check
"""

import argparse
import sys
from collections.abc import Callable
from contextlib import ExitStack

import numpy as np
from training_cases import CASES, data, endless_batches, ferrule_step, has_real_data, network, torch_step
from workers import Worker, machine, medians

TIMES_EAGER = {"mlp": 2.0, "cnn": 1.5, "kipf": 2.0}
ENGINES = ("ferrule", "eager", "compile", "whole")
# Enough to pass a short last batch, so that nothing is compiled while the clock runs.
WARM_STEPS = 70


def prepare(case: str, engine: str, threads: int) -> Callable:
    samples = data(case)
    model, batches = network(case, samples), endless_batches(samples)
    step = ferrule_step(case, model, threads) if engine == "ferrule" else torch_step(case, model, threads, engine)
    first_losses = [step(*next(batches)) for _ in range(WARM_STEPS)][:10]

    def run() -> list[float]:
        step(*next(batches))
        return first_losses

    return run


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("cases", nargs="*", help=f"some of {', '.join(CASES)}; by default all")
    parser.add_argument("--threads", type=int, default=2)
    parser.add_argument("--rounds", type=int, default=15)
    parser.add_argument("--check", action="store_true", help="exit with 1 unless every target holds")
    options = parser.parse_args()
    if unknown := set(options.cases) - set(CASES):
        parser.error(f"there is no case {min(unknown)!r}")

    print(machine(options.threads, "ferrule", "torch"))
    print("| Network | ferrule, µs | Eager, µs | torch.compile, µs | Against eager | Against torch.compile | Target |")
    print("| --- " * 7 + "|")
    all_hold = True
    for case in options.cases or CASES:
        with ExitStack() as stack:
            workers = [stack.enter_context(Worker(prepare, case, engine, options.threads)) for engine in ENGINES]
            ours, eager, *compiled = (seconds * 1e6 for seconds in medians(workers, options.rounds))
        agree = all(np.allclose(workers[0].result, worker.result, rtol=1e-3, atol=0) for worker in workers)
        holds = agree and eager / ours >= TIMES_EAGER[case] and min(compiled) > ours
        all_hold &= holds
        label = case if has_real_data(case) else f"{case} (random data)"
        print(
            f"| {label} | {ours:.0f} | {eager:.0f} | {min(compiled):.0f} "
            f"| {eager / ours:.2f} | {min(compiled) / ours:.2f} "
            f"| {'holds' if holds else 'missed' if agree else 'the losses differ'} |",
            flush=True,
        )
    return int(options.check and not all_hold)


if __name__ == "__main__":
    sys.exit(main())
