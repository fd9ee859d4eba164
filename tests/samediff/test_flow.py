"""Switches and frames become If and Loop, and go back."""

import numpy as np
import pytest
from as_a_user import model_bytes
from samediff.sketches import Sketch, collatz, floats

import ferrule
from ferrule.errors import IndexRangeError, LimitError, ModelError
from ferrule.formats.samediff import save_samediff
from ferrule.ops.opaque import If, Loop

f32 = np.float32


@pytest.fixture(params=["as read", "current", "legacy", "ferrule"])
def program_of(request, tmp_path):
    def make(data):
        graph = ferrule.load(data)
        if request.param == "ferrule":
            ferrule.save(graph, tmp_path / "model.ferrule")
            graph = ferrule.load(tmp_path / "model.ferrule")
        elif request.param != "as read":
            save_samediff(graph, tmp_path / "model.fb", layout=request.param)
            graph = ferrule.load(tmp_path / "model.fb")
        return ferrule.compile(graph)

    return make


def test_a_branch_and_a_tensor_array_in_a_loop(program_of):
    program = program_of(collatz().bytes())
    assert program.run({"n": f32(6)})["path"].tolist() == [3, 10, 5, 16, 8, 4, 2, 1]
    assert program.run({"n": f32(27)})["count"] == 111
    assert program.run({"n": f32(1)})["path"].tolist() == []


def test_regions_are_ours():
    (loop,) = [node.op for node in ferrule.load(collatz().bytes()).nodes() if isinstance(node.op, Loop)]
    assert sum(isinstance(node.op, If) for node in loop.regions[0].nodes()) == 1


def test_nested_branches_and_constants_that_wait(program_of):
    s = Sketch()
    x = s.placeholder("x", f32, ())
    is_positive = s.op("greater", x, f32(0))
    low, high = s.switch(x, is_positive)
    small, large = s.switch(high, s.op("greater", high, f32(10)))
    s.op("identity", large, name="large")
    inner = s.op("merge", s.value(f32(100), control_dependencies=("large",)), s.op("multiply", small, f32(2)))
    first = s.op("merge", inner, s.op((1, 3), low))
    # A second branch on the same predicate, which needs the result of the first.
    again = s.switch(first, is_positive)
    s.op("merge", s.op("add", again[0], f32(0.5)), again[1], name="y")
    program = program_of(s.bytes())
    assert [program.run({"x": f32(x)})["y"] for x in (-3, 4, 11)] == [3.5, 8, 100]


def test_an_untaken_branch_does_not_run():
    s = Sketch()
    index = s.placeholder("index", np.int32, ())
    outside, inside = s.switch(index, s.op("less", index, np.int32(2)))
    s.op("merge", s.op("gather", np.array([7, 8], np.int32), inside), outside, name="y")
    assert [s.run("cpu", index=np.int32(index))["y"] for index in (1, 5)] == [8, 5]


def test_a_loop_without_loop_cond_whose_value_grows(program_of):
    s = Sketch()
    limit = s.op("enter", s.placeholder("limit", f32, ()), i=(99,))
    (last,) = s.loop(
        [s.value(np.ones(1, f32))],
        lambda row: s.op("less", s.op((6, 0), row, dimensions=(2**31 - 1,)), limit),
        lambda row: [s.op("concat", row, row, i=(0,))],
    )
    s.op("identity", last, name="y")
    program = program_of(s.bytes())
    assert [len(program.run({"limit": f32(limit)})["y"]) for limit in (0, 5)] == [1, 8]


def test_onnx_control_flow_is_written(tmp_path):
    data = model_bytes(
        """g (int64 n, float[2] x) => (float[2] last, float[trips,2] all) {
          last, all = Loop<body = b (int64 i, bool c, float[2] s) => (bool d, float[2] t, float[2] u) {
            d = Identity(c) two = Constant<value_int=2>() early = Less(i, two)
            t = If<then_branch = p () => (float[2] a) { a = Add(s, x) },
                   else_branch = q () => (float[2] z) { z = Constant<value_floats=[7.0, 9.0]>() }>(early)
            u = Neg(t) }>(n, "", x) }"""
    )
    ferrule.save(ferrule.load(data), tmp_path / "model.fb")
    program, x = ferrule.compile(ferrule.load(tmp_path / "model.fb")), floats(2)
    found = program.run({"n": np.int64(3), "x": x})
    np.testing.assert_allclose(found["all"], [-2 * x, -3 * x, [-7, -9]], 1e-6)
    assert program.run({"n": np.int64(0), "x": x})["all"].shape == (0, 2)


def test_tensor_arrays_take_any_order_and_report_holes():
    s = Sketch()
    handle = s.op("create_list", np.int32(4), types=(1, 5))
    flow = s.op("scatter_list", handle, np.array([3, 0], np.int32), floats(2, 2), (handle[0], 1))
    s.op("read_list", handle, s.placeholder("index", np.int32, ()), flow, name="item")
    np.testing.assert_equal(s.run("cpu", index=np.int32(3))["item"], floats(2, 2)[0])
    with pytest.raises(IndexRangeError, match="never written"):
        s.run("cpu", index=np.int32(1))


def test_a_cycle_is_refused():
    s = Sketch()
    s.op("add", (s.last + 1, 0), f32(1), name="itself")
    with pytest.raises(ModelError, match=r"cycle.*itself"):
        ferrule.load(s.bytes())


def test_long_chains_open_and_deep_nesting_is_refused():
    s = Sketch()
    x = s.placeholder("x", f32, ())
    for _ in range(1200):
        low, high = s.switch(x, s.op("less", x, f32(0)))
        x = s.op("merge", low, s.op((1, 3), high))
    assert sum(isinstance(node.op, If) for node in ferrule.load(s.bytes()).nodes()) == 1200
    for _ in range(80):
        x = s.switch(x, s.op("less", x, f32(0)))[1]
    with pytest.raises(LimitError, match="nested"):
        ferrule.load(s.bytes())
