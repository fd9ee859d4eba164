"""The pattern engine, and the forms that the passes must recognise or leave alone."""

import math

import numpy as np
import pytest
from as_a_user import floats

import ferrule
from ferrule import ops
from ferrule.errors import GraphError
from ferrule.passes import optimize
from ferrule.rewrite import Declined, anything, constant, of, rewrite, rule

X = anything("x")


def graph_of(build, shape=(2, 6, 8)):
    x = ferrule.parameter("x", np.float32, shape)
    return ferrule.Graph([x], {"y": build(x)})


def op_names(graph):
    return [node.op.name for node in graph.nodes() if node.op.name not in ("Parameter", "Result", "Constant")]


def test_a_rule_runs_to_a_fixed_point_in_either_order_and_keeps_annotations():
    @rule(X * 2)
    def doubling(x):
        return x + x

    graph = graph_of(lambda x: 2 * (x * 2) * 3)
    graph.outputs["y"].node.sources[0].named("inner").rt_info["mine"] = True
    assert rewrite(graph, [doubling]) == 2
    assert op_names(graph) == ["Add", "Add", "Multiply"]
    assert graph.values()["inner"].rt_info == {"mine": True}


def test_a_repeated_name_is_one_value_and_refusals_are_kept():
    @rule((X - X) + constant("c"))
    def never(x, c):
        return Declined("it may be infinite")

    refusals = []
    assert rewrite(graph_of(lambda x: (x - x + 1) * (x - abs(x) + 1)), [never], refusals) == 0
    assert [(refusal.rule, refusal.reason) for refusal in refusals] == [("never", "it may be infinite")]


@pytest.mark.parametrize("replace", [lambda x: ops.cast(x, np.int32), lambda x: x[0], ops.tanh, lambda x: None])
def test_a_rule_that_changes_a_type_or_never_ends_is_named(replace):
    @rule(of("tanh", X))
    def faulty(x):
        return replace(x)

    with pytest.raises(GraphError, match="faulty"):
        rewrite(graph_of(ops.tanh), [faulty])


def mean(x):
    return ops.reduce_mean(x, -1, keep=True)


def layer_norm(x):
    centered = x - mean(x)
    return centered / ops.sqrt(mean(centered**2) + 1e-5)


def spelt_softmax(x):
    weights = ops.exp(x - ops.reduce_max(x, -1, keep=True))
    return weights / ops.reduce_sum(weights, -1, keep=True)


def attention(x):
    return spelt_softmax(x @ ops.move_axis(x, -1, -2) / 4 + floats(6, 6)) @ x


FORMS = {
    "layer norm": (layer_norm, ["Normalize"]),
    "RMS norm": (lambda x: x * (1 / ops.sqrt(mean(x * x) + 1e-6)), ["Normalize"]),
    "softmax": (spelt_softmax, ["Softmax"]),
    "GELU": (lambda x: x * (ops.erf(x / math.sqrt(2)) + 1) * 0.5, ["Gelu"]),
    "tanh GELU": (lambda x: 0.5 * x * (1 + ops.tanh(math.sqrt(2 / math.pi) * (x + 0.044715 * x**3))), ["Gelu"]),
    "attention": (attention, ["Attention"]),
    "scaled product": (lambda x: (x @ floats(8, 3) + floats(3)) * floats(3, seed=1) + 2, ["MatMul", "Add"]),
    "constants and repeats": (lambda x: ops.tanh(x) * ops.tanh(x) * ops.exp(ops.constant(0.0)), ["Tanh", "Multiply"]),
}
LOOKALIKES = {
    "Gelu": lambda x: x * (ops.erf(x / 1.5) + 1) * 0.5,
    "Normalize": lambda x: (x - mean(x)) / ops.sqrt(ops.reduce_mean((x - mean(x)) ** 2, 1, keep=True) + 1e-5) * 1,
    "Attention": lambda x: ops.softmax(x @ ops.move_axis(x, -1, -2), 1) @ x,
}


def optimized(build):
    graph, feeds = graph_of(build), {"x": floats(2, 6, 8)}
    wanted = ferrule.compile(graph, "reference").run(feeds)["y"]
    optimize(graph)
    np.testing.assert_allclose(ferrule.compile(graph, "reference").run(feeds)["y"], wanted, atol=1e-5)
    return op_names(graph)


@pytest.mark.parametrize("name", FORMS)
def test_a_spelt_out_form_is_recognised(name):
    build, wanted = FORMS[name]
    assert optimized(build) == wanted


@pytest.mark.parametrize("name", LOOKALIKES)
def test_a_lookalike_keeps_its_meaning(name):
    assert optimized(LOOKALIKES[name]) != [name]
