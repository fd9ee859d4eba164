"""How long a model takes to open as .ferrule and as ONNX, in a new process, with the files in the page cache."""

import argparse
import os
import statistics
import subprocess
import sys
import tempfile
from pathlib import Path

import models

import ferrule

MOST_RATIO = 0.2
# `load` may put off building the nodes, so the time until they are all there is given too.
PROBE = """
import sys, time, ferrule
start = time.perf_counter()
graph = ferrule.load(sys.argv[1])
loaded = time.perf_counter()
graph.nodes()
print(loaded - start, time.perf_counter() - start)
"""


def probe(path: Path, environment: dict[str, str]) -> list[float]:
    command = [sys.executable, "-c", PROBE, str(path)]
    return [*map(float, subprocess.check_output(command, env=os.environ | environment).split())]


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", nargs="?", default="smollm2", help="a benchmark model's name, or an ONNX file")
    parser.add_argument("--rounds", type=int, default=5)
    arguments = parser.parse_args()
    original = Path(arguments.model) if arguments.model.endswith(".onnx") else models.path(arguments.model)
    worst = 0.0
    print("| Model cache | Until | ONNX, s | .ferrule, s | Ratio |\n| --- | --- | --- | --- | --- |")
    with tempfile.TemporaryDirectory() as folder:
        ferrule.save(ferrule.load(original), native := Path(folder, "model.ferrule"))
        for cache, environment in ("off", {"FERRULE_CACHE_MB": "0"}), ("warm", {"FERRULE_CACHE_DIR": folder}):
            # The first round fills the cache, and is not counted.
            rounds = [[probe(path, environment) for path in (original, native)] for _ in range(arguments.rounds + 1)]
            for column, until in enumerate(["`load` returns", "all nodes are built and all weights checked"]):
                theirs, ours = (statistics.median(times[side][column] for times in rounds[1:]) for side in (0, 1))
                print(f"| {cache} | {until} | {theirs:.3f} | {ours:.3f} | {ours / theirs:.2f} |")
                worst = worst if column else max(worst, ours / theirs)
    return int(worst > MOST_RATIO)


if __name__ == "__main__":
    sys.exit(main())
