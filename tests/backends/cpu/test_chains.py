"""Kernels that run block by block give the reference's results."""

import numpy as np
import pytest
from support.comparing import compile_for, difference
from support.kernels import kernels_of
from support.models import floats

import ferrule
from ferrule import ops
from ferrule.backends.cpu import Cpu


def pointwise(x, outputs):
    return ops.conv(x, ops.constant(floats(outputs, x.shape[1], 1, 1) / 4))


def inverted_residual(x, taps, stride, before):
    wide = ops.relu(pointwise(x := ops.relu(pointwise(x, 8)), 40))
    window = ops.conv(
        wide, ops.constant(floats(40, 1, taps, taps)), strides=stride, before=before, after=taps // 2, groups=40
    )
    narrow = pointwise(ops.relu(window), 8)
    return narrow + x if narrow.shape == x.shape else narrow


def feed_forward(x):
    x = ops.move_axis(pointwise(x, 24), 1, -1)
    return ops.normalize(x + ops.gelu(ops.normalize(x) @ floats(24, 96)) @ floats(96, 24))


def squeeze_and_excite(x):
    x = ops.relu(pointwise(x, 40))
    return pointwise(x * ops.sigmoid(ops.reduce_mean(x, (2, 3), keep=True)), 8)


def reads_other_rows(x):
    x = ops.relu(pointwise(x, 40))
    return ops.normalize(ops.move_axis(pointwise(x, 40) + x[:, :, ::-1], 1, -1))


NETWORKS = {
    "Gemm, DepthwiseWindow": [
        lambda x: inverted_residual(x, 3, 1, 1),
        lambda x: inverted_residual(x, 3, 2, 0),
        lambda x: inverted_residual(x, 5, 2, 2),
    ],
    "RowNormalize, Gemm, Gemm": [feed_forward],
    "Pointwise, Gemm": [squeeze_and_excite],
    "Chain of Gemm, Gemm": [reads_other_rows],
}


@pytest.mark.parametrize("batch", [1, "batch"])
@pytest.mark.parametrize(("links", "network"), [(links, each) for links, all in NETWORKS.items() for each in all])
def test_chains(links, network, batch, monkeypatch):
    x = ferrule.parameter("x", np.float32, (batch, 5, 96, 16))
    graph, feeds = ferrule.Graph([x], {"y": network(x)}), {"x": floats(1 if batch == 1 else 3, 5, 96, 16)}
    monkeypatch.setattr(Cpu, "cache_bytes", 128 << 10)
    program = compile_for(graph, "host", monkeypatch, threads=2)
    assert not difference(program.run(feeds)["y"], ferrule.compile(graph, "reference").run(feeds)["y"])
    assert any(kernel.startswith("Chain") and links in kernel for kernel in kernels_of(program, feeds))
