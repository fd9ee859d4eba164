import numpy as np
import onnx
import onnxruntime
import pytest
from onnx import numpy_helper
from support.training import pattern

import ferrule
from ferrule import nn, ops, train
from ferrule.errors import FeedError, GraphError, UnsupportedError
from ferrule.ir import OpaqueType, Parameter
from ferrule.ops.known import known_sizes
from ferrule.ops.opaque import Deferred
from ferrule.ops.sources import Sizes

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


def descend(model, x, y):
    return train.fit(model, x, y, loss=train.mse, optimizer=train.SGD(0.1), epochs=3, device="reference")["loss"]


@pytest.mark.parametrize(
    ("kind", "suffix"), [("spectral", "onnx"), ("spectral", "fb"), ("spectral", "ferrule"), ("recurrent", "onnx")]
)
def test_a_saved_model_trains_on_as_the_original_does(kind, suffix, tmp_path):
    layers = [nn.Spectral(3, 2), nn.flatten] if kind == "spectral" else [nn.GRU(3), nn.LSTM(3, last=True)]
    model, x, y = nn.Sequential(*layers, nn.LayerNorm(), nn.Dense(2)), pattern((6, 2, 8), 1), pattern((6, 2), 2)
    path, tuned = tmp_path / f"model.{suffix}", tmp_path / "tuned.onnx"
    ferrule.save(model.graph(x), path)
    imported = nn.Imported(ferrule.load(path))
    assert set(imported.variables()) == set(model.variables())
    assert descend(imported, x, y) == pytest.approx(descend(model, x, y), rel=1e-4)
    ferrule.save(imported.graph(), tuned)
    (output,) = onnxruntime.InferenceSession(tuned).run(None, {"x": x})
    np.testing.assert_allclose(output, train.predict(model, x, device="reference"), atol=1e-4)
    assert set(nn.Imported(ferrule.load(tuned)).variables()) == set(model.variables())


def test_a_weight_in_a_branch_stays_tied_and_a_filled_tensor_stays_fixed(tmp_path):
    text = """
    <ir_version: 9, opset_import: ["": 18]>
    tied (float[N, 2] x) => (float[N, 2] y) <float[2] w = {1, 2}, int64[1] two = {2}, float low = {-100}> {
        zeros = ConstantOfShape (two)
        a = Mul (x, w)
        b = Add (a, zeros)
        total = ReduceSum <keepdims = 0> (x)
        condition = Greater (total, low)
        y = If (condition) <
            then_branch = yes () => (float[N, 2] c) { c = Mul (b, w) },
            else_branch = no () => (float[N, 2] d) { d = Neg (b) }
        >
    }
    """
    model = nn.Imported(ferrule.load(onnx.parser.parse_model(text).SerializeToString()))
    w, x, y = nn.Variable([1, 2]), pattern((6, 2), 1), pattern((6, 2), 2)
    assert list(model.variables()) == ["w"]
    assert descend(model, x, y) == pytest.approx(descend(lambda x: x * w() * w(), x, y), rel=1e-5)
    ferrule.save(model.graph(), tmp_path / "tuned.onnx")
    assert list(nn.Imported(ferrule.load(tmp_path / "tuned.onnx")).variables()) == ["w"]


def test_a_result_of_unknown_rank_is_refused(tmp_path):
    x, y = pattern((6, 2, 8), 1), pattern((6, 3), 2)
    ferrule.save(nn.RNN(3, last=True).graph(x), tmp_path / "model.fb")
    with pytest.raises(UnsupportedError, match="known rank"):
        descend(nn.Imported(ferrule.load(tmp_path / "model.fb")), x, y)


