"""Scripts give what the same functions give in Python."""

import numpy as np
import pytest
from support.comparing import OTHER_TARGETS, compile_for

import ferrule
from ferrule.codegen.script import Script, parallel
from ferrule.errors import RunError
from ferrule.ir import TensorType
from ferrule.lower.routines import routine


@Script
def collatz_steps(n):
    steps = 0
    while n != 1:
        n, steps = n // 2 if n % 2 == 0 else 3 * n + 1, steps + 1
    return steps


@Script
def control_flow(x, out):
    for (row,) in parallel(len(x), cost=1000):
        total, seen = 0.0, np.empty(x.shape[1], np.int64)
        for column in range(x.shape[1] - 1, -1, -1):
            seen[column], out[row, column] = collatz_steps(abs(x[row, column]) + 1), -1
        for column in range(x.shape[1]):
            if 3 < x[row, column] <= 20 or not seen[column] % 5:
                continue
            elif x[row, column] > 95:
                break
            for factor in (2, 3):
                total += max(seen[column], 7) * factor / 4
            out[row, column] = total


@Script
def vectors(x, out):
    for (row,) in parallel(len(x), cost=10):
        for column in range(x.shape[1]):
            out[row, column] = 0
        for start in range(0, x.shape[1] - 3, 4):
            if any(x[row, start : start + 4] > 80):
                out[row, start : start + 4] = np.float32(x[row, start : start + 4]) / 2 + row


@Script
def small_only(x, out):
    for row, column in parallel(len(x), x.shape[1], cost=1):
        assert x[row, column] < 50, x[row, column]
        out[row, column] = 1


@Script
def changes_type(x, out):
    for _ in parallel(1, cost=1):
        total = 0
        total += x[0, 0] / 2
        out[0, 0] = total


@Script
def uses_a_list(x, out):
    for _ in parallel(1, cost=1):
        out[0, 0] = [x[0, 0]][0]


def graph_of(script, failure=""):
    x = ferrule.parameter("x", np.int64, ["rows", "columns"])
    (y,) = routine(script, lambda x: (TensorType(np.dtype(np.float64), x.shape),), [x], failure)
    return ferrule.Graph([x], {"y": y})


@pytest.mark.parametrize("target", ["host", *OTHER_TARGETS])
@pytest.mark.parametrize("script", [control_flow, vectors])
def test_a_script_agrees_with_python(script, target, monkeypatch):
    program = compile_for(graph_of(script), target, monkeypatch, threads=2)
    for shape in ((0, 3), (3, 0), (1, 1), (200, 23)):
        x, wanted = np.random.default_rng(0).integers(-100, 100, shape), np.empty(shape)
        script(x, wanted)
        np.testing.assert_array_equal(program.run({"x": x})["y"], wanted)


def test_an_assertion_stops_the_run_and_says_what_it_found():
    program = ferrule.compile(graph_of(small_only, "it cannot take"))
    with pytest.raises(RunError, match="it cannot take 77"):
        program.run({"x": np.array([[1, 77]])})
    assert program.run({"x": np.array([[1, 7]])})["y"].tolist() == [[1, 1]]


@pytest.mark.parametrize(("script", "error"), [(changes_type, TypeError), (uses_a_list, SyntaxError)])
def test_what_is_outside_the_subset_is_refused_by_name(script, error):
    with pytest.raises(error, match=script.function.__name__):
        ferrule.compile(graph_of(script)).run({"x": np.ones((1, 1), np.int64)})
