"""What an operator sees of a program: its counts, its log and its memory."""

import gc
import logging
import pickle
import sys
import threading
import weakref

import numpy as np
import pytest
from support.models import floats, model_bytes

import ferrule
from ferrule import ops, ort
from ferrule.cache import finish_writing
from ferrule.compiler import log, pipeline
from ferrule.runtime.executable import RUNS_A_REVIEW

TWO_LAYERS = model_bytes(
    "g (float[n, 256] x) => (float[n, 256] y) { h = MatMul(x, w) r = Relu(h) y = MatMul(r, w) }", w=floats(256, 256)
)
AXES = model_bytes("g (float[2, 3] x, int64[1] axes) => (float[?, ?] y) { y = ReduceSum(x, axes) }")
AXES_FEEDS = {"x": floats(2, 3), "axes": np.array([1])}
STRINGS = model_bytes(
    """g (float[n] x) => (float[?] y) {
        text = Cast <to = 8> (x) back = Cast <to = 1> (text) found = NonZero(back)
        places = Cast <to = 1> (found) y = ReduceSum <keepdims = 0> (places, first) }""",
    first=np.array([0]),
)


def test_a_session_compiles_in_its_constructor_and_counts():
    first = ort.InferenceSession(TWO_LAYERS)
    assert first.get_statistics() | {"weight_bytes": 0} == dict.fromkeys(first.get_statistics(), 0) | {
        "compilations": 1
    }
    second = ort.InferenceSession(TWO_LAYERS)
    for rows in (1, 300, 7):
        second.run(None, {"x": floats(rows, 256)})
    found = second.get_statistics()
    assert [found[name] for name in ("runs", "compilations", "cache_hits")] == [3, 0, 1]
    assert found["weight_bytes"] == 256 * 256 * 4 and found["working_bytes"] >= 300 * 256 * 4


@pytest.mark.parametrize("again", [lambda program: pickle.loads(pickle.dumps(program)), None], ids=["pickle", "cache"])
def test_a_model_with_host_ops_and_sizes_from_data_is_not_compiled_again(again, monkeypatch):
    program = ferrule.compile(ferrule.load(STRINGS))
    finish_writing()
    if again:
        monkeypatch.setenv("FERRULE_CACHE_DIR", "/proc/self/none")
    twin = again(program) if again else ferrule.compile(ferrule.load(STRINGS))
    for each in (program, twin):
        assert each.run({"x": np.float32([0, 2, 0, 5])})["y"].tolist() == [1, 3]
        assert each.run({"x": np.float32([0])})["y"].tolist() == []
    assert (program.compilations, twin.compilations) == (1, 0) and twin.host_ops == program.host_ops != []


def test_the_log_says_why_a_run_waits(caplog):
    with caplog.at_level(logging.INFO, "ferrule"):
        ferrule.compile(ferrule.load(AXES)).run(AXES_FEEDS)
    (waits,) = [record.message for record in caplog.records if record.levelno == logging.WARNING]
    assert "a run waits for the compiler" in waits and "ReduceSum" in waits and "compiled" in caplog.messages[-1]


@pytest.mark.parametrize(("severity", "lines"), [(3, 0), (2, 1), (1, 3), (-1, 1)])
def test_severity_levels_control_the_log(severity, lines, capsys, monkeypatch):
    monkeypatch.setattr(logging.root, "handlers", [])
    ort.InferenceSession(AXES, ort.SessionOptions(log_severity_level=severity)).run(None, AXES_FEEDS)
    assert len(capsys.readouterr().err.splitlines()) == lines


@pytest.mark.parametrize("is_terminal", [False, True])
def test_progress_shows_only_on_a_terminal(is_terminal, capsys, monkeypatch):
    monkeypatch.setattr(log, "QUIET_SECONDS", 0)
    monkeypatch.setattr(sys.stderr, "isatty", lambda: is_terminal)
    ferrule.compile(ferrule.load(TWO_LAYERS))
    shown = capsys.readouterr().err
    assert shown.startswith("\rferrule: ") == is_terminal and not shown.rstrip("\r").rpartition("\r")[2].strip()


def test_a_run_takes_no_lock_that_compiling_holds(monkeypatch):
    ready, other = ferrule.compile(ferrule.load(AXES)), ferrule.compile(ferrule.load(TWO_LAYERS))
    ready.run(AXES_FEEDS)
    build, results = pipeline.build, []

    def meanwhile():
        results.extend([ready.run(AXES_FEEDS), other.run({"x": floats(77, 256)})])

    def interrupted(*arguments):
        (thread := threading.Thread(target=meanwhile, daemon=True)).start()
        thread.join(60)
        assert len(results) == 2
        return build(*arguments)

    monkeypatch.setattr(pipeline, "build", interrupted)
    assert ready.run(AXES_FEEDS | {"axes": np.array([0])})["y"].shape == (1, 3)


def test_memory_for_an_outsized_request_is_given_back():
    program = ferrule.compile(ferrule.load(TWO_LAYERS))
    program.run({"x": floats(20_000, 256)})
    assert program.statistics["working_bytes"] > 20_000_000
    for _ in range(2 * RUNS_A_REVIEW):
        small = program.run({"x": floats(3, 256)})["y"]
    assert program.statistics["working_bytes"] < 1_000_000
    np.testing.assert_array_equal(small, program.run({"x": floats(3, 256)})["y"])


def test_large_results_are_recycled_only_once_nothing_refers_to_them():
    x = ferrule.parameter("x", np.float32, [20_000])
    program = ferrule.compile(ferrule.Graph([x], {"y": x + 1}))
    views = [program.run({"x": np.full(20_000, number, "f")})["y"][5:9].view(np.uint8) for number in range(6)]
    assert [view.view("f")[0] for view in views] == [1, 2, 3, 4, 5, 6]
    del views
    assert len({program.run({"x": floats(20_000)})["y"].ctypes.data for _ in range(6)}) == 1


def test_code_is_freed_with_its_program():
    x = ferrule.parameter("x", np.float32, ["n"])
    program = ferrule.compile(ferrule.Graph([x], {"y": ops.tanh(x)}))
    program.run({"x": floats(3)})
    (route,) = program._routes_by_set.values()
    memory = weakref.ref(route.function.executables[0].image.memory)
    del program, route
    gc.collect()
    assert memory() is None
