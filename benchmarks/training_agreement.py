"""Whether training gives what PyTorch's does. It exits with 1 if not.

python benchmarks/training_agreement.py steps        # 50 losses of each network, from equal weights and batches
python benchmarks/training_agreement.py molecules    # The held-out error against PyTorch Geometric's
"""

import argparse
import itertools
import sys

import numpy as np
import torch
from training_cases import CASES, data, endless_batches, example_data, ferrule_step, network, solubility, torch_step

from ferrule import train

STEPS, EPOCHS = 50, 100


def steps_agree() -> bool:
    worst = []
    for case in CASES:
        samples = data(case)
        model = network(case, samples)
        theirs, ours = torch_step(case, model, 1), ferrule_step(case, model, 1)
        losses = np.array(
            [(ours(*batch), theirs(*batch)) for batch in itertools.islice(endless_batches(samples), STEPS)]
        )
        worst.append(np.abs(losses[:, 0] / losses[:, 1] - 1).max())
        print(f"{case}: from {losses[0, 0]:.4f} to {losses[-1, 0]:.4f}, largest relative difference {worst[-1]:.1e}")
    return bool(np.max(worst) < 1e-3)


def geometric_error(arrays: list[np.ndarray], seen: tuple, unseen: tuple, seed: int) -> float:
    """The example's model, first weights, schedule and batches, with PyTorch Geometric's layers and batching."""
    from torch_geometric.data import Batch, Data
    from torch_geometric.nn import GCNConv, global_add_pool

    layers = [GCNConv(*array.shape) for array in arrays[0:6:2]]
    head = torch.nn.Linear(*arrays[6].shape)
    weights = [*(weight for layer in layers for weight in (layer.lin.weight, layer.bias)), head.weight, head.bias]
    for weight, array in zip(weights, arrays, strict=True):
        weight.data = torch.tensor(array.T.copy())

    def as_data(graphs: list, measured: np.ndarray) -> list:
        return [
            Data(
                torch.tensor(graph.vertices),
                torch.tensor(np.stack([graph.sources, graph.targets])),
                y=torch.tensor([y]),
            )
            for graph, y in zip(graphs, measured, strict=True)
        ]

    def loss_of(molecules: list) -> torch.Tensor:
        batch = Batch.from_data_list(molecules)
        x = batch.x
        for layer in layers:
            x = layer(x, batch.edge_index).relu()
        return torch.nn.functional.mse_loss(head(global_add_pool(x, batch.batch))[:, 0], batch.y)

    molecules, optimizer = as_data(*seen), torch.optim.Adam(weights, 3e-3)
    schedule = torch.optim.lr_scheduler.StepLR(optimizer, 30, 0.3)
    for epoch in range(EPOCHS):
        for numbers in train.batches(np.arange(len(molecules)), 32, shuffle=True, seed=seed, epoch=epoch):
            optimizer.zero_grad()
            loss_of([molecules[number] for number in numbers]).backward()
            torch.nn.utils.clip_grad_norm_(weights, 1)
            optimizer.step()
        schedule.step()
    return loss_of(as_data(*unseen)).sqrt().item()


def molecules_agree(seeds: int) -> bool:
    seen, unseen = (example_data.solubility(part)[::2] for part in ("train", "test"))
    errors = []
    for seed in range(seeds):
        model, optimizer = solubility.network(), train.Adam(train.StepDecay(3e-3, 0.3, epochs=30), clip_norm=1)
        settings = {"loss": train.mse, "optimizer": optimizer, "seed": seed, "progress": False, "threads": 1}
        train.fit(model, *seen, epochs=0, **settings)  # Makes the weights.
        theirs = geometric_error([variable.value for variable in model.variables().values()], seen, unseen, seed)
        train.fit(model, *seen, epochs=EPOCHS, **settings)
        errors.append((train.evaluate(model, *unseen, loss=train.mse)["loss"] ** 0.5, theirs))
        print(f"seed {seed}: held-out error {errors[-1][0]:.4f}, and {theirs:.4f} in PyTorch Geometric", flush=True)
    ours, theirs = np.mean(errors, 0)
    print(f"the means differ by {ours / theirs - 1:+.1%}")
    return abs(ours / theirs - 1) < 0.05


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("what", choices=["steps", "molecules"])
    parser.add_argument("--seeds", type=int, default=3)
    options = parser.parse_args()
    torch.set_num_threads(1)
    sys.exit(not (steps_agree() if options.what == "steps" else molecules_agree(options.seeds)))
