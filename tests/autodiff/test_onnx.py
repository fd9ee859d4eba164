"""Gradients of graphs that come from ONNX: control flow, stored weights, and ops that wait for a rank."""

import numpy as np
import onnx
import onnx.parser
import pytest
from onnx import numpy_helper
from support.autodiff.differences import assert_close, assert_matches_differences, run

import ferrule
from ferrule.errors import UnsupportedError
from ferrule.ops.opaque import Deferred


def load(text, ranked=True, **weights):
    model = onnx.parser.parse_model('<ir_version: 10, opset_import: ["": 21]>' + text)
    model.graph.initializer.extend(numpy_helper.from_array(array, name) for name, array in weights.items())
    for value in () if ranked else model.graph.input:
        value.type.tensor_type.ClearField("shape")
    return ferrule.load(model.SerializeToString())


def draw(**shapes):
    random = np.random.default_rng(len(shapes))
    return {name: random.uniform(-1, 1, shape) for name, shape in shapes.items()}


BRANCH = """g (double[N, 3] x, bool c {}) => (double[N, 3] y) {{
    y = If(c) <
        then_branch = a () => (double[N, 3] t) {{ p = Mul(x, w) t = Sin(p) }},
        else_branch = b () => (double[N, 3] e) {{ e = Mul(x, x) }}>
}}"""
LOOP = """g (double[N, 3] x, int64 trips {}) => (double y) {{
    last, all = Loop(trips, "", x) <
      body = b (int64 i, bool c, double[N, 3] h) => (bool d, double[N, 3] k, double[3] s) {{
        d = Identity(c)
        n = Cast<to = 11>(i)
        p = Mul(h, w)
        q = Add(p, n)
        k = Sin(q)
        r = Mul(h, x)
        zero = Constant<value_ints = [0]>()
        s = ReduceSum<keepdims = 0>(r, zero)
    }}>
    u = ReduceSumSquare<keepdims = 0>(last)
    v = ReduceSumSquare<keepdims = 0>(all)
    y = Add(u, v)
}}"""
SCAN = """g (double[3] h, double[T, 3] x) => (double[T, 3] y) {
    last, y = Scan(h, x) <num_scan_inputs = 1, scan_input_directions = [1],
        body = b (double[3] s, double[3] e) => (double[3] t, double[3] o) { p = Mul(s, e) t = Cos(p) o = Mul(t, t) }>
}"""
CONTROL = [
    (BRANCH, {"c": np.array(True)}),
    (BRANCH, {"c": np.array(False)}),
    (LOOP, {"trips": np.array(3)}),
    (LOOP, {"trips": np.array(0)}),
]


@pytest.mark.parametrize("ranked", [True, False])
@pytest.mark.parametrize(("text", "setting"), CONTROL, ids=["then", "else", "loop", "no trips"])
def test_control_flow(text, setting, ranked):
    graph, feeds = load(text.format(", double[3] w"), ranked), draw(x=(2, 3), w=3) | setting
    assert_matches_differences(graph, feeds, ["x", "w"], device="cpu")
    assert_matches_differences(ferrule.grad(graph, wrt="x"), feeds, ["x", "w"])
    expected = run(ferrule.grad(graph, wrt="w"), feeds)
    stored = load(text.format(""), ranked, w=feeds.pop("w"))
    assert_close(run(ferrule.grad(stored, wrt="w"), feeds, "cpu"), expected, 1e-9)


@pytest.mark.parametrize("choice", [True, False])
def test_branches_of_different_rank(choice):
    graph = load(
        """g (double[N, 3] x, bool c) => (double[] y) {
            z = If(c) <
                then_branch = a () => (double[] t) { p = Flatten<axis = 0>(x) t = Sin(p) },
                else_branch = b () => (double[] e) { s = Constant<value_ints = [-1]>() e = Reshape(x, s) }>
            y = Mul(z, z)
        }"""
    )
    assert_matches_differences(graph, draw(x=(2, 3)) | {"c": np.array(choice)}, ["x"], device="cpu")


def test_scan():
    assert_matches_differences(load(SCAN), draw(h=3, x=(4, 3)), device="cpu")


