"""The pattern engine."""

import numpy as np
import pytest
from support.rewriting import graph_of, op_names

from ferrule import ops
from ferrule.errors import GraphError
from ferrule.rewrite import Declined, anything, constant, of, rewrite, rule

X = anything("x")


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
