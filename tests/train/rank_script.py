"""Trains the same on any number of ranks, with 8 samples to a batch among them, and saves what each ends with."""

import sys
from pathlib import Path

import numpy as np
from mpi4py import MPI

from ferrule import nn, train


class Model(nn.Module):
    def __init__(self):
        self.messages, self.head = nn.Kipf(3, nn.tanh), nn.Dense(1)

    def __call__(self, graphs):
        graphs = self.messages(graphs)
        return graphs, self.head(nn.sum_vertices(graphs))


FAILURES = {
    "error": lambda *_: 1 / 0,
    "exit": lambda *_: sys.exit("bad data"),
    "quiet exit": lambda *_: sys.exit(),
    "finalize": lambda *_: MPI.Finalize(),
}


def main(folder, failure=None, failing_rank="1"):
    world, generator = MPI.COMM_WORLD, np.random.default_rng(0)
    sizes, results = generator.integers(2, 9, 19), {}
    graphs = [nn.GraphData(generator.normal(size=(n, 3)), [(i, i + 1) for i in range(n - 1)]) for n in sizes]
    data = (graphs, ([graph.vertices[::-1] for graph in graphs], sizes / 4))
    # The last batch has 3 samples, which two ranks share unevenly, or 1, which leaves a rank with none.
    for count, device in ((19, "cpu"), (17, "reference")):
        for epochs in (2, 3):
            model = Model()
            history = train.fit(
                model,
                *train.take(data, 0, count),
                loss=train.mse,
                optimizer=train.SGD(0.05, momentum=0.9, clip_norm=1),
                batch_size=8 // world.size,
                epochs=epochs,
                validation=train.take(data, 0, 9) if device == "reference" else None,
                callbacks=[FAILURES[failure]] if failure and world.rank == int(failing_rank) else [],
                checkpoint=folder / f"{count} on {world.size}.ferrule",
                device=device,
            )
        parts = [*history.values(), *(variable.value.ravel() for variable in model.variables().values())]
        results[str(count)] = np.concatenate(parts)
    # Far from zero, so that float32 sums over the ranks would lose the variance.
    x = generator.normal(size=(19, 1))
    settings = {"loss": train.mse, "metrics": [train.r2_score], "device": "reference", "progress": False}
    model = nn.Sequential(nn.Dense(1), lambda y: y + 1000)
    history = train.fit(model, x, x + 1000, optimizer=train.SGD(), batch_size=8 // world.size, **settings)
    results["r2"] = history["r2_score"]
    # Batch norm takes the statistics of all ranks: with an uneven last batch, and with one that leaves a rank nothing.
    images, y = generator.normal(3, 2, (19, 2, 3)), generator.normal(size=(19, 1))
    for count, device, accumulate in ((19, "cpu", 1), (17, "reference", 2)):
        model = nn.Sequential(nn.Conv(2, 1), nn.BatchNorm(), nn.tanh, nn.flatten, nn.Dense(1))
        settings = {"loss": train.mse, "device": device, "progress": False, "epochs": 2, "accumulate": accumulate}
        train.fit(model, images[:count], y[:count], optimizer=train.SGD(0.1), batch_size=8 // world.size, **settings)
        results[f"norm {count}"] = np.concatenate([variable.value.ravel() for variable in model.variables().values()])
    # Each rank has batches of its own, and the second runs out first.
    model, share = nn.Dense(1), 8 // world.size
    own = [(x[at : at + share], y[at : at + share]) for at in range(world.rank * share, 19, 8)]
    train.fit(model, iter(own), loss=train.mse, optimizer=train.SGD(0.1), device="reference", progress=False)
    results["stream"] = model.weight.value
    np.savez(folder / f"{world.rank} of {world.size}.npz", **results)


if __name__ == "__main__":
    main(Path(sys.argv[1]), *sys.argv[2:])