@pytest.mark.parametrize(("op", "gates"), [("RNN", 1), ("GRU", 3), ("LSTM", 4)])
def test_recurrent_layers_stay_in_native_code(op, gates):
    graph = load(
        f"""g (double[T, N, 2] x, double[2, {3 * gates}, 2] w, double[2, {3 * gates}, 3] r, double[2, {6 * gates}] b,
               int32[N] lengths, double[2, N, 3] h) => (double[T, 2, N, 3] y) {{
            all, last = {op}<hidden_size = 3, direction = "bidirectional">(x, w, r, b, lengths, h)
            y = Mul(all, last)
        }}"""
    )
    backward = ferrule.grad(graph)
    program = ferrule.compile(backward)
    for trips, lengths in ((4, [4, 2]), (5, [1, 5, 3])):
        count = len(lengths)
        arrays = draw(x=(trips, count, 2), w=(2, 3 * gates, 2), r=(2, 3 * gates, 3), b=(2, 6 * gates), h=(2, count, 3))
        feeds = arrays | {"lengths": np.array(lengths, np.int32)}
        assert_close(program.run(feeds).values(), run(backward, feeds), 1e-9)
    assert_matches_differences(graph, feeds, list(arrays))
    assert program.host_ops == []


def test_deferred_ops_to_second_order():
    graph = load(
        """g (double[N, 4] x, double[4, 4] w, int64[2] shape) => (double[A, B] y) {
            p = MatMul(x, w)
            r = Reshape(p, shape)
            s = Softmax(r)
            y = Mul(s, r)
        }""",
        ranked=False,
    )
    assert any(isinstance(node.op, Deferred) for node in graph.nodes())
    feeds = draw(x=(3, 4), w=(4, 4)) | {"shape": np.array([2, 6])}
    assert_matches_differences(graph, feeds, ["x", "w"], device="cpu")
    assert_matches_differences(ferrule.grad(graph, wrt="w"), feeds, ["x", "w"], device="cpu")


def test_a_small_weight_is_followed_through_every_use():
    graph = load("g (double[2] x) => (double[2] y) { e = Exp(w) p = Mul(x, e) y = Add(p, w) }", w=np.array([0.0, 1]))
    assert_close(run(ferrule.grad(graph, wrt="w"), {"x": np.array([2.0, 3])}), [np.array([3, 3 * np.e + 1])], 1e-9)


@pytest.mark.parametrize(("op", "slope"), [("Softplus", 0.5), ("LeakyRelu", 0.01), ("Relu", 0), ("Elu", 1)])
def test_slopes_at_zero(op, slope):
    graph = load(f"g (float[1] x) => (float[1] y) {{ y = {op}(x) }}")
    np.testing.assert_allclose(run(ferrule.grad(graph), {"x": np.zeros(1, "f")})[0], [slope])


@pytest.mark.parametrize("ranked", [True, False])
@pytest.mark.parametrize(
    ("body", "culprit"),
    [
        ("y = Det(x)", "Det"),
        ("s = Constant<value_float = 0.1>() q = QuantizeLinear(x, s) y = DequantizeLinear(q, s)", "Quantize"),
        ("q, s, z = DynamicQuantizeLinear(x) y = DequantizeLinear(q, s, z)", "Quantize"),
    ],
)
def test_an_op_with_no_gradient_raises(body, culprit, ranked):
    graph = load(f"g (float[2, 2] x) => (float[] y) {{ {body} }}", ranked)
    with pytest.raises(UnsupportedError, match=f"{culprit}.*has no gradient"):
        run(ferrule.grad(graph), {"x": np.eye(2, dtype="f")})


def test_random_numbers_are_not_drawn_twice():
    graph = load(
        """g (float[9] x, bool c) => (float[9] y) { y = If(c) <
            then_branch = a () => (float[9] t) { r = RandomUniformLike(x) t = Mul(x, r) },
            else_branch = b () => (float[9] e) { e = Neg(x) }> }"""
    )
    with pytest.raises(UnsupportedError, match="random numbers"):
        ferrule.grad(graph)
