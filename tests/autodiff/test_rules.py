"""Every gradient rule against finite differences, and the CPU against the reference.

FERRULE_ALL_GRADIENTS=1 adds third derivatives, and runs every convolution and pool on images of changing size.
"""

import os
import platform

import numpy as np
import pytest
from support.autodiff.cases import CASES
from support.autodiff.differences import assert_close, assert_matches_differences, run

import ferrule
from ferrule import ops
from ferrule.autodiff import gradients
from ferrule.ops.elementwise import FUNCTIONS

EVERYTHING = os.environ.get("FERRULE_ALL_GRADIENTS") == "1"


def test_every_real_function_has_a_case():
    assert {name for name, row in FUNCTIONS.items() if "f" in row.kinds and not row.compares} <= CASES.keys()


@pytest.mark.parametrize("order", [0, 1, 2] if EVERYTHING else [0, 1])
@pytest.mark.parametrize("name", CASES)
def test_against_differences(name, order):
    case = CASES[name]
    assert_matches_differences(case.graph(np.float64, order, is_open=order != 1), case.feeds(np.float64))


@pytest.mark.parametrize("name", CASES)
def test_cpu_against_reference(name, monkeypatch):
    monkeypatch.setenv("FERRULE_GUARD", "1")
    case = CASES[name]
    want = run(ferrule.grad(case.graph(np.float64)), case.feeds(np.float64))
    graph = ferrule.grad(case.graph(np.float32, is_open=True))
    assert_close(run(graph, case.feeds(np.float32), "cpu"), want)


@pytest.mark.parametrize(
    "name", [n for n in CASES if n.startswith(("conv", "pool", "relu then"))][:: 1 if EVERYTHING else 4]
)
def test_images_of_changing_size(name, monkeypatch):
    monkeypatch.setenv("FERRULE_GUARD", "1")
    case = CASES[name]
    graph, feeds = ferrule.grad(case.graph(np.float64, is_open=True)), case.feeds(np.float64)
    program, (batch, channels, *space) = ferrule.compile(graph), case.shapes[0]
    for more in (0, 1, 3):
        shape = (batch + more, channels, *(size + more * (axis + 1) for axis, size in enumerate(space)))
        feeds["x0"] = np.random.default_rng(more).standard_normal(shape)
        assert_close(program.run(feeds).values(), run(graph, feeds), 1e-9)


@pytest.mark.parametrize("target", ["avx2", "neon-shaped"] if platform.machine() in ("x86_64", "AMD64") else [])
@pytest.mark.parametrize("name", ["conv wide", "pool maximum 2-D", "scatter add 70", "transpose"])
def test_other_vector_widths(name, target, monkeypatch):
    monkeypatch.setenv("FERRULE_TARGET", target)
    test_cpu_against_reference(name, monkeypatch)


@pytest.mark.parametrize("name", ["conv grouped", "conv depthwise", "relu then pool", "matmul of rows", "layer norm"])
def test_an_empty_batch(name):
    case = CASES[name]
    graph, feeds = ferrule.grad(case.graph(np.float32, is_open=True)), case.feeds(np.float32)
    program, empty = ferrule.compile(graph), feeds | {"x0": feeds["x0"][:0]}
    for given in (empty, feeds, empty):
        assert_close(program.run(given).values(), run(graph, given))
    assert not any(array.any() for array in program.run(empty).values())


def _slope(function, values, device, order=1):
    x = ferrule.parameter("x", np.float32, np.shape(values))
    y = function(x)
    for _ in range(order):
        (y,) = gradients(y, [x])
    return run(ferrule.Graph([x], {"y": y}), {"x": np.array(values, np.float32)}, device)[0]


