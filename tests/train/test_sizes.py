"""Sizes that vary from batch to batch."""

import numpy as np
import onnx
import onnxruntime
import pytest
from support.kernels import kernels_of

import ferrule
from ferrule import nn, ops, train
from ferrule.errors import FeedError, FerruleError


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


def test_a_files_attention_stays_blocked_at_any_length():
    text = """
    <ir_version: 9, opset_import: ["": 18]>
    encoder (float[B, L, 2] x, float[B, 1, M] mask) => (float[B, L, 2] y)
        <float[6, 2] table = {1, 0, 0, 1, 1, 1, 2, 0, 0, 2, 1, 2}, int64[1] zero = {0}> {
        length = Shape <start = 1, end = 2> (x)
        positions = Slice (table, zero, length)
        sums = Add (x, positions)
        sizes = Shape (sums)
        wide = Unsqueeze (sums, zero)
        rows = Reshape (wide, sizes)
        turned = Transpose <perm = [0, 2, 1]> (rows)
        scores = MatMul (rows, turned)
        masked = Add (scores, mask)
        weights = Softmax (masked)
        y = MatMul (weights, rows)
    }
    """
    graph = ferrule.load(onnx.parser.parse_model(text).SerializeToString())
    model, twin = nn.Imported(graph), nn.Imported(graph)
    step = train.Step(model, train.mse, train.SGD(0.5))
    for length in (4, 6, 1):
        x, mask = (np.random.default_rng(0).normal(size=size).astype("f") for size in ((2, length, 2), (2, 1, length)))
        fixed = train.Step(twin, train.mse, train.SGD(0.5), dynamic=False, device="reference")
        assert step((x, mask), x) == pytest.approx(fixed((x, mask), x), rel=1e-4)
    assert step.compilations == 1 and "AttentionBackward" in kernels_of(step.program, step.last_feeds())
    with pytest.raises(FerruleError):
        step((x, np.zeros((2, 1, 3), "f")), x)
