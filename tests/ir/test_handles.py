"""Handles, rewiring and annotations."""

import pickle
import re

import numpy as np
import pytest
from support.models import model_bytes
from support.paths import ROOT

import ferrule
from ferrule import Dimension, PartialShape, ops
from ferrule.errors import GraphError, ShapeError


def chain():
    x = ferrule.parameter("x", np.float32, ["n", 4])
    first = ops.tanh(x)
    second = first @ np.ones((4, 2), np.float32)
    return ferrule.Graph([x], {"y": second}), x, first, second


def test_handles_describe_the_live_graph():
    _, x, first, second = chain()
    (reader,) = first.consumers
    assert (reader.node, reader.index, reader.source) == (second.node, 0, first)
    assert reader.tensor is first.tensor
    assert (reader.element_type, reader.rank, second.shape[0]) == (np.float32, 2, x.shape[0])
    assert not reader.partial_shape.is_static
    assert second.node.input(1).static_shape == (4, 2)
    assert len({reader, second.node.input(0), second.node.input(1), second, second.node.output()}) == 3
    assert sorted([second, x, first]) == [x, first, second]
    with pytest.raises(GraphError, match="no input 2"):
        second.node.input(2)


def test_a_node_that_nobody_holds_is_no_consumer():
    _, x, _, _ = chain()
    extra = -x
    assert len(x.consumers) == 2
    del extra
    assert len(x.consumers) == 1


def test_rewiring_infers_types_downstream():
    graph, x, first, second = chain()
    first.node.input(0).replace_source_output(x[:1][None])
    assert second.rank == graph.outputs["y"].rank == 3


@pytest.mark.parametrize(
    ("make", "error", "words"),
    [
        (lambda x, second: ops.cast(x, np.float64), ShapeError, "unchanged"),
        (lambda x, second: x[:, :3], ShapeError, "unchanged"),
        (lambda x, second: ops.concat([second, second], 1), GraphError, "cycle"),
        (lambda x, second: np.ones(4), GraphError, "only read an Output"),
    ],
)
def test_a_refused_rewiring_changes_nothing(make, error, words):
    graph, x, first, second = chain()
    before, replacement = str(graph), make(x, second)
    with pytest.raises(error, match=words):
        first.node.input(0).replace_source_output(replacement)
    assert str(graph) == before
    assert first.node.input(0) in x.consumers


def test_annotations_survive_replacing_copying_and_pickling():
    graph, x, first, second = chain()
    first.named("first").rt_info["value"], first.node.rt_info["node"], second.node.input(0).rt_info["input"] = 1, 2, 3
    first.replace(ops.sigmoid(x))
    for each in (graph, graph.copy(), pickle.loads(pickle.dumps(graph))):
        value = each.values()["first"]
        assert value.op.name == "Sigmoid"
        assert (value.rt_info, value.node.rt_info, value.consumers[0].rt_info) == (
            {"value": 1},
            {"node": 2},
            {"input": 3},
        )


def test_relevance_to_shapes():
    text = """g (float[a, b] x, int64[2] pattern, float[c, d] like) => (float[e, f] y, float[g, h] z)
        { y = Reshape(x, pattern) shape = Shape(like) z = Reshape(x, shape) }"""
    assert ferrule.load(model_bytes(text)).shape_relevant_inputs() == ["pattern"]
    assert not ops.shape_of(chain()[1]).node.input(0).is_relevant_to_values


def test_partial_shapes():
    wide, narrow = PartialShape((Dimension(2, 8), Dimension())), PartialShape((Dimension(5, 9), Dimension(3, 3)))
    merged = wide.merge(narrow)
    assert merged == PartialShape((Dimension(5, 8), Dimension(3, 3)))
    assert wide.relaxes(merged) and PartialShape(None).relaxes(wide) and not merged.relaxes(wide)
    assert not wide.compatible(PartialShape((Dimension(9, 9), Dimension())))


def test_an_undeclared_input_is_refused():
    with pytest.raises(GraphError, match="not among the graph's inputs"):
        ferrule.Graph([], {"y": chain()[3]})


def test_the_manual_runs():
    scope = {}
    for block in re.findall(r"```python\n(.*?)```", (ROOT / "docs" / "graphs.md").read_text(), re.S):
        exec(block, scope)
    assert "Tanh" in str(scope["graph"]) and "Minimum" not in str(scope["graph"])