@pytest.mark.parametrize("device", ["reference", "cpu"])
@pytest.mark.parametrize(
    ("function", "x", "expected"),
    [
        (ops.relu, [-1, 0, 1], [0, 0, 1]),
        (abs, [-1, 0, 1], [-1, 0, 1]),
        (lambda x: ops.clip(x, -1, 1), [-2, -1, 1, 2], [0, 1, 1, 0]),
        (lambda x: ops.maximum(x[0], x[1]) + 2 * ops.minimum(x[0], x[1]), [3, 3], [1.5, 1.5]),
        (lambda x: ops.maximum(0, x), [0], [0.5]),
        (ops.reduce_max, [2, 1, 2], [0.5, 0, 0.5]),
        (lambda x: ops.cumulative("maximum", x, 0), [2, 1, 2], [2, 0, 1]),
        (lambda x: ops.pool("maximum", x, 2), [[[[1, 5], [5, 5]]]], [[[[0, 1], [0, 0]]]]),
        (lambda x: ops.pool("maximum", x, 2, before=2), [[[-np.inf, -np.inf]]], [[[2, 0]]]),
        (lambda x: ops.pool("maximum", x, 3), [[[1, np.nan, 2]]], [[[0, 1, 0]]]),
        (lambda x: ops.pool("maximum", ops.relu(x), 2, strides=2), [[[0, -1, 2, 2]]], [[[0, 0, 1, 0]]]),
        (ops.reduce_product, [2, 0, 3], [0, 6, 0]),
        (lambda x: ops.cumulative("multiply", x, 0), [2, 0, 3], [1, 8, 0]),
        (lambda x: ops.scatter(x[:1], [ops.constant([0, 0])], x[1:], "multiply"), [2, 0, 3], [0, 6, 0]),
        (lambda x: x[0] ** x[1], [0, 2], [0, 0]),
        (lambda x: ops.where(ops.less(x, 0), ops.expm1(x), x), [1000], [1]),
        (lambda x: x**0, [0], [0]),
    ],
)
def test_ties_and_zeros_are_as_in_pytorch(function, x, expected, device):
    np.testing.assert_array_equal(_slope(function, x, device), expected)


def test_high_orders():
    assert _slope(lambda x: x**4, [0, 2], "cpu", 4).tolist() == [24, 24]
    assert _slope(lambda x: x**2, [0, 2], "cpu", 4).tolist() == [0, 0]
    np.testing.assert_allclose(_slope(ops.sin, [0.5], "cpu", 5), [np.cos(0.5)], rtol=1e-6)


def test_log_softmax_is_smooth_at_a_tie():
    def curvature(x):
        return gradients(ops.log_softmax(x)[0], [x])[0][0]

    np.testing.assert_allclose(_slope(curvature, [0, 0], "cpu"), [-0.25, 0.25], rtol=1e-6)


def test_an_open_size_may_turn_out_to_broadcast():
    a, b = ferrule.parameter("a", np.float32, ["m"]), ferrule.parameter("b", np.float32, ["n"])
    program = ferrule.compile(ferrule.grad(ferrule.Graph([a, b], {"y": a * b})))
    for m, n in [(3, 3), (4, 4), (1, 5), (5, 1), (1, 1), (0, 1), (0, 0)]:
        results, count = program.run({"a": np.full(m, 2, "f"), "b": np.full(n, 3, "f")}), m if n == 1 else n
        assert results["d_a"].tolist() == [3 * (count if m == 1 else 1)] * m
        assert results["d_b"].tolist() == [2 * (count if n == 1 else 1)] * n


def test_an_inner_recurrence_of_changing_length():
    case = CASES["recurrence in a recurrence"]
    graph = ferrule.grad(case.graph(np.float64, is_open=True))
    program, feeds = ferrule.compile(graph), case.feeds(np.float64)
    for outer, inner in [(2, 2), (3, 3), (3, 4), (3, 2), (2, 1), (2, 0), (0, 2)]:
        feeds["x1"] = np.random.default_rng(inner).standard_normal((outer, inner, 3))
        assert_close(program.run(feeds).values(), run(graph, feeds), 1e-9)
