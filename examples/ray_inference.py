"""Classify Fashion-MNIST with a saved model in a pool of Ray Data actors, each of which compiles it once.

pip install "ray[data]"
python examples/fashion_mnist.py --epochs 1
python examples/ray_inference.py fashion.onnx
"""

import argparse
import os
import site
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import numpy as np
from example_data import FASHION_FOLDER, fashion_mnist

import ferrule


class Classifier:
    def __init__(self, model: bytes) -> None:  # The file's bytes, since the actors may be on other machines.
        graph = ferrule.load(model)
        self.input, self.program = next(iter(graph.inputs)), ferrule.compile(graph, threads=1)

    def __call__(self, batch: dict[str, np.ndarray]) -> dict[str, np.ndarray]:
        (logits,) = self.program.run({self.input: batch["image"]}).values()
        return {"right": logits.argmax(1) == batch["label"], "process": np.full(len(logits), os.getpid())}


@contextmanager
def private_cluster(processors: int) -> Iterator[None]:
    """Ray on this machine alone, talking to nobody else. To use a running cluster, call `ray.init(address)` instead."""
    with tempfile.TemporaryDirectory() as home:
        # Even with usage statistics off, Ray asks cloud metadata servers where it runs unless this file exists.
        Path(home, "ray_bootstrap_config.yaml").write_text("{}")
        os.environ.update(HOME=home, PYTHONUSERBASE=site.getuserbase(), RAY_USAGE_STATS_ENABLED="0")
        os.environ["RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER"] = "0"  # On any system, this keeps it to the loopback address.
        import ray

        with ray.init("local", num_cpus=processors, include_dashboard=False):
            yield


def classify(model: bytes, images: np.ndarray, labels: np.ndarray, actors: int):
    import ray.data

    rows = [{"image": image, "label": label} for image, label in zip(images, labels, strict=True)]
    dataset, pool = ray.data.from_items(rows, override_num_blocks=20), ray.data.ActorPoolStrategy(size=actors)
    return dataset.map_batches(
        Classifier, fn_constructor_args=[model], batch_size=250, compute=pool, num_cpus=1
    ).to_pandas()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("model", type=Path)
    parser.add_argument("--actors", type=int, default=2)
    parser.add_argument("--data", default=FASHION_FOLDER)
    options = parser.parse_args()

    model, (images, labels) = options.model.read_bytes(), fashion_mnist("t10k", options.data)
    with private_cluster(options.actors + 1):
        results = classify(model, images, labels, options.actors)
    print(f"{len(results)} images in {results['process'].nunique()} processes, accuracy {results['right'].mean():.2%}")


if __name__ == "__main__":
    main()
