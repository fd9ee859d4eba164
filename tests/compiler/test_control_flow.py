"""Branches and loops in native code, against ONNX Runtime; and stopping them."""

import itertools

import numpy as np
import onnxruntime
import pytest
from support.kernels import kernels_of
from support.models import COUNTER, floats, model_bytes

import ferrule
from ferrule import errors, ort

BRANCHES = """g (float[n, 4] x, bool c) => (float[?, 4] y, float[n, 4] z) <int64[1] zero = {0}, int64[1] two = {2}> {
    picked, z = If <
        then_branch = t () => (float[?, 4] a, float[n, 4] b) { a = Concat <axis = 0> (x, x) b = MatMul(x, w) },
        else_branch = e () => (float[?, 4] a, float[n, 4] b) { a = Slice(x, zero, two) b = Identity(x) }> (c)
    y = Tanh(picked)
}"""
WHILE = """g (float[n, 4] x, int64 most, float limit) => (float[n, 4] y, float[?, n, 4] all) <bool yes = {1}> {
    y, all = Loop <body = b (int64 i, bool go, float[n, 4] h) => (bool more, float[n, 4] next, float[n, 4] seen) {
        step = Cast <to = 1> (i) moved = MatMul(h, w) bent = Tanh(moved) next = Add(bent, step) seen = Neg(next)
        top = ReduceMax <keepdims = 0> (next) more = Less(top, limit)
    }> (most, yes, x)
}"""
NESTED = """g (float[n, 4] x, int64 most) => (float[n, 4] y) <bool yes = {1}, int64 two = {2}, int64 zero = {0}> {
    y = Loop <body = outer (int64 i, bool go, float[n, 4] h) => (bool more, float[n, 4] next) {
        more = Identity(go) rest = Mod(i, two) even = Equal(rest, zero)
        inner = Loop <body = b (int64 j, bool on, float[n, 4] k) => (bool still, float[n, 4] after) {
            still = Identity(on) moved = MatMul(k, w) after = Tanh(moved)
        }> (i, yes, h)
        next = If <then_branch = t () => (float[n, 4] a) { a = Add(inner, x) },
                   else_branch = e () => (float[n, 4] a) { a = Sub(inner, h) }> (even)
    }> (most, yes, x)
}"""
SCAN = """g (float[4] first, float[n, 4] x) => (float[4] last, float[n, 4] all) {
    last, all = Scan <num_scan_inputs = 1, body = b (float[4] h, float[4] row) => (float[4] next, float[4] seen) {
        moved = MatMul(h, w) sum = Add(moved, row) next = Tanh(sum) seen = Identity(next)
    }> (first, x)
}"""
ROWS = (3, 1, 40)
CASES = {
    "branches": (BRANCHES, [{"x": floats(n, 4), "c": np.array(c)} for n in ROWS for c in (True, False)]),
    "while": (
        WHILE,
        [
            {"x": floats(n, 4), "most": np.array(most), "limit": np.array(limit, "f")}
            for n, (most, limit) in itertools.product(ROWS, [(1, 9), (5, 9), (2**63 - 1, 700), (9, -5)])
        ],
    ),
    "nested": (NESTED, [{"x": floats(n, 4), "most": np.array(most)} for n in ROWS for most in (0, 1, 2, 7)]),
    "scan": (SCAN, [{"first": floats(4), "x": floats(n, 4)} for n in ROWS]),
}


@pytest.mark.parametrize("device", ["cpu", "guarded", pytest.param("opencl", marks=pytest.mark.opencl)])
@pytest.mark.parametrize("name", CASES)
def test_one_compilation_serves_every_path(name, device, monkeypatch):
    monkeypatch.setenv("FERRULE_GUARD", str(int(device == "guarded")))
    text, requests = CASES[name]
    source = model_bytes(text, w=floats(4, 4))
    program = ferrule.compile(ferrule.load(source), device.replace("guarded", "cpu"))
    oracle = onnxruntime.InferenceSession(source)
    for feeds in requests:
        for found, wanted in zip(program.run(feeds).values(), oracle.run(None, feeds), strict=True):
            np.testing.assert_allclose(found, wanted, rtol=1e-4, atol=1e-4, strict=True)
    (function,) = [route.function for route in program._routes_by_set.values()]
    assert program.compilations == 1 and function.executables[0].artifact.graphs == []


def test_a_branch_that_is_not_taken_may_have_sizes_that_do_not_fit():
    text = """g (float[n] x, float[m] y, bool c) => (float[?] z) <int64[2] pairs = {-1, 2}, int64[1] flat = {-1}> {
        z = If <then_branch = t () => (float[?] a) { b = Reshape(x, pairs) a = Reshape(b, flat) },
                else_branch = e () => (float[?] a) { a = Neg(y) }> (c) }"""
    program, feeds = ferrule.compile(ferrule.load(model_bytes(text))), {"x": floats(3), "y": floats(5)}
    np.testing.assert_array_equal(program.run(feeds | {"c": np.array(False)})["z"], -feeds["y"])
    with pytest.raises(errors.ShapeError, match=r"Reshape.*3 elements"):
        program.run(feeds | {"c": np.array(True)})
    assert program.compilations == 1


def after(calls):
    counter = itertools.count()
    return lambda: next(counter) >= calls


def test_an_endless_loop_can_be_stopped_and_the_next_run_is_right():
    program, x = ferrule.compile(ferrule.load(model_bytes(COUNTER))), np.ones(2, np.float32)
    with pytest.raises(errors.RunError, match="asked to stop"):
        program.run({"trips": np.array(1 << 60), "x": x}, after(3))
    assert program.run({"trips": np.array(3), "x": x}, after(9))["y"].tolist() == [-1, -1]


def test_a_recurrent_layer_and_a_chain_of_steps_can_be_stopped():
    recurrent = "g (float[n, 8, 256] x) => (float[?, ?, ?, ?] y) { y = RNN <hidden_size = 256> (x, w, w) }"
    chain = "g (float[n, 8, 256] x) => (float[?, ?, ?] y) { a = MatMul(x, w) b = MatMul(a, w) y = MatMul(b, w) }"
    for text in (recurrent, chain):
        program = ferrule.compile(ferrule.load(model_bytes(text, w=floats(1, 256, 256) / 16)))
        feeds = {"x": floats(4000, 8, 256)}
        wanted = program.run(feeds)["y"]
        assert len(kernels_of(program, {"x": floats(2, 8, 256)})) >= 3
        with pytest.raises(errors.RunError, match="asked to stop"):
            program.run(feeds, after(2))
        np.testing.assert_array_equal(program.run(feeds, after(10**9))["y"], wanted)


def test_terminate_ends_a_run_that_has_started():
    is_time = after(5)

    class Soon(ort.RunOptions):
        terminate = property(lambda self: is_time(), lambda self, value: None)

    with pytest.raises(errors.RunError, match="asked to stop"):
        ort.InferenceSession(model_bytes(COUNTER)).run(None, {"trips": np.array(1 << 60), "x": floats(2)}, Soon())
