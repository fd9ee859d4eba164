"""Graphs of one input, and what is left of them after rewriting."""

import numpy as np

import ferrule


def graph_of(build, shape=(2, 6, 8)):
    x = ferrule.parameter("x", np.float32, shape)
    return ferrule.Graph([x], {"y": build(x)})


def op_names(graph):
    return [node.op.name for node in graph.nodes() if node.op.name not in ("Parameter", "Result", "Constant")]
