"""Latency at batch 1 beside tinygrad on the same OpenCL device, as a Markdown table.

It needs the `benchmark` and `opencl` extras, and clang, which tinygrad calls. Both take and return NumPy arrays.
"""

import argparse
import os
from contextlib import ExitStack
from importlib.metadata import version
from pathlib import Path

import models
import numpy as np
from workers import Worker, medians


def on_ferrule(path: Path, feeds: dict):
    import ferrule

    program = ferrule.compile(ferrule.load(path), "opencl")
    return lambda: [*program.run(feeds).values()]


def on_tinygrad(path: Path, feeds: dict):
    os.environ["DEV"] = "CL"
    from tinygrad import Tensor, TinyJit
    from tinygrad.nn.onnx import OnnxRunner

    runner = OnnxRunner(path)
    recorded = TinyJit(lambda **inputs: [output.realize() for output in runner(inputs).values()], prune=True)

    def run():
        return [output.numpy() for output in recorded(**{name: Tensor(x).realize() for name, x in feeds.items()})]

    run(), run()  # The second call records the kernels, which later ones replay.
    return run


def main() -> None:
    from ferrule.backends.gpu.opencl.discovery import describe_devices

    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*", default=["resnet50", "minilm"], help="models, by name or by file")
    parser.add_argument("--rounds", type=int, default=10)
    options = parser.parse_args()
    print(f"{describe_devices()['opencl:0']}; tinygrad {version('tinygrad')}, BEAM={os.environ.get('BEAM', 0)}\n")
    print("| Model | ferrule, ms | tinygrad, ms | Lead | Error |")
    print("| --- | ---: | ---: | ---: | ---: |")
    for name in options.names:
        path, name = (Path(name), Path(name).stem) if name.endswith(".onnx") else (models.path(name), name)
        with ExitStack() as stack:
            workers = [stack.enter_context(Worker(on, path, models.feeds(name))) for on in (on_ferrule, on_tinygrad)]
            ours, theirs = medians(workers, options.rounds)
        pairs = zip(workers[0].result, workers[1].result, strict=True)
        error = max(np.abs(a - b).max() / np.abs(b).max() for a, b in pairs)
        print(f"| {name} | {ours * 1e3:.1f} | {theirs * 1e3:.1f} | {theirs / ours:.1f} | {error:.0e} |", flush=True)


if __name__ == "__main__":
    main()
