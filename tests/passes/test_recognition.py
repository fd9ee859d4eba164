"""The forms that the passes must recognise or leave alone."""

import math

import numpy as np
import pytest
from support.models import floats
from support.rewriting import graph_of, op_names

import ferrule
from ferrule import ops
from ferrule.passes import optimize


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
