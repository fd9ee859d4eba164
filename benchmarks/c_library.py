"""Models as C libraries: their size and memory, a run beside Python's, and the first result beside ONNX Runtime's.

It needs Linux, a C compiler and the `benchmark` extra, and fails if a figure misses its limit.
"""

import argparse
import os
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import models
import numpy as np
from workers import Worker, machine, medians

NAMES = ["resnet50", "resnet50_int8", "minilm", "silero_vad"]
STATE = {"silero_vad": {"state": "stateN"}}
MOST_CODE_BYTES, MOST_MEMORY, MOST_START = 1e6, 1.1, 0.25
# A process takes up to 2 MB before it has a model, which is over a tenth of any smaller one.
LEAST_JUDGED_BYTES = 20e6
# Both sides run the same code, so their medians differ by noise alone.
MOST_RUN = 1.02

# It prints how long it took once Python, the modules and the inputs were loaded.
ON_ONNXRUNTIME = """
import sys, time, numpy, onnxruntime
feeds, settings = dict(numpy.load(sys.argv[2])), onnxruntime.SessionOptions()
settings.intra_op_num_threads, settings.log_severity_level = int(sys.argv[3]), 3
began = time.perf_counter()
session = onnxruntime.InferenceSession(sys.argv[1], settings)
session.run(None, feeds)
print(time.perf_counter() - began, flush=True)
"""


def on_python(name: str, threads: int):
    import ferrule

    program = ferrule.compile(ferrule.load(models.path(name)), threads=threads, state=STATE.get(name))
    feeds = {key: array for key, array in models.feeds(name).items() if key not in STATE.get(name, ())}
    return lambda: program.run(feeds)


class Process:
    """A program that has printed its first line. Its `pipe` is as `workers.medians` expects."""

    def __init__(self, *command) -> None:
        began = time.perf_counter()
        self.process = subprocess.Popen(map(str, command), stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True)
        self.first = self.recv()
        self.first_seconds, self.pipe = time.perf_counter() - began, self

    def send(self, seconds: float) -> None:
        print(seconds, file=self.process.stdin, flush=True)

    def recv(self) -> list[float]:
        if not (line := self.process.stdout.readline()):
            raise SystemExit(f"{self.process.args[0]} ended with {self.process.wait()}")
        return list(map(float, line.split()))

    def __enter__(self) -> "Process":
        return self

    def __exit__(self, *_) -> None:
        self.process.communicate()


def measure(name: str, folder: Path, options: argparse.Namespace) -> list[str]:
    """Prints a row, and returns the limits that were missed."""
    import ferrule

    graph, state, feeds = ferrule.load(models.path(name)), STATE.get(name, {}), models.feeds(name)
    fed = {key: feeds[key] for key in graph.inputs if key not in state}
    library = ferrule.build(graph, folder, name="net", state=state)
    linking = "-O2", f"-I{folder}", Path(__file__).with_suffix(".c"), library.object, "-lm", "-pthread"
    subprocess.run([os.environ.get("CC", "cc"), *linking, "-o", folder / "program"], check=True)
    (folder / "inputs").write_bytes(b"".join(np.array(x.shape, np.int64).tobytes() + x.tobytes() for x in fed.values()))
    in_c = folder / "program", library.weights, options.threads, folder / "inputs"

    program = ferrule.compile(graph, threads=options.threads, state=state)
    program.run(fed)
    needed = program.statistics["weight_bytes"] + program.statistics["working_bytes"]
    with Process(*in_c) as process:
        before, peak = (1024 * kilobytes for kilobytes in process.first)
    code = library.object.stat().st_size
    cells = [f"{code / 1e3:.0f}", *(f"{size / 1e6:.1f}" for size in (needed, peak, before))]
    limits = {"code": code < MOST_CODE_BYTES, "memory": needed < LEAST_JUDGED_BYTES or peak <= MOST_MEMORY * needed}

    if not options.sizes_only:
        with Process(*in_c) as process, Worker(on_python, name, options.threads) as worker:
            run, python_run = medians([process, worker], options.rounds)
        np.savez(folder / "feeds.npz", **feeds)
        in_peer = sys.executable, "-c", ON_ONNXRUNTIME, models.path(name), folder / "feeds.npz", options.threads
        starts = []
        for _ in range(options.rounds):
            with Process(*in_c) as ours:
                pass
            with Process(*in_peer) as theirs:
                starts.append((ours.first_seconds, theirs.first_seconds, *theirs.first))
        start, peer_start, peer_session = map(statistics.median, zip(*starts, strict=True))
        cells += [f"{1e3 * seconds:.4g}" for seconds in (run, python_run, start, peer_start, peer_session)]
        limits |= {"run": run <= MOST_RUN * python_run, "start": name != "resnet50" or start <= MOST_START * peer_start}
    print(f"| {name} | {' | '.join(cells)} |", flush=True)
    return [f"{name}: {figure}" for figure, holds in limits.items() if not holds]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*", default=NAMES)
    parser.add_argument("--threads", type=int, default=2)
    parser.add_argument("--rounds", type=int, default=10)
    parser.add_argument("--sizes-only", action="store_true", help="time nothing")
    options = parser.parse_args()
    if unknown := set(options.names) - set(models.NAMES):
        parser.error(f"there is no model {', '.join(sorted(unknown))}")
    print(machine(options.threads, "ferrule", "onnxruntime"), end="\n\n")
    columns = ["Code, kB", "Weights and arena, MB", "Peak memory, MB", "Of it before `create`, MB"]
    if not options.sizes_only:
        columns += ["Run, ms", "From Python, ms", "First result, ms", "ONNX Runtime, ms", "Of it after imports, ms"]
    print(f"| Model | {' | '.join(columns)} |\n| --- |{' ---: |' * len(columns)}")
    missed = []
    for name in options.names:
        with tempfile.TemporaryDirectory() as folder:
            missed += measure(name, Path(folder), options)
    if missed:
        raise SystemExit(f"over the limit: {', '.join(missed)}")


if __name__ == "__main__":
    main()
