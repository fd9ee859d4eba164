import numpy as np
import onnx
import onnxruntime
import pytest
from onnx import numpy_helper
from training.cases import pattern

import ferrule
from ferrule import nn, train
from ferrule.errors import FeedError, GraphError

TEXT = """
<ir_version: 9, opset_import: ["": 18]>
classifier (float[BATCH, 1, 4, 4] image) => (float[BATCH, 3] logits) {
    a = Conv <pads = [1, 1, 1, 1]> (image, filters)
    b = BatchNormalization (a, scale, shift, mean, variance)
    c = Relu (b)
    d = Resize <mode = "nearest"> (c, , factors)
    e = Mul (d, half)
    shape = Shape <end = 1> (e)
    rest = Constant <value_ints = [-1]> ()
    flat = Concat <axis = 0> (shape, rest)
    features = Reshape (e, flat)
    logits = Gemm <transB = 1> (features, head_weight, head_bias)
}
"""
SHAPES = {
    "filters": (2, 1, 3, 3),
    "scale": (2,),
    "shift": (2,),
    "mean": (2,),
    "head_weight": (3, 64),
    "head_bias": (3,),
}
STORED = {name: pattern(shape, salt) * 0.5 for salt, (name, shape) in enumerate(SHAPES.items())} | {
    "variance": np.float32([0.5, 2]),
    "factors": np.float32([1, 1, 2, 1]),
    "half": np.array(0.5, np.float32),
}
IMAGES, LABELS = pattern((12, 1, 4, 4), 9), np.arange(12) % 3


def loaded(batch="N"):
    model = onnx.parser.parse_model(TEXT.replace("BATCH", batch))
    model.graph.initializer.extend(numpy_helper.from_array(array, name) for name, array in STORED.items())
    return ferrule.load(model.SerializeToString())


@pytest.mark.parametrize(
    ("chosen", "trained"),
    [(None, {"filters", "scale", "shift", "head_weight", "head_bias"}), ("head_*", {"head_weight", "head_bias"})],
)
def test_chosen_weights_train_and_are_saved(chosen, trained, tmp_path):
    model = nn.Imported(loaded(), chosen)
    history = train.fit(model, IMAGES, LABELS, loss=train.cross_entropy, optimizer=train.Adam(0.02), epochs=40)
    assert set(model.variables()) == trained and history["loss"][-1] < history["loss"][0] / 2
    ferrule.save(model.graph(), tmp_path / "tuned.onnx")
    (logits,) = onnxruntime.InferenceSession(tmp_path / "tuned.onnx").run(["logits"], {"image": IMAGES})
    np.testing.assert_allclose(logits, train.predict(model, {"image": IMAGES}, device="reference"), atol=1e-4)
    values = model.graph().values()
    assert {name for name in SHAPES if not np.array_equal(values[name].op.value, STORED[name])} == trained
    assert set(nn.Imported(ferrule.load(tmp_path / "tuned.onnx"), chosen).variables()) == trained


def test_a_new_head_on_a_loaded_body():
    model = nn.Sequential(nn.Imported(loaded(), [], outputs="features"), nn.Dense(1))
    history = train.fit(
        model, IMAGES, LABELS, loss=train.mse, optimizer=train.Adam(0.02), epochs=40, device="reference"
    )
    assert list(model.variables()) == ["1.weight", "1.bias"] and history["loss"][-1] < history["loss"][0] / 2


def test_a_fixed_batch_size_is_kept_to():
    settings = {"loss": train.cross_entropy, "optimizer": train.SGD(), "device": "reference"}
    fixed, free = (train.fit(nn.Imported(loaded(n)), IMAGES, LABELS, batch_size=4, **settings) for n in ("4", "N"))
    assert fixed["loss"] == pytest.approx(free["loss"])
    with pytest.raises(FeedError, match="batches of 4"):
        train.fit(nn.Imported(loaded("4")), IMAGES, LABELS, **settings)


def test_an_unknown_name_is_refused():
    with pytest.raises(GraphError, match="head_weight"):
        nn.Imported(loaded(), ["tail*"])
