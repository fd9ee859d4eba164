"""A service's first requests, whose sizes keep changing, beside ONNX Runtime. It needs the `benchmark` extra."""

import argparse
import importlib
import multiprocessing
import os
import statistics
import tempfile
import time
from collections.abc import Iterator
from concurrent.futures import ProcessPoolExecutor

import models
import numpy as np
from workers import machine, peak_megabytes

NAMES = ["minilm", "ocr_recognise", "ocr_detect", "piper", "smollm2"]


def requests(name: str, count: int, seed: int) -> Iterator[dict[str, np.ndarray]]:
    """Cut from, or repeated from, the feeds of the latency benchmark."""
    rng, usual = np.random.default_rng(seed), models.feeds("smollm2_prefill" if name == "smollm2" else name)

    def sized(array: np.ndarray, sizes: dict[int, int]) -> np.ndarray:
        for axis, size in sizes.items():
            array = np.take(array, np.arange(size), axis, mode="wrap")
        return array

    for _ in range(count):
        batch, length = int(rng.integers(1, 9)), int(rng.integers(8, 129))
        if name == "minilm":
            yield {key: sized(array, {0: batch, 1: 2 * length}) for key, array in usual.items()}
        elif name == "ocr_recognise":
            yield {"x": sized(usual["x"], {0: batch, 3: 6 * length})}
        elif name == "ocr_detect":
            yield {"x": sized(usual["x"], {2: 32 * (8 + 2 * batch), 3: 32 * (8 + length // 6)})}
        elif name == "piper":
            yield usual | {"input": sized(usual["input"], {1: length}), "input_lengths": np.array([length])}
        else:
            yield {key: array[:, :length] if array.ndim == 2 else array for key, array in usual.items()}


def serve(engine: str, name: str, options: argparse.Namespace, seed: int) -> tuple[float, float, float]:
    """Seconds to the first result and for all requests, from before the import; and the peak of memory."""
    path, stream = str(models.path(name)), list(requests(name, options.requests, seed))
    start, times = time.perf_counter(), []
    ort = importlib.import_module(engine)
    settings = ort.SessionOptions()
    settings.intra_op_num_threads, settings.log_severity_level = options.threads, 3
    session = ort.InferenceSession(path, settings)
    for feeds in stream:
        session.run(None, feeds)
        times.append(time.perf_counter() - start)
    return times[0], times[-1], peak_megabytes()


def in_new_process(*arguments) -> tuple[float, float, float]:
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        return pool.submit(serve, *arguments).result()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*", default=NAMES, help=f"some of: {', '.join(NAMES)}")
    parser.add_argument("--threads", type=int, default=2)
    parser.add_argument("--requests", type=int, default=40)
    parser.add_argument("--rounds", type=int, default=3)
    options = parser.parse_args()
    print(machine(options.threads, "ferrule", "onnxruntime"), end="\n\n")
    engines = "ferrule, empty cache", "ferrule, used cache", "ONNX Runtime"
    print(f"| Model | {' | '.join(engines)} | Lead, used cache |\n| --- | ---: | ---: | ---: | ---: |")
    leads = []
    for name in options.names:
        trials = []
        for seed in range(options.rounds):
            with tempfile.TemporaryDirectory() as folder:
                os.environ["FERRULE_CACHE_DIR"] = folder
                order = "ferrule.ort", "ferrule.ort", "onnxruntime"
                trials.append([in_new_process(engine, name, options, seed) for engine in order])
        leads.append(statistics.median(theirs[1] / used[1] for _, used, theirs in trials))
        cells = [f"{first:.2f} s, {total:.1f} s, {peak:.0f} MB" for first, total, peak in np.median(trials, 0)]
        print(f"| {name} | {' | '.join(cells)} | {leads[-1]:.2f} |", flush=True)
    print(f"| **Geometric mean** | | | | **{statistics.geometric_mean(leads):.2f}** |")


if __name__ == "__main__":
    main()
