"""`ferrule.validate` and `ferrule devices`."""

import numpy as np
import pytest
from support.models import COUNTER, floats, model_bytes
from typer.testing import CliRunner

import ferrule
from ferrule import ops
from ferrule.cli import devices
from ferrule.cli.commands import app
from ferrule.errors import GraphError, UnsupportedError
from ferrule.llvm import jit


def image_graph():
    x, y = (ferrule.parameter(name, np.float32, ("n", 3, f"{name}h", f"{name}w")) for name in "xy")
    outputs = {
        "squares": ops.exp(ops.reorg(x, 2)) + 1,
        "joined": ops.concat_at(ops.full((2, *y.shape[1:]), 0, "f"), y, 1),
    }
    return ferrule.Graph([x, y], outputs)


@pytest.mark.parametrize("device", ["cpu", "reference"])
def test_a_sound_graph_has_no_problem_and_nothing_is_compiled(device, monkeypatch):
    monkeypatch.setattr(jit, "Batch", None)
    graph = image_graph()
    before = str(graph)
    assert ferrule.validate(graph, device) == []
    assert ferrule.validate(graph, device, shapes={"x": (1, 3, 4, "w"), "y": ("n", 3, 5, 5)}) == []
    assert str(graph) == before


def test_every_problem_is_reported_once():
    problems = ferrule.validate(image_graph(), "abacus", shapes={"x": (2, 3, 5, 4), "z": (1,)})
    wanted = ["no device 'abacus'", "'z'", "does not divide the height 5", "2 entries at the offset 1"]
    assert len(problems) == len(wanted)
    assert all(text in problem for text, problem in zip(wanted, problems, strict=True))


@pytest.mark.parametrize("shape", [(1, 4, 2, 2), (1, 3, 2), (1, 3, -2, 2), (1, 3, None, 2), (7, 3, 2, 2)])
def test_shapes_that_an_input_cannot_have(shape):
    (problem,) = ferrule.validate(image_graph(), shapes={"y": (1, 3, 2, 2), "x": shape})
    assert "input 'x'" in problem


def test_models_with_loops_stored_inputs_and_shapes_from_data():
    text = """g (float[n, k] x, int64[2] shape, float[4, 2] w) => (float[n, 2] y, float[a, b] z) {
        y = MatMul(x, w)
        z = Reshape(x, shape)
    }"""
    graph = ferrule.load(model_bytes(text, w=floats(4, 2)))
    assert ferrule.validate(graph) == ferrule.validate(ferrule.load(model_bytes(COUNTER))) == []
    assert ferrule.validate(graph, shapes={"x": (3, 4)}) == []
    (problem,) = ferrule.validate(graph, shapes={"x": (3, 5)})
    assert "MatMul" in problem


def test_only_graphs_are_taken():
    with pytest.raises(GraphError, match=r"ferrule\.load"):
        ferrule.validate("model.onnx")


def test_devices_lists_the_processor_and_says_why_a_device_is_missing(monkeypatch):
    def missing():
        raise UnsupportedError("no driver; install [one]")

    monkeypatch.setitem(devices.LISTS, "opencl", missing)
    monkeypatch.setitem(devices.LISTS, "cuda", lambda: {"cuda:0": "first card", "cuda:1": "second card"})
    result = CliRunner().invoke(app, ["devices"])
    lines = [" ".join(line.split()) for line in result.output.splitlines()]
    assert result.exit_code == 0
    assert lines[0].startswith("cpu ") and "thread" in lines[0]
    assert {"opencl unavailable: no driver; install [one]", "cuda:0 first card", "cuda:1 second card"} <= set(lines)
