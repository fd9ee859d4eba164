import copy
import math

import numpy as np
import onnxruntime
import pytest
from support.training import LAYERS, Probe, pattern, random_graphs

import ferrule
from ferrule import nn, ops, train
from ferrule.errors import FerruleError


def predict(model, inputs, **settings):
    return train.predict(model, inputs, device="reference", **settings)


def test_kipf_on_a_path():
    path = nn.GraphData([1, 2, 3], [(0, 1), (1, 2)], self_loops=True)
    np.testing.assert_allclose(
        predict(nn.Kipf(1, initializer="ones"), [path])[0].ravel(), [1.3165, 2.2997, 2.3165], 1e-4
    )


def test_duvenaud_on_a_path():
    layer = nn.Duvenaud(1, 1, degrees=(1, 2), activation=None, readout=None, initializer="ones")
    assert predict(layer, [nn.GraphData([1, 2, 3], [(0, 1), (1, 2)], [10, 20])]).item() == 12 + 17 + 22


def test_a_model_that_reads_vertices_meets_no_padding():
    graphs = random_graphs(3)
    found = predict(lambda batch: ops.reduce_mean(batch.vertices, 0, keep=True), graphs)
    np.testing.assert_allclose(found[0], np.concatenate([graph.vertices for graph in graphs]).mean(0), 1e-5)


@pytest.mark.parametrize("readout", [nn.sum_vertices, nn.mean_vertices, nn.max_vertices])
def test_padding_changes_no_weight(readout):
    def trained(look):
        layers = [nn.Dense(4, nn.sigmoid), nn.Kipf(3, bias=True), nn.LayerNorm(), nn.Dropout(0.2), readout, nn.Dense(1)]
        model = nn.Sequential(*layers)
        function = (lambda batch: model(batch.with_vertices(batch.vertices))) if look else model
        settings = {"loss": train.mse, "optimizer": train.SGD(0.05), "batch_size": 4, "device": "reference"}
        train.fit(function, random_graphs(10), pattern([10]), **settings)
        return np.concatenate([variable.value.ravel() for variable in model.variables().values()])

    np.testing.assert_allclose(trained(False), trained(True), atol=1e-6)


def test_batch_norm_keeps_running_statistics_until_frozen():
    x, layer = pattern((6, 2, 3)) + 2, nn.BatchNorm(momentum=0.75)
    train.Step(layer, train.mse, train.SGD(0), device="reference")(x, x)
    mean, variance = 0.25 * x.mean((0, 2))[:, None], 0.75 + 0.25 * x.var((0, 2))[:, None]
    np.testing.assert_allclose(predict(layer, x), (x - mean) / np.sqrt(variance + 1e-5), 1e-5)
    train.Step(nn.Sequential(layer.freeze(), nn.Dense(3)), train.mse, train.SGD(1), device="reference")(x, x)
    np.testing.assert_allclose(predict(layer, x), (x - mean) / np.sqrt(variance + 1e-5), 1e-5)


def masks(layer, shape, steps):
    """The gradient of a sum shows what was kept."""
    gain = nn.Variable(np.zeros(shape))
    step = train.Step(lambda x: layer(x * gain()), ops.reduce_sum, train.SGD(1.0))
    for _ in range(steps):
        gain.value = np.zeros(shape)
        step(np.ones((1, *shape)))
        yield -gain.value


def test_dropout_draws_anew_for_each_step_and_each_layer():
    first, second = masks(nn.Sequential(nn.Dropout(0.2), nn.Dropout(0.2)), (20000,), 2)
    np.testing.assert_allclose(np.unique(first), [0, 1 / 0.64], 1e-6)
    assert np.mean(first > 0) == pytest.approx(0.64, abs=0.015)
    assert np.mean(first * second > 0) == pytest.approx(0.64**2, abs=0.015)
    np.testing.assert_array_equal(predict(nn.Dropout(), pattern((3, 4))), pattern((3, 4)))


@pytest.mark.parametrize("space", [(40, 40), (12, 12, 12)])
def test_dropblock_drops_whole_blocks(space):
    (mask,) = masks(nn.DropBlock(0.1, 3), (16, *space), 1)
    assert np.mean(mask == 0) == pytest.approx(0.1, abs=0.03) and mask.mean() == pytest.approx(1, 1e-4)
    covered = np.zeros_like(mask, bool)
    windows = np.lib.stride_tricks.sliding_window_view(mask == 0, (1, *[3] * len(space)))
    for channel, *corner in np.argwhere(windows.all(tuple(range(mask.ndim, 2 * mask.ndim)))):
        covered[channel, *(slice(start, start + 3) for start in corner)] = True
    np.testing.assert_array_equal(covered, mask == 0)


