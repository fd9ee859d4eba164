"""Switches and frames become If and Loop, and go back."""

import numpy as np
import pytest
from support.models import model_bytes
from support.samediff.sketches import Sketch, collatz, floats

import ferrule
from ferrule.errors import IndexRangeError, LimitError, ModelError, RunError
from ferrule.formats.samediff import load_samediff, save_samediff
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


def asserting(place):
    """A graph of `x` with an assertion that nothing reads, an `x` that passes, and an `x` that fails."""
    s = Sketch()
    x = s.placeholder("x", f32, ())

    def check(value):
        s.op("Assert", s.op("less", value, f32(5), name="small"), name="guard")
        return value

    def branch(value):
        low, high = s.switch(value, s.op("less", value, f32(10)))[::-1]
        return s.op("merge", check(low), high)

    def count(test=lambda n: n, body=lambda n: n):
        first = s.value(f32(0))
        return s.loop([first], lambda n: s.op("less", test(n), x), lambda n: [s.op("add", body(n), f32(1))])[0]

    def unmerged():
        check(s.switch(x, s.op("less", x, f32(10)))[1])
        return x

    build, good, bad = {
        "outside": (lambda: check(x), 4, 5),
        "branch": (lambda: branch(x), 12, 7),
        "branch with no merge": (unmerged, 12, 7),
        "body": (lambda: count(body=check), 5, 6),
        "test": (lambda: count(test=check), 4, 5),
        "branch in a body": (lambda: count(body=branch), 5, 6),
    }[place]
    s.op("multiply", build(), f32(2), name="y")
    return s, f32(good), f32(bad)


@pytest.mark.parametrize("place", ["outside", "branch", "branch with no merge", "body", "test", "branch in a body"])
def test_a_false_assertion_raises(place, program_of):
    sketch, good, bad = asserting(place)
    program = program_of(sketch.bytes())
    for _ in range(2):
        assert program.run({"x": good})["y"] == 2 * good
        with pytest.raises(RunError, match=r'Assert ".*the condition ".*" is false'):
            program.run({"x": bad})


def test_a_part_keeps_the_assertions_that_need_no_further_input():
    sketch, good, bad = asserting("outside")
    sketch.op("Assert", sketch.placeholder("other", np.bool_, ()))
    program = ferrule.compile(load_samediff(sketch.bytes(), outputs=["y"]))
    assert program.run({"x": good})["y"] == 8
    with pytest.raises(RunError, match=r'Assert "guard".*"small" is false'):
        program.run({"x": bad})


def test_an_assertion_still_fails_in_an_onnx_file(tmp_path):
    sketch, good, bad = asserting("branch in a body")
    ferrule.save(ferrule.load(sketch.bytes()), tmp_path / "model.onnx")
    program = ferrule.compile(ferrule.load(tmp_path / "model.onnx"))
    assert program.run({"x": good})["y"] == 10
    with pytest.raises(IndexRangeError):
        program.run({"x": bad})
