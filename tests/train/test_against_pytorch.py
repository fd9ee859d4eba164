from pathlib import Path

import numpy as np
import pytest
from support.training import LAYERS, LOSSES, OPTIMIZERS, Probe, pattern

from ferrule import nn, train

RECORDED = dict(np.load(Path(__file__).with_name("pytorch.npz")))
on_devices = pytest.mark.parametrize("device", ["reference", "cpu"])


def loss_and_gradients(model, variables, loss, inputs, targets, device):
    before = [variable.value for variable in variables]
    value = train.Step(model, loss, train.SGD(1.0), device=device)(inputs, targets)
    return np.concatenate([[value], *((old - new.value).ravel() for old, new in zip(before, variables, strict=True))])


@on_devices
@pytest.mark.parametrize("name", LAYERS)
def test_layer(name, device):
    probe = Probe(name)
    variables = [variable for variable in probe.variables().values() if variable.trainable]
    found = loss_and_gradients(probe, variables, lambda total: total, probe.data, None, device)
    np.testing.assert_allclose(found, RECORDED[name], rtol=1e-4, atol=3e-5)


@on_devices
@pytest.mark.parametrize("name", LOSSES)
def test_loss(name, device):
    offset, (loss, targets) = nn.Variable(np.zeros((4, 3))), LOSSES[name]
    found = loss_and_gradients(lambda x: x + offset(), [offset], loss, pattern((4, 3)) * 2, targets, device)
    np.testing.assert_allclose(found, RECORDED[name], rtol=1e-5, atol=1e-6)


@on_devices
@pytest.mark.parametrize("name", OPTIMIZERS)
def test_optimizer(name, device):
    model = nn.Dense(2, initializer=pattern((3, 2), 2), bias_initializer=pattern((2,), 2))
    step = train.Step(model, train.mse, OPTIMIZERS[name], device=device)
    for number in range(1, 9):
        step(pattern((4, 3), number), pattern((4, 2)))
    np.testing.assert_allclose([*model.weight.value.flat, *model.bias.value], RECORDED[name], atol=1e-5)
