"""Sizes that vary from batch to batch."""

import numpy as np
import onnxruntime
import pytest

import ferrule
from ferrule import nn, ops, train
from ferrule.errors import FeedError


def tagger():
    return nn.Sequential(nn.Embedding(10, 8), nn.Attention(8, 2, causal=True), nn.LayerNorm(), nn.Dense(3))


def text(batch, length):
    tokens = np.random.default_rng(length).integers(0, 10, (batch, length))
    return tokens, tokens % 3


def classifier():
    layers = nn.Conv(4, 3, stride=2, padding="same"), nn.BatchNorm(), nn.relu, nn.MaxPool(2)
    return nn.Sequential(*layers, lambda x: ops.reduce_mean(x, (2, 3)), nn.Dense(3))


def images(batch, side):
    return np.random.default_rng(side).normal(size=(batch, 2, side, 8 + side % 3)).astype("f"), np.arange(batch) % 3


@pytest.mark.parametrize(("make", "data"), [(tagger, text), (classifier, images)])
def test_one_compilation_serves_all_sizes(make, data, tmp_path):
    model, twin, batches = make(), make(), [data(4, 16), data(4, 23), data(3, 7)]
    step, predictor = train.Step(model, train.cross_entropy, train.SGD(0.1)), train.Predictor(model)
    for batch in batches:
        fixed = train.Step(twin, train.cross_entropy, train.SGD(0.1), dynamic=False, device="reference")
        assert step(*batch) == pytest.approx(fixed(*batch), rel=1e-4)
    ferrule.save(model.graph(), tmp_path / "model.onnx")
    session = onnxruntime.InferenceSession(tmp_path / "model.onnx")
    for x, _ in [*batches, data(2, 9)]:
        expected = train.predict(twin, x, device="reference")
        np.testing.assert_allclose(predictor(x), expected, atol=1e-4)
        np.testing.assert_allclose(session.run(None, {"x": x})[0], expected, atol=1e-4)
    assert step.compilations == predictor.compilations == 1


def test_fit_on_batches_of_several_lengths():
    model, batches = tagger(), [text(4, 5), text(2, 9)]
    options = {"loss": train.cross_entropy, "optimizer": train.Adam(0.05), "device": "reference", "progress": False}
    first, *_, last = train.fit(model, lambda: batches, epochs=8, **options)["loss"]
    assert last < first / 2
    assert [len(x) for x in train.predict(model, iter(batches), device="reference")] == [5] * 4 + [9] * 2


def test_targets_must_follow_the_inputs():
    step = train.Step(tagger(), train.cross_entropy, train.SGD(), device="reference")
    step(*text(4, 6))
    with pytest.raises(FeedError, match="expected"):
        step(text(4, 7)[0], text(4, 6)[1])


@pytest.mark.parametrize(
    "function",
    [lambda x: x * 2 if x.shape[1] == 4 else x, lambda x: sum(x[:, n] for n in range(x.shape[1]))],
    ids=["compared", "counted"],
)
def test_a_size_that_the_code_depends_on_stays_fixed(function):
    predictor, x = train.Predictor(function, device="reference"), np.ones((2, 4, 3), np.float32)
    np.testing.assert_array_equal(predictor(x), function(x))
    np.testing.assert_array_equal(predictor(x[:, :, :2]), function(x[:, :, :2]))
    with pytest.raises(FeedError, match="must have 4"):
        predictor(x[:, :3])
