"""First and second derivatives on the CPU against PyTorch's.

PYTHONPATH=tests python tests/autodiff/against_pytorch.py
"""

import sys

import numpy as np
import torch
from support.autodiff.cases import CASES
from support.autodiff.differences import run

import ferrule


def weighted_sum(values):
    return sum((value.reshape(-1) * 0.25 + torch.arange(value.numel()) % 7).sin().sum() for value in values)


def main():
    worst = 0.0
    for name, case in CASES.items():
        if case.pytorch is None:
            continue
        feeds = case.feeds(np.float64)
        inputs = [torch.tensor(array, requires_grad=True) for array in feeds.values()]
        values = [case.pytorch(torch, *inputs)]
        for order in (0, 1):
            loss = weighted_sum(values) + 0 * sum(x.sum() for x in inputs)
            values = torch.autograd.grad(loss, inputs, create_graph=True)
            ours = run(ferrule.grad(case.graph(np.float64, order)), feeds, "cpu")
            error = np.max([np.abs(a - b.detach().numpy()).max() for a, b in zip(ours, values, strict=True)])
            print(f"{name:28} derivative {order + 1}: largest difference {error:.1e}")
            worst = np.maximum(worst, error)
    return int(not worst < 1e-8)


if __name__ == "__main__":
    sys.exit(main())