def numbered_layers(first_path, first_bias):
    """Two linear layers as PyTorch exports them, where only the biases keep their names."""
    make = onnx.helper
    nodes = [
        make.make_node("MatMul", ["x", "onnx::MatMul_7"], ["a"], first_path),
        make.make_node("Add", [first_bias, "a"], ["b"]),
        make.make_node("MatMul", ["b", "onnx::MatMul_8"], ["c"], "/body/body.10/dense/MatMul"),
        make.make_node("Add", ["body.10.dense.bias", "c"], ["y"]),
    ]
    shapes = {"onnx::MatMul_7": (2, 2), "onnx::MatMul_8": (2, 2), first_bias: (2,), "body.10.dense.bias": (2,)}
    stored = [numpy_helper.from_array(pattern(shape, salt), name) for salt, (name, shape) in enumerate(shapes.items())]
    x, y = ([make.make_tensor_value_info(name, onnx.TensorProto.FLOAT, ["N", 2])] for name in "xy")
    return ferrule.load(make.make_model(make.make_graph(nodes, "layers", x, y, stored)).SerializeToString())


def test_a_layers_pattern_takes_its_numbered_matrix():
    def chosen(path, bias, pattern):
        return set(nn.Imported(numbered_layers(path, bias), pattern).variables())

    assert chosen("/body/body.1/dense/MatMul", "shift", "body.1.*") == {"onnx::MatMul_7"}
    assert chosen("/body/body.1/dense/MatMul", "shift", "body.1.dense.weight") == {"onnx::MatMul_7"}
    assert chosen("node_0", "body.1.dense.bias", "body.1.*") == {"onnx::MatMul_7", "body.1.dense.bias"}
    assert chosen("node_0", "body.1.dense.bias", "*.bias") == {"body.1.dense.bias", "body.10.dense.bias"}
    with pytest.warns(UserWarning, match="MatMul_7"):
        assert chosen("node_0", "shift", "body.*") == {"onnx::MatMul_8", "body.10.dense.bias"}


@pytest.mark.parametrize("targets", ["head_weight", ["filters", "head_*"]])
def test_adapters_train_and_merge_into_a_plain_file(targets, tmp_path):
    model = nn.Imported(loaded(), lora=nn.LoRA(targets, 2, alpha=4))
    untouched = train.predict(nn.Imported(loaded()), IMAGES, device="reference")
    np.testing.assert_allclose(train.predict(model, IMAGES, device="reference"), untouched, atol=1e-6)
    options = {"loss": train.cross_entropy, "optimizer": train.Adam(0.1), "device": "reference"}
    first, *_, last = train.fit(model, IMAGES, LABELS, epochs=20, **options)["loss"]
    assert last < first * 0.75 and {"head_weight.lora_A", "head_weight.lora_B"} <= set(model.variables())
    ferrule.save(model.graph(), tmp_path / "merged.onnx")
    (logits,) = onnxruntime.InferenceSession(tmp_path / "merged.onnx").run(None, {"image": IMAGES})
    np.testing.assert_allclose(logits, train.predict(model, IMAGES, device="reference"), atol=1e-4)
    values = ferrule.load(tmp_path / "merged.onnx").values()
    changes = {name: values[name].op.value - STORED[name] for name in SHAPES}
    assert {name for name in SHAPES if changes[name].any()} == {name.split(".")[0] for name in model.variables()}
    assert np.linalg.matrix_rank(changes["head_weight"], 1e-5) == 2


def test_an_adapter_needs_a_matrix_that_does_not_train():
    with pytest.raises(GraphError, match="no matrix"):
        nn.Imported(loaded(), lora=nn.LoRA("head_bias"))
    with pytest.raises(GraphError, match="both"):
        nn.Imported(loaded(), "head_*", lora=nn.LoRA("head_weight"))


def test_weights_in_a_body_that_waits_for_a_rank(tmp_path):
    text = """
    <ir_version: 9, opset_import: ["": 18]>
    scanned (float[] x) => (float[N, 2] y) {
        y = Scan (x) <num_scan_inputs = 1, body = row (float[2] a) => (float[2] c) <float[2] w = {1, 2}> {
            shift = Constant <value = float[2] {3, 4}> ()
            b = Mul (a, w)
            c = Add (b, shift)
        }>
    }
    """
    model = nn.Imported(ferrule.load(onnx.parser.parse_model(text).SerializeToString()))
    w, shift, x, y = nn.Variable([1, 2]), nn.Variable([3, 4]), pattern((6, 2), 1), pattern((6, 2), 2)
    assert set(model.variables()) == {"w", "shift"}
    assert descend(model, x, y) == pytest.approx(descend(lambda x: x * w() + shift(), x, y), rel=1e-5)
    ferrule.save(model.graph(), tmp_path / "tuned.onnx")
    (output,) = onnxruntime.InferenceSession(tmp_path / "tuned.onnx").run(None, {"x": x})
    np.testing.assert_allclose(output, x * w.value + shift.value, atol=1e-5)


