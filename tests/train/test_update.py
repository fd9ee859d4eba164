"""Gradient accumulation, and updates of only some rows."""

import numpy as np
import pytest
from support.kernels import kernels_of

import ferrule
from ferrule import autodiff, nn, ops, train
from ferrule.nn.variables import Trace, tracing

RANDOM = np.random.default_rng(0)
TOKENS, TARGETS = RANDOM.integers(0, 12, (22, 3)), RANDOM.normal(size=(22, 3, 2)).astype(np.float32)


def network(sparse=False):
    return nn.Sequential(nn.Embedding(40, 16, sparse=sparse), nn.Dense(2))


def weights(model):
    return np.concatenate([variable.value.ravel() for variable in model.variables().values()])


@pytest.mark.parametrize(("sparse", "device"), [(False, "cpu"), (True, "reference")])
def test_accumulated_batches_equal_larger_ones(sparse, device):
    small, large = network(sparse), network(sparse)
    options = {"loss": train.mse, "optimizer": train.Adam(0.05, clip_norm=1), "epochs": 2, "progress": False}
    train.fit(small, TOKENS, TARGETS, batch_size=4, accumulate=4, device=device, **options)
    train.fit(large, TOKENS, TARGETS, batch_size=16, device="reference", **options)
    np.testing.assert_allclose(weights(small), weights(large), atol=1e-5)


@pytest.mark.parametrize(("sparse", "accumulate"), [(False, 3), (True, 1)])
def test_a_checkpoint_between_updates(sparse, accumulate, tmp_path):
    first, second = (
        train.Step(network(sparse), train.mse, train.Adam(0.05), accumulate=accumulate, device="reference")
        for _ in "ab"
    )
    batches = list(train.batches((TOKENS, TARGETS), 4))
    for batch in batches[:2]:
        first(*batch)
    first.save(tmp_path / "step.ferrule")
    second.restore(tmp_path / "step.ferrule")
    assert [first(*batch) for batch in batches[2:]] == [second(*batch) for batch in batches[2:]]
    assert first.count == second.count == 6 // accumulate
    np.testing.assert_array_equal(weights(first.model), weights(second.model))


@pytest.mark.parametrize("device", ["cpu", "reference"])
def test_sparse_adam_touches_only_the_rows_used(device):
    table = nn.Variable(start := RANDOM.normal(size=(40, 16)))
    table.sparse = True

    def model(tokens):
        return ops.take(table(), tokens[:, :2]) + ops.take(table(), tokens[:, 2:])

    step = train.Step(model, lambda y: ops.reduce_sum(y * y), train.Adam(0.1), device=device)
    expected, mean, square = start.copy(), np.zeros_like(start), np.zeros_like(start)
    for count, tokens in enumerate([TOKENS[:4], TOKENS[4:8], TOKENS[8:12]], 1):
        step(tokens)
        y, gradient, used = expected[tokens[:, :2]] + expected[tokens[:, 2:]], np.zeros_like(start), np.unique(tokens)
        np.add.at(gradient, tokens[:, :2], 2 * y)
        np.add.at(gradient, tokens[:, 2], 2 * y.sum(1))
        mean[used] = 0.9 * mean[used] + 0.1 * gradient[used]
        square[used] = 0.999 * square[used] + 0.001 * gradient[used] ** 2
        expected[used] -= 0.1 * mean[used] / (1 - 0.9**count) / (np.sqrt(square[used] / (1 - 0.999**count)) + 1e-8)
        np.testing.assert_allclose(table.value, expected, atol=1e-5)
    assert all(len(result) < 40 for result in step.program.run(step.last_feeds()).values() if result.ndim)


def test_a_spelt_out_transformer_gets_the_fused_gradients():
    shapes = {"q": (16, 16), "k": (16, 16), "up": (16, 32), "gate": (16, 32), "down": (32, 16), "gain": (16,)}
    w = {name: nn.Variable(RANDOM.normal(size=shape) / 4) for name, shape in shapes.items()}

    def loss(x):
        x = x + ops.softmax((x @ w["q"]()) @ ops.move_axis(x @ w["k"](), -1, -2) * 0.25) @ x
        x = x / ops.sqrt(ops.reduce_mean(x * x, -1, keep=True) + 1e-5) * w["gain"]()
        gate = x @ w["gate"]()
        y = (gate * ops.sigmoid(gate) * ops.gelu(x @ w["up"]())) @ w["down"]()
        return ops.reduce_mean(y * y)

    data, x = RANDOM.normal(size=(2, 9, 16)).astype(np.float32), ferrule.parameter("x", "float32", (2, 9, 16))
    with tracing(Trace()) as trace:
        found = autodiff.gradients(loss(x), [trace.values[variable] for variable in w.values()])
    gradients = ferrule.compile(ferrule.Graph([x], dict(zip(w, found, strict=True))), "reference").run({"x": data})
    before, step = {name: w[name].value for name in w}, train.Step(loss, lambda y: y, train.SGD(1))
    step(data)
    for name in w:
        np.testing.assert_allclose(before[name] - w[name].value, gradients[name], atol=1e-6)
    assert {"AttentionBackward", "NormBackward"} <= set(kernels_of(step.program, step.last_feeds()))
