"""Branches, loops, functions and containers."""

import pickle

import numpy as np
import pytest
from onnx import helper
from support.models import floats, model
from support.onnx_ops.agreement import assert_agrees, on_each_device, run

import ferrule
from ferrule import onnx_backend
from ferrule.errors import FeedError, IndexRangeError, RunError, ShapeError
from ferrule.ops import Constant
from ferrule.ops.opaque import If

YES, NO = np.array(True), np.array(False)


def in_opset(version, proto):
    proto.opset_import[0].version = version
    return proto


@on_each_device
def test_branches_of_differing_rank(device):
    text = """g (float[n, 3] x, bool c) => (float[] z) {
        y = If <then_branch = t () => (float[] r) { r = MatMul(x, w) },
                else_branch = e () => (float[] r) { r = ReduceSum <keepdims = 0> (x) }> (c)
        z = Neg(y)
    }"""
    proto = model(text, w=floats(3, 40))
    assert_agrees(proto, device, *({"x": floats(n, 3), "c": c} for n in (2, 5) for c in (YES, NO)))
    (node,) = [node for node in ferrule.load(proto).nodes() if isinstance(node.op, If)]
    assert not any(isinstance(source.op, Constant) for source in node.sources)


@on_each_device
def test_a_faulty_branch_fails_only_when_taken(device):
    text = """g (float[2, 3] x, bool c) => (float[] y) <int64[1] s = {7}> {
        y = If <then_branch = t () => (float[] r) { q = Reshape(x, s) r = Neg(q) },
                else_branch = e () => (float[] r) { r = Abs(x) }> (c)
    }"""
    program = pickle.loads(pickle.dumps(ferrule.compile(ferrule.load(model(text)), device)))
    with pytest.raises(ShapeError, match="Reshape node 0 in If node 0"):
        program.run({"x": floats(2, 3), "c": YES})
    np.testing.assert_array_equal(program.run({"x": floats(2, 3), "c": NO})["y"], abs(floats(2, 3)))


@on_each_device
def test_carried_values_grow_and_the_body_stops_the_loop(device):
    text = """g (float[1, 2] x, int64 trips) => (float[] y, int64[] counts) <bool go = {1}, int64 limit = {6}> {
        y, counts = Loop <body = b (int64 i, bool c, float[] a) => (bool more, float[] grown, int64 size) {
            grown = Concat <axis = 0> (a, x)
            size = Size(grown)
            more = LessOrEqual(size, limit)
        }> (trips, go, x)
    }"""
    assert_agrees(model(text), device, *({"x": floats(1, 2), "trips": np.array(n)} for n in (2, 0, 50)))


@on_each_device
def test_carried_values_change_rank(device):
    text = """g (float[2] x) => (float[] y) <int64 trips = {3}, int64[1] zero = {0}> {
        y = Loop <body = b (int64 i, bool c, float[] a) => (bool d, float[] r) {
            d = Identity(c)
            r = Unsqueeze(a, zero)
        }> (trips, "", x)
    }"""
    np.testing.assert_array_equal(run(model(text), device, x=floats(2))[0], floats(1, 1, 1, 2), strict=True)


@on_each_device
def test_no_trips_collect_the_declared_shape(device):
    text = """g (float[n, 3] x, int64 trips) => (float[] y) <int64[1] one = {1}, int64[1] zero = {0}> {
        y = Loop <body = b (int64[1] i, bool c) => (bool d, float[1, 3] row) {
            d = Identity(c)
            end = Add(i, one)
            row = Slice(x, i, end, zero)
        }> (trips, "")
    }"""
    program = ferrule.compile(ferrule.load(model(text)), device)
    for trips in (0, 3, 0):
        got = program.run({"x": floats(4, 3), "trips": np.array(trips)})["y"]
        np.testing.assert_array_equal(got, floats(4, 3)[:trips, None], strict=True)


@on_each_device
def test_deeply_nested_loops_read_the_outermost_values(device):
    nodes = "r0 = Add(a0, x)"
    for n in range(1, 13):
        body = f"b (int64 i{n}, bool c{n}, float[] a{n - 1}) => (bool d{n}, float[] r{n - 1})"
        nodes = (
            f'r{n} = Loop <body = {body} {{ d{n} = Identity(c{n}) {nodes} }}> ({"two" if n < 3 else "one"}, "", a{n})'
        )
    text = f"g (float[1] a12, float[3] x) => (float[] r12) <int64 one = {{1}}, int64 two = {{2}}> {{ {nodes} }}"
    assert run(model(text), device, a12=np.float32([1]), x=np.float32([1, 2, 3]))[0].tolist() == [5, 9, 13]


SCAN_BODY = """body = b (float[] s, float[] p, float[] q) => (float[] t, float[] u) {
    m = Mul(p, q) t = Add(s, m) u = Neg(t)
}"""


