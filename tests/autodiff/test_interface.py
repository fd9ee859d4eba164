"""Names, seeds, errors, other element types, files, and random graphs."""

import pickle

import ml_dtypes
import numpy as np
import pytest
from support.autodiff.cases import CASES, weighted_sum
from support.autodiff.differences import assert_close, assert_matches_differences, run

import ferrule
from ferrule import ops
from ferrule.autodiff import gradients, stop_gradient
from ferrule.errors import GraphError, ShapeError, UnsupportedError

FEEDS = {"x": np.array([1, 2], "f"), "unused": np.ones(3, "f"), "n": np.array(2)}


def example():
    x, unused = ferrule.parameter("x", np.float32, ["size"]), ferrule.parameter("unused", np.float32, [3])
    n = ferrule.parameter("n", np.int64, [])
    hidden = (x * ops.constant([3.0, 4.0]).named("w")).named("hidden")
    return ferrule.Graph([x, unused, n], {"loss": ops.reduce_sum(hidden * hidden), "other": x * ops.cast(n, x.dtype)})


def test_inputs_weights_and_values_in_between():
    graph = example()
    before, backward = str(graph), ferrule.grad(graph, of="loss", wrt=["w", "hidden", "x", "unused", "loss"])
    assert list(backward.inputs) == list(graph.inputs)
    results = {name: value.tolist() for name, value in ferrule.compile(backward).run(FEEDS).items()}
    assert results == {"d_w": [6, 32], "d_hidden": [6, 16], "d_x": [18, 64], "d_unused": [0, 0, 0], "d_loss": 1}
    assert str(graph) == before
    assert run(ferrule.grad(backward, of="d_x", wrt="w"), FEEDS)[0].tolist() == [12, 32]


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({}, "say which"),
        ({"of": "los"}, "try .*loss"),
        ({"of": "loss", "wrt": ["n"]}, "only floating-point"),
        ({"of": "loss", "wrt": []}, "at least one"),
        ({"of": "loss", "wrt": ["x", "x"]}, "only once"),
        ({"of": "loss", "wrt": [3]}, "no value named 3"),
    ],
)
def test_bad_names(options, message):
    with pytest.raises(GraphError, match=message):
        ferrule.grad(example(), **options)


def test_seeds_and_stopped_gradients():
    x = ferrule.parameter("x", np.float32, [2])
    (slope,) = gradients(x * stop_gradient(x), [x], seed=ops.constant([10.0, 100.0]))
    assert run(ferrule.Graph([x], {"y": slope}), {"x": FEEDS["x"]}, "cpu")[0].tolist() == [10, 200]
    with pytest.raises(ShapeError, match="the seed"):
        gradients(x, [x], seed=ops.constant([1.0, 2.0, 3.0]))
    with pytest.raises(GraphError, match="list"):
        gradients(x, x)


def test_encoded_numbers_raise_unless_stopped():
    x, scale, zero = ferrule.parameter("x", np.float32, [2]), ops.constant(0.5), ops.constant(0, np.int8)
    for rounded in (
        ops.dequantize(ops.quantize(x, scale, zero), scale, zero),
        ops.bitcast(ops.bitcast(x, np.int32) & -2, np.float32),
    ):
        with pytest.raises(UnsupportedError, match="has no gradient"):
            gradients(rounded, [x])
        (slope,) = gradients(x + stop_gradient(rounded - x), [x])
        assert run(ferrule.Graph([x], {"y": slope}), {"x": FEEDS["x"]})[0].tolist() == [1, 1]


@pytest.mark.parametrize("dtype", [np.float16, ml_dtypes.bfloat16])
@pytest.mark.parametrize(
    "name", ["conv grouped", "pool maximum 2-D", "layer norm", "propagate", "matmul", "reduce max"]
)
def test_short_floats(name, dtype):
    case = CASES[name]
    graph, feeds = ferrule.grad(case.graph(dtype)), case.feeds(dtype)
    got, want = run(graph, feeds, "cpu"), run(graph, feeds)
    assert all(array.dtype == dtype for array in got)
    assert_close([array.astype(float) for array in got], [array.astype(float) for array in want], 0.05)


@pytest.mark.parametrize("name", ["recurrence", "conv grouped", "relu then pool", "propagate"])
def test_gradients_are_saved_like_any_graph(name, tmp_path):
    graph, feeds = ferrule.grad(CASES[name].graph(np.float32, is_open=True)), CASES[name].feeds(np.float32)
    ferrule.save(graph, tmp_path / "gradient.ferrule")
    for copy in (ferrule.load(tmp_path / "gradient.ferrule"), pickle.loads(pickle.dumps(graph))):
        assert_close(run(copy, feeds), run(graph, feeds), 1e-6)


STEPS = [
    lambda a, b: a * ops.tanh(b),
    lambda a, b: ops.sin(a) - ops.transpose(b),
    lambda a, b: a @ b * 0.1,
    lambda a, b: ops.softmax(a, 0) + ops.reduce_mean(b, 1, keep=True),
    lambda a, b: ops.concat([a[:, :2], b[::-1, 2:]], 1),
    lambda a, b: ops.concat([a[3:], a[:3]]) / (2 + ops.cos(b[0])),
    lambda a, b: ops.cumulative("add", a, 1) * 0.1 + ops.normalize(b),
    lambda a, b: ops.maximum(a, b + 0.3),
    lambda a, b: ops.take(a, ops.arg_max(b, 1)),
    lambda a, b: ops.conv(a[None, None], b[None, None, :3, :3], before=1, after=1)[0, 0] * 0.3,
]


@pytest.mark.parametrize("seed", range(10))
def test_random_graphs(seed):
    random = np.random.default_rng(seed)
    size = int(random.integers(4, 20))
    values = [ferrule.parameter(name, np.float64, ["n", "n"] if seed % 2 else [size, size]) for name in "ab"]
    for _ in range(6):
        values.append(STEPS[random.integers(len(STEPS))](values[-1], values[random.integers(len(values))]))
    loss = weighted_sum(gradients(weighted_sum(values[-1:]), values[:2]) if seed % 3 == 0 else values[-1:])
    feeds = {name: random.standard_normal((size, size)) for name in "ab"}
    assert_matches_differences(ferrule.Graph(values[:2], {"loss": loss}), feeds, device="cpu")