def test_a_file_without_shapes_that_computes_sizes_in_floats():
    """As old SameDiff files are: every input has a stored value, and every node waits."""
    unknown = OpaqueType("tensor", np.dtype(np.float32))
    stored = {"x": pattern((1, 2, 3), 1), "weight": pattern((6, 2), 2)}
    x, weight = inputs = [Parameter(name, unknown, array)().named(name) for name, array in stored.items()]

    def waiting(function, *values):
        return Deferred((unknown,), "waiting", lambda *given: [function(*given)])(*values)

    sizes = waiting(lambda x: ops.cast(Sizes(x.shape, (x.rank,))(), "float32"), x)
    width = waiting(ops.reduce_product, waiting(lambda sizes: sizes[1:], sizes))
    flat = waiting(lambda x, width: ops.reshape(x, [-1, *known_sizes(ops.cast(width, "int64"))]), x, width)
    model = nn.Imported(ferrule.Graph(inputs, {"y": waiting(ops.matmul, flat, weight)}), "weight")
    twin, rows, y = nn.Variable(stored["weight"]), pattern((5, 2, 3), 3), pattern((5, 2), 4)
    assert descend(model, rows, y) == pytest.approx(descend(lambda x: nn.flatten(x) @ twin(), rows, y), rel=1e-5)


def test_fixed_weights_that_are_held_narrow_come_back_as_they_were():
    big = np.random.default_rng(0).integers(-64, 64, (256, 300)).astype(np.float32) / 1024
    x, head = ferrule.parameter("x", "float32", ["n", 256]), pattern((300, 2), 1)
    graph = ferrule.Graph([x], {"y": x @ ops.constant(big).named("big") @ ops.constant(head).named("head")})
    model, twin, rows, y = nn.Imported(graph, "head"), nn.Variable(head), pattern((6, 256), 2), pattern((6, 2), 3)
    assert descend(model, rows, y) == pytest.approx(descend(lambda x: x @ big @ twin(), rows, y), rel=1e-5)
    for each in (model.graph(), graph):
        np.testing.assert_array_equal(each.values()["big"].op.value, big, strict=True)


@pytest.mark.parametrize(("sign", "trained"), [(1, "w"), (-1, "w_1")])
def test_each_branch_trains_its_own_weight(sign, trained, tmp_path):
    text = """
    <ir_version: 9, opset_import: ["": 18]>
    branches (float[N, 2] x) => (float[N, 2] y) <float zero = {0}> {
        total = ReduceSum <keepdims = 0> (x)
        condition = Greater (total, zero)
        y = If (condition) <
            then_branch = yes () => (float[N, 2] c) <float[2] w = {1, 2}> { c = Mul (x, w) },
            else_branch = no () => (float[N, 2] d) <float[2] w = {3, 4}> { d = Mul (x, w) }
        >
    }
    """
    model = nn.Imported(ferrule.load(onnx.parser.parse_model(text).SerializeToString()))
    before = {name: variable.value.tolist() for name, variable in model.variables().items()}
    assert before == {"w": [1, 2], "w_1": [3, 4]}
    w, x, y = nn.Variable(before[trained]), sign * abs(pattern((6, 2), 1)), pattern((6, 2), 2)
    assert descend(model, x, y) == pytest.approx(descend(lambda x: x * w(), x, y), rel=1e-5)
    assert [name for name, each in model.variables().items() if each.value.tolist() != before[name]] == [trained]
    ferrule.save(model.graph(), tmp_path / "tuned.onnx")
    (output,) = onnxruntime.InferenceSession(tmp_path / "tuned.onnx").run(None, {"x": x})
    np.testing.assert_allclose(output, x * w.value, atol=1e-5)
