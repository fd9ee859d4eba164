"""Accuracy and R² against scikit-learn's definitions, written in NumPy."""

import numpy as np
import pytest

from ferrule import nn, train


def measured(metric, predicted, expected, batch_size=7, device="reference"):
    settings = {"loss": train.mse, "metrics": {"metric": metric}, "batch_size": batch_size, "device": device}
    return train.evaluate(lambda x: x, predicted, expected, **settings)["metric"]


def r2(predicted, expected):
    x, y = (np.float64(np.float32(array)).reshape(len(array), -1) for array in (predicted, expected))
    return np.mean(1 - np.mean((x - y) ** 2, 0) / y.var(0))


@pytest.mark.parametrize(("batch_size", "device"), [(1, "reference"), (7, "cpu"), (99, "reference")])
@pytest.mark.parametrize(("offset", "noise"), [(0, 0.3), (1e4, 0.3), (0, 5)])
@pytest.mark.parametrize("shape", [(30,), (30, 1), (30, 3)])
def test_r2_is_over_all_samples(shape, offset, noise, batch_size, device):
    generator = np.random.default_rng(0)
    expected = np.sort(generator.normal(size=shape), 0) + offset
    predicted = expected + noise * generator.normal(size=shape)
    for metric in [train.r2_score] if shape == (30, 3) else [train.r2_score, train.score("r2")]:
        assert measured(metric, predicted, expected, batch_size, device) == pytest.approx(r2(predicted, expected), 1e-5)


@pytest.mark.parametrize("level", [0, 0.1])
def test_r2_of_constant_targets(level):
    expected = np.full((30, 1), level)
    assert [measured(train.r2_score, expected + error, expected) for error in (0, 1)] == [1, 0]
    assert np.isnan(measured(train.r2_score, expected * np.nan, expected))


def test_r2_while_training_and_inside_a_function():
    x, y = np.random.default_rng(0).normal(size=(2, 24, 2))
    settings = {"loss": train.mse, "metrics": [train.r2_score, train.mae], "batch_size": 4, "progress": False}
    history = train.fit(model := nn.Dense(2), x, y, optimizer=train.SGD(0), **settings)
    predicted = train.predict(model, x)
    assert history["r2_score"] == pytest.approx([r2(predicted, y)], 1e-4)
    assert history["mae"] == pytest.approx([abs(predicted - y).mean()], 1e-4)
    assert measured(lambda *pair: train.r2_score(*pair), x, y, 24) == pytest.approx(r2(x, y), 1e-5)


@pytest.mark.parametrize(("batch_size", "device"), [(1, "reference"), (7, "cpu")])
def test_accuracy_of_labels_and_of_classes(batch_size, device):
    generator = np.random.default_rng(0)
    predicted, labels = generator.random((60, 3)), generator.random((60, 3)) < 0.4
    for expected in (labels, labels * 1.0, labels * 0.8 + 0.1):
        found = measured(train.accuracy, predicted, expected, batch_size, device)
        assert found == pytest.approx(((predicted > 0.5) == labels).all(1).mean())
    classes = generator.integers(0, 3, 60)
    for expected in (np.eye(3)[classes], np.eye(3)[classes] * 0.7 + 0.1):
        found = measured(train.accuracy, predicted, expected, batch_size, device)
        assert found == pytest.approx((predicted.argmax(1) == classes).mean())
