"""How ferrule's cost changes with open sizes, the batch, the length of attention, and a second busy process."""

import argparse
import sys
from collections.abc import Iterator

import models
import numpy as np
from workers import Worker, machine, medians

import ferrule
from ferrule import ops

THREADS = 2
OPEN_MODELS = ("minilm", "resnet50", "ocr_detect", "ocr_recognise", "smollm2", "silero_vad")

# What is compared, the ratio found, and the most that is allowed.
Finding = tuple[str, float, float]


def model(name: str, batch: int = 1, is_open: bool = False):
    feeds = models.feeds(name, batch)
    shapes = None if is_open else {key: array.shape for key, array in feeds.items()}
    program = ferrule.compile(ferrule.load(models.path(name)), threads=THREADS, shapes=shapes)
    return lambda: program.run(feeds) and None


def attention(length: int):
    q, k, v = inputs = [ferrule.parameter(name, np.float32, (1, 4, length, 64)) for name in "qkv"]
    program = ferrule.compile(ferrule.Graph(inputs, {"y": ops.softmax(q @ ops.move_axis(k, -1, -2) / 8) @ v}))
    feeds = {name: np.ones((1, 4, length, 64), np.float32) for name in "qkv"}
    return lambda: program.run(feeds) and None


def time_ratio(first: tuple, second: tuple, rounds: int) -> float:
    with Worker(model, *first) as one, Worker(model, *second) as other:
        times = medians([one, other], rounds)
    return times[0] / times[1]


def findings(rounds: int) -> Iterator[Finding]:
    for name in OPEN_MODELS:
        yield f"{name}: open sizes over fixed ones", time_ratio((name, 1, True), (name, 1), rounds), 1.1
    for name in ("resnet50", "minilm"):
        yield f"{name}: batch 10 over batch 1", time_ratio((name, 10), (name, 1), rounds), 10

    peaks = []
    for length in (4096, 8192, 16384):
        with Worker(attention, length) as worker:
            peaks.append(worker.megabytes)
    # Doubling the length doubles this growth if memory is linear, and quadruples it if scores are stored.
    yield "attention: memory added from 8k to 16k, over 4k to 8k", (peaks[2] - peaks[1]) / (peaks[1] - peaks[0]), 2.5

    for name in ("resnet50", "minilm"):
        with Worker(model, name) as one, Worker(model, name) as other:
            rates = np.zeros(2)
            for _ in range(rounds):
                for index, workers in enumerate([[one], [one, other]]):
                    for worker in workers:
                        worker.pipe.send(0.5)
                    rates[index] += sum(1 / np.mean(worker.pipe.recv()) for worker in workers)
        yield f"{name}: throughput of one process over that of two together", rates[0] / rates[1], 1 / 0.8


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, epilog="Run it on two cores, with taskset if there are more.")
    parser.add_argument("--rounds", type=int, default=12)
    options = parser.parse_args()
    print(machine(THREADS, "ferrule"), "\n\n| Ratio | Measured | Allowed |\n| --- | ---: | ---: |")
    misses = 0
    for label, ratio, limit in findings(options.rounds):
        print(f"| {label} | {ratio:.2f} | {limit:g} |", flush=True)
        misses += ratio > limit
    return int(misses > 0)


if __name__ == "__main__":
    sys.exit(main())
