"""Four real models as C programs, here and under qemu, against Python. Run it with PYTHONPATH=tests:benchmarks."""

import argparse
import sys
import tempfile

import models
import numpy as np
from support.c_library.driving import Driver, run

import ferrule

STATE = {"silero_vad": {"state": "stateN"}}
# Another processor sums in another order. In 8 bits, one activation that rounds the other way moves all that follow.
TOLERANCES = {"resnet50": 1e-4, "minilm": 1e-4, "silero_vad": 1e-4, "resnet50_int8": 0.05}


def runs_of(name, graph, is_emulated):
    if name == "silero_vad":
        return [{key: x for key, x in models.feeds(name, seed=seed).items() if key != "state"} for seed in range(3)]
    if name == "minilm":
        sizes = [(1, 7), (2, 5)] if is_emulated else [(1, 128), (2, 37), (1, 9)]
        return [{key: x[:rows, :length] for key, x in models.feeds(name, 2).items()} for rows, length in sizes]
    ((key, image),) = models.feeds(name).items()
    is_open = not isinstance(graph.inputs[key].shape[-1], int)
    return [{key: image[..., :64, :64] if is_emulated and is_open else image}]


def check(name, target):
    graph, state = ferrule.load(models.path(name)), STATE.get(name)
    program, runs = ferrule.compile(graph, state=state), runs_of(name, graph, target != "host")
    with tempfile.TemporaryDirectory() as folder:
        driver = Driver(graph, folder, target, state=state)
        answers = driver(*(run(*(feeds[key] for key in graph.inputs if key in feeds)) for feeds in runs), threads=2)
        code = driver.library.object.stat().st_size
    errors = []
    for feeds, answer in zip(runs, answers, strict=True):
        assert not answer.status, answer.message
        for key, wanted in program.run(feeds).items():
            assert answer.tensors[key].shape == wanted.shape
            errors.append(np.abs(answer.tensors[key] - wanted).max() / np.abs(wanted).max())
    is_right = np.max(errors) <= (0 if target == "host" else TOLERANCES[name])
    print(f"{name:14} {target:16} {code / 1e3:4.0f} kB  error {np.max(errors):.1e}  {'ok' if is_right else 'WRONG'}")
    return is_right


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*", default=list(TOLERANCES))
    parser.add_argument("--targets", nargs="+", default=["host", "aarch64-dotprod"])
    options = parser.parse_args()
    sys.exit(sum(not check(name, target) for target in options.targets for name in options.names))
