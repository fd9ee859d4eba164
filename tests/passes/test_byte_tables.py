"""An activation between two 8-bit tensors is one table, with the reference's result for every byte."""

import numpy as np
import pytest
from support.comparing import compile_for
from support.kernels import kernels_of

import ferrule
from ferrule import ops


def real(x, scale=0.05):
    return ops.dequantize(x, ops.constant(scale, np.float32), ops.constant(7, x.dtype))


def rounded(x, dtype, scale=0.03):
    return ops.quantize(x, ops.constant(scale, np.float32), ops.constant(20, dtype))


FUNCTIONS = {
    "swish, rounded twice": lambda x: real(x) * real(rounded(ops.sigmoid(real(x)), np.uint8, 1 / 200), 1 / 200),
    "hard swish": lambda x: real(x) * ops.minimum(ops.maximum(real(x) * 0.2 + 0.5, 0), 1),
    "NaN and infinity": lambda x: ops.log(real(x)),
    "of a transposed slice": lambda x: ops.tanh(real(ops.transpose(x)[1:])),
}


def kernels_for(y, x, target, monkeypatch, sizes):
    graph = ferrule.Graph([x], {"y": y})
    program, reference = compile_for(graph, target, monkeypatch, threads=2), ferrule.compile(graph, "reference")
    for size in sizes:
        feeds = {"x": (np.arange(3 * size) * 7).astype(x.dtype).reshape(size, 3)}
        np.testing.assert_array_equal(program.run(feeds)["y"], reference.run(feeds)["y"])
    return kernels_of(program, feeds)


@pytest.mark.parametrize("target", ["host", "avx2", "generic"])
@pytest.mark.parametrize(("given", "wanted"), [(np.uint8, np.int8), (np.int8, np.uint8)])
@pytest.mark.parametrize("name", FUNCTIONS)
def test_every_byte(name, given, wanted, target, monkeypatch):
    x = ferrule.parameter("x", given, ("n", 3))
    kernels = kernels_for(rounded(FUNCTIONS[name](x), wanted), x, target, monkeypatch, (0, 1, 22, 20_001))
    assert kernels.count("ByteLookup") == 1


@pytest.mark.parametrize(
    "function",
    [
        lambda x: ops.relu(real(x)),
        lambda x: abs(real(x) * np.float32([1, 2, 4])),
        lambda x: abs(real(x) + real(x[::-1])),
    ],
    ids=["cheap", "by channel", "of two tensors"],
)
def test_what_is_no_table(function, monkeypatch):
    x = ferrule.parameter("x", np.uint8, (90, 3))
    assert "ByteLookup" not in kernels_for(rounded(function(x), np.uint8, 0.05), x, "host", monkeypatch, [90])
