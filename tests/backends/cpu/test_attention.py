"""Attention skips hidden keys only where that changes no result."""

import numpy as np
import pytest
from support.comparing import compile_for, difference
from support.kernels import kernels_of
from support.models import floats

import ferrule
from ferrule import ops


def masks(count, keys):
    ahead = np.arange(keys) - np.arange(count)[:, None] - (keys - count)
    is_token = np.arange(keys) < np.array([keys // 3, keys])[:, None, None]
    for fill in (-np.inf, np.finfo(np.float32).min, -1e4):
        for visible in (ahead <= 0, abs(ahead + 9) <= 20, (ahead <= 0) & is_token[..., ::-1], is_token):
            yield np.broadcast_to(np.where(visible, 0, fill), (2, count, keys))[:, None].astype(np.float32)


@pytest.mark.parametrize("target", ["host", "avx2", "neon-shaped"])
@pytest.mark.parametrize("sizes", [("q", "k", "q"), ("q", "k", 1), (150, 203, 150)])
def test_hidden_keys(sizes, target, monkeypatch):
    count, keys, rows = sizes
    shapes = {"q": [2, 2, count, 8], "k": [2, 2, keys, 8], "v": [2, 2, keys, 5], "mask": [2, 1, rows, keys]}
    q, k, v, mask = inputs = [ferrule.parameter(name, np.float32, shape) for name, shape in shapes.items()]
    graph = ferrule.Graph(inputs, {"y": ops.attention(q, k, v, 0.4, mask)})
    program, reference = compile_for(graph, target, monkeypatch, threads=2), ferrule.compile(graph, "reference")
    for count, keys in [(150, 203), (3, 70), (1, 9)][: 3 if sizes[0] == "q" else 1]:
        for number, given in enumerate(masks(count, keys)):
            feeds = {
                "q": floats(2, 2, count, 8),
                "k": floats(2, 2, keys, 8, seed=1),
                "v": floats(2, 2, keys, 5, seed=2),
            }
            feeds["mask"] = given[:, :, -1:].copy() if rows == 1 else given
            # What is hidden still counts, if it is not finite or outweighs the mask.
            feeds["k"][0, 0, -1, 0], feeds["v"][0, 1, -1, 0] = [np.nan, 2.0**40, 1][number % 3], np.inf
            assert not difference(program.run(feeds)["y"], reference.run(feeds)["y"], slack=40), number
        assert count == 1 or "Routine key_ranges" in kernels_of(program, feeds)


@pytest.mark.parametrize("count", [1, 70])
def test_a_soft_cap_is_part_of_the_kernel(count, monkeypatch):
    q, k, v = inputs = [
        ferrule.parameter(name, np.float32, [3, n, 16]) for name, n in (("q", count), ("k", 9), ("v", 9))
    ]
    scores = ops.tanh(q @ ops.move_axis(k, -1, -2) / 5) * 3 + floats(count, 9)
    graph = ferrule.Graph(inputs, {"y": ops.softmax(scores) @ v})
    feeds = {name: floats(*x.static_shape, seed=ord(name)) for name, x in graph.inputs.items()}
    program = compile_for(graph, "host", monkeypatch)
    assert not difference(program.run(feeds)["y"], ferrule.compile(graph, "reference").run(feeds)["y"])
    assert kernels_of(program, feeds)[-1].endswith("Attention")