@on_each_device
def test_scan_along_any_axis_in_either_direction(device):
    text = f"""g (float[3] first, float[3, n] x, float[m, 3] y) => (float[] last, float[] each) {{
        last, each = Scan <num_scan_inputs = 2, scan_input_axes = [-1, 0], scan_input_directions = [0, 1],
                           scan_output_axes = [1], scan_output_directions = [1], {SCAN_BODY}> (first, x, y)
    }}"""
    feeds = [{"first": floats(3), "x": floats(3, n, seed=1), "y": floats(n, 3, seed=2)} for n in (4, 1, 6)]
    program = assert_agrees(model(text), device, *feeds)
    with pytest.raises(ShapeError, match="differ in length"):
        program.run(feeds[0] | {"y": floats(5, 3)})


@on_each_device
def test_scan_of_opset_8_with_lengths(device):
    text = f"""g (int64[2] lengths, float[2, 3] first, float[2, 4, 3] x) => (float[] last, float[] each) {{
        last, each = Scan <num_scan_inputs = 2, directions = [0, 1], {SCAN_BODY}> (lengths, first, x, x)
    }}"""
    feeds = {"lengths": np.array([2, 4]), "first": floats(2, 3), "x": floats(2, 4, 3, seed=1)}
    assert_agrees(in_opset(8, model(text)), device, feeds)


@on_each_device
def test_functions_pass_on_attributes_and_absent_inputs(device):
    text = """g (float[n] x, bool c) => (float[n] y, float[n] z) <float top = {0.1}> {
        y = local.Outer <slope = 0.5> (x, c, top)
        z = local.Outer (x, c)
    }
    <domain: "local", opset_import: ["" : 18, "local" : 1]> Outer <slope: float = 0.25> (x, c, high) => (y) {
        y = If <then_branch = t () => (float[] r) { s = local.Inner <rate: float = @slope> (x) r = Clip(s, "", high) },
                else_branch = e () => (float[] r) { r = local.Inner (x) }> (c)
    }
    <domain: "local", opset_import: ["" : 18]> Inner <rate> (p) => (q) { q = LeakyRelu <alpha: float = @rate> (p) }"""
    x = np.float32([-4, 4])
    np.testing.assert_allclose(run(model(text), device, x=x, c=YES), [[-2, 0.1], [-1, 4]])
    np.testing.assert_allclose(run(model(text), device, x=x, c=NO), [[-0.04, 4]] * 2, rtol=1e-6)


def test_sequences_built_in_the_graph_need_no_host():
    text = """g (float[n, 5] x) => (float[] y) <int64 two = {2}, int64 last = {-1}, int64 first = {0}> {
        s = SplitToSequence <axis = 1> (x, two)
        end = SequenceAt(s, last)
        t = SequenceErase(s)
        u = SequenceInsert(t, end, first)
        y = ConcatFromSequence <axis = -1> (u)
    }"""
    assert assert_agrees(model(text), "cpu", {"x": floats(2, 5)}, {"x": floats(3, 5)}).host_ops == []


@on_each_device
def test_sequences_of_changing_length(device):
    text = """g (float[n, 2] x, int64 place) => (float[] y, int64 count, seq(float[]) rest) {
        s = SplitToSequence <keepdims = 0> (x)
        item = SequenceAt(s, place)
        rest = SequenceErase(s, place)
        u = SequenceInsert(rest, item)
        count = SequenceLength(u)
        y = ConcatFromSequence <axis = -1, new_axis = 1> (u)
    }"""
    feeds = [{"x": floats(n, 2), "place": np.array(place)} for n, place in [(3, 0), (4, -2), (300, 7)]]
    program = assert_agrees(model(text), device, *feeds)
    with pytest.raises(IndexRangeError, match="position 3, but the sequence has 3"):
        program.run({"x": floats(3, 2), "place": np.array(3)})


@on_each_device
def test_an_empty_optional_has_no_element(device):
    proto = model("g (optional(float[2]) x) => (float[2] y) { e = OptionalGetElement(x) y = Neg(e) }")
    np.testing.assert_array_equal(run(proto, device, x=floats(2))[0], -floats(2))
    with pytest.raises(RunError, match="empty"):
        run(proto, device, x=None)


def test_backend_interface():
    x, proto = floats(2), model("g (float[2] x) => (float[2] y) { y = Neg(x) }")
    prepared = onnx_backend.prepare(proto, threads=1)
    np.testing.assert_array_equal([prepared.run(x)[0], prepared.run([x])["y"], prepared.run({"x": x}).y], [-x] * 3)
    np.testing.assert_array_equal(onnx_backend.run_node(helper.make_node("Add", ["a", "b"], ["c"]), [x, x])[0], 2 * x)
    assert onnx_backend.is_compatible(proto) and not onnx_backend.is_compatible(proto, "CUDA")
    assert not onnx_backend.is_compatible(model("g (float[2] x) => (float[2] y) { y = Unheard(x) }"))
    with pytest.raises(FeedError, match="2 values"):
        prepared.run([x, x])
