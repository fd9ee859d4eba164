"""Reorg and concatenation of 64 MB, against a plain copy of as many bytes. The aim is 70% of the copy's speed.

python benchmarks/movement.py [--threads N] [--device NAME] [--repeats N]

Like the ops, NumPy's copy makes a new array each time. It has one thread, which is therefore the default here.
"""

import argparse
import statistics
import time
from functools import partial

import numpy as np

import ferrule
from ferrule import ops

BYTES = 64 << 20
AIM = 0.7


def halves(axis, whole, first, second):
    return ops.concat_at(ops.concat_at(whole, first, 0, axis), second, first.shape[axis], axis)


def cases(dtype):
    """A label, the op, and the shapes of its inputs."""

    def batched(*shape):
        return (max(round(BYTES / (np.prod(shape) * dtype.itemsize)), 1), *shape)

    for channels, side, stride in [(8, 256, 2), (64, 26, 2), (3, 384, 3), (3, 448, 4)]:
        shapes = {"NCHW": batched(channels, side, side), "NHWC": batched(side, side, channels)}
        for layout, shape in shapes.items():
            yield f"reorg {layout} by {stride}", partial(ops.reorg, stride=stride, layout=layout), [shape]
    whole = batched(16, 128, 128)
    for axis in (0, 1, 3):
        half = (*whole[:axis], whole[axis] // 2, *whole[axis + 1 :])
        yield f"concatenate on axis {axis}", partial(halves, axis, ops.full(whole, 0, dtype)), [half, half]
    yield "concatenate at an offset", partial(ops.concat_at, offset=3), [whole, (whole[0] // 2, *whole[1:])]


def median_times(calls, repeats):
    """The calls take turns, so that a busy moment costs them alike."""
    times = [[] for _ in calls]
    for _ in range(repeats + 1):
        for call, taken in zip(calls, times, strict=True):
            start = time.perf_counter()
            call()
            taken.append(time.perf_counter() - start)
    return [statistics.median(taken[1:]) for taken in times]


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--threads", type=int, default=1)
    parser.add_argument("--device", default="cpu")
    parser.add_argument("--repeats", type=int, default=15)
    options, rng = parser.parse_args(), np.random.default_rng(0)
    for dtype in map(np.dtype, ("uint8", "float16", "float32")):
        for label, build, shapes in cases(dtype):
            inputs = [ferrule.parameter(str(number), dtype, shape) for number, shape in enumerate(shapes)]
            graph = ferrule.Graph(inputs, {"y": build(*inputs)})
            feeds = {name: rng.integers(0, 99, x.shape, np.uint8).astype(dtype) for name, x in graph.inputs.items()}
            program = ferrule.compile(graph, options.device, threads=options.threads)
            result = program.run(feeds)["y"]
            if result.tobytes() != ferrule.compile(graph, "reference").run(feeds)["y"].tobytes():
                raise SystemExit(f"{label} gives a wrong result")
            ours, copy = median_times([partial(program.run, feeds), result.copy], options.repeats)
            print(
                f"{dtype.name:8} {label:25} {list(shapes[0])!s:21} {result.nbytes / ours / 1e9:5.1f} GB/s  "
                f"{copy / ours:4.0%} of a copy{'' if copy / ours >= AIM else '  below the aim'}"
            )


if __name__ == "__main__":
    main()
