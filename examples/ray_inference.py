"""Classify Fashion-MNIST with a saved model in a pool of Ray Data actors, each of which compiles it once.

pip install "ray[data]"
python examples/fashion_mnist.py --epochs 1
python examples/ray_inference.py fashion.onnx
"""

import argparse
import os
from pathlib import Path

import numpy as np
from example_data import FASHION_FOLDER, fashion_mnist

import ferrule

os.environ["RAY_USAGE_STATS_ENABLED"] = "0"


class Classifier:
    def __init__(self, model: bytes) -> None:  # The file's bytes, since the actors may be on other machines.
        graph = ferrule.load(model)
        self.input, self.program = next(iter(graph.inputs)), ferrule.compile(graph, threads=1)

    def __call__(self, batch: dict[str, np.ndarray]) -> dict[str, np.ndarray]:
        (logits,) = self.program.run({self.input: batch["image"]}).values()
        return {"right": logits.argmax(1) == batch["label"], "process": np.full(len(logits), os.getpid())}


def main() -> None:
    import ray

    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("model", type=Path)
    parser.add_argument("--actors", type=int, default=2)
    parser.add_argument("--address", default="local", help="of a running cluster; by default one is started here")
    parser.add_argument("--data", default=FASHION_FOLDER)
    options = parser.parse_args()

    images, labels = fashion_mnist("t10k", options.data)
    own = {"num_cpus": options.actors + 1, "include_dashboard": False} if options.address == "local" else {}
    ray.init(options.address, **own)
    rows = [{"image": image, "label": label} for image, label in zip(images, labels, strict=True)]
    results = (
        ray.data.from_items(rows, override_num_blocks=20)
        .map_batches(
            Classifier,
            fn_constructor_args=[options.model.read_bytes()],
            batch_size=250,
            compute=ray.data.ActorPoolStrategy(size=options.actors),
            num_cpus=1,
        )
        .to_pandas()
    )
    print(f"{len(results)} images in {results['process'].nunique()} processes, accuracy {results['right'].mean():.2%}")


if __name__ == "__main__":
    main()