@pytest.mark.parametrize(
    ("settings", "variance", "uniform"),
    [
        ({}, 2 / 300, True),
        ({"activation": nn.relu}, 2 / 100, True),
        ({"activation": nn.selu}, 1 / 100, False),
        ({"initializer": "glorot_normal"}, 2 / 300, False),
        ({"initializer": nn.VarianceScaling(2, "out", uniform=False)}, 2 / 200, False),
        ({"initializer": "gaussian"}, 1e-4, False),
    ],
)
def test_first_weights(settings, variance, uniform):
    layer = nn.Dense(200, **settings)
    layer.graph(np.ones((1, 100)))
    weight = layer.weight.value
    assert weight.var() == pytest.approx(variance, 0.05)
    assert (np.ptp(weight) <= 2 * math.sqrt(3 * variance)) == uniform


def test_metrics():
    predicted, expected = np.array([[1.0, 2, 3], [3, 1, 2]]), np.array([[1.0, 2, 4], [0, 1, 2]])
    metrics = [train.accuracy, *map(train.score, ["mae", "mse", "rmse", "r2"])]
    found = train.evaluate(lambda x: x, predicted, expected, loss=train.mse, metrics=metrics, device="reference")
    scores = [1 - 4 / 6, 1 - 10 / 6, 1 - (math.sqrt(1 / 3) + math.sqrt(3)) / 2, (1 - 3 / 14) / 2]
    assert list(found.values()) == pytest.approx([10 / 6, 0.5, *scores], 1e-5)


def test_schedules():
    assert train.ExponentialDecay(2, 0.5)(4, 9) == pytest.approx(2 * math.exp(-2))
    assert [train.StepDecay(8, 0.5, 2)(99, epoch) for epoch in range(5)] == [8, 8, 4, 4, 2]


def test_second_derivatives_train():
    gain = nn.Variable(1.0)

    def curvature(x):
        return nn.derivative(nn.derivative(ops.sin(x * gain()), x), x)

    x = pattern((7, 1))
    assert train.Step(curvature, lambda y: y, train.SGD(1.0))(x) == pytest.approx(-np.sin(x).mean(), 1e-5)
    assert gain.value - 1 == pytest.approx((2 * np.sin(x) + x * np.cos(x)).mean(), 1e-4)


@pytest.mark.parametrize("name", LAYERS)
def test_a_saved_layer_runs_in_onnx_runtime(name, tmp_path):
    probe = Probe(name)
    ferrule.save(probe.graph(), tmp_path / "layer.onnx")
    (found,) = onnxruntime.InferenceSession(tmp_path / "layer.onnx").run(None, probe.feeds(probe.data))
    np.testing.assert_allclose(found, predict(probe, probe.data)[0], rtol=1e-4, atol=1e-4)


def test_a_copy_has_weights_of_its_own():
    model, x = nn.Dense(1), pattern((4, 2))
    step = train.Step(model, train.mse, train.SGD(0.5), device="reference")
    step(x, np.ones(4))
    twin, then = copy.deepcopy(model), predict(model, x)
    step(x, np.ones(4))
    np.testing.assert_array_equal(predict(twin, x), then)
    assert not np.array_equal(predict(model, x), then)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: nn.Dense(0), "above 0"),
        (lambda: nn.Dropout(1), "below 1"),
        (lambda: nn.Sequential(nn.Dropout), "one an argument"),
        (lambda: nn.Dense(1)(np.ones((1, 1))), "train.predict"),
        (lambda: nn.Dense(1).graph(), "met no data"),
        (lambda: predict(nn.Dense(1, "relu"), np.ones((1, 1))), "such as nn.relu"),
        (lambda: predict(nn.Dense(1, initializer="xavier"), np.ones((1, 1))), "glorot_uniform"),
        (lambda: predict(nn.Conv(1), np.ones((1, 4))), "channel axis"),
        (lambda: predict(nn.Kipf(1), np.ones((1, 4))), "takes graphs"),
        (lambda: predict(nn.Sequential(*[nn.Dense(2)] * 2), np.ones((1, 4))), "other inputs"),
        (lambda: predict(nn.Embedding(3, 2), np.array([3])), "holds 3, but"),
        (lambda: predict(nn.Embedding(3, 2), np.array([-1])), "3 entries"),
        (lambda: predict(nn.RNN(1), [np.ones((2, 2)), np.ones((2, 3))]), "only the first axis"),
    ],
)
def test_mistakes_are_explained(call, message):
    with pytest.raises(FerruleError, match=message):
        call()
