"""Padded tokens are skipped only where no result can tell."""

import numpy as np
import pytest
from support.comparing import compile_for, difference
from support.kernels import kernels_of
from support.models import floats

import ferrule
from ferrule import ops

LOWEST = np.finfo(np.float32).min


def layer(x, mask):
    batch, count, _ = x.shape
    q, k, v = (ops.move_axis(ops.reshape(x @ floats(32, 32, seed=n), (batch, count, 2, 16)), 2, 1) for n in range(3))
    mixed = ops.reshape(ops.move_axis(ops.attention(q, k, v, 0.02, mask[:, None, None]), 1, 2), x.shape)
    x = ops.normalize(x + mixed @ floats(32, 32))
    return ops.normalize(x + ops.gelu(x @ floats(32, 64) + floats(64)) @ floats(64, 32))


@pytest.mark.parametrize(
    ("read", "spoils_table", "skips"),
    [
        (lambda y: ops.take(y, ops.constant(0), 1), False, 8),
        (lambda y: y[:, 0], True, 0),
        (lambda y: y[:, -1], False, 4),
        (lambda y: ops.reduce_mean(y, 1), False, 4),
    ],
)
def test_padding(read, spoils_table, skips, monkeypatch):
    ids, mask = (ferrule.parameter(name, kind, ["batch", "count"]) for name, kind in (("ids", int), ("mask", "f4")))
    table = floats(50, 32)
    table[49] = np.nan if spoils_table else 3
    y = layer(layer(ops.normalize(ops.take(ops.constant(table), ids)), mask), mask)
    graph = ferrule.Graph([ids, mask], {"y": read(y)})
    program, places = compile_for(graph, "host", monkeypatch), np.arange(40)
    hidden = np.array([places >= 7, places < 30, places >= 0, places % 20 > 2, places > 99, places >= 7])
    given = np.where(hidden, np.float32([LOWEST, -np.inf, LOWEST, LOWEST, 0, -3])[:, None], 0)
    feeds = {"ids": np.where(hidden, 49, places), "mask": given}
    assert not difference(program.run(feeds)["y"], ferrule.compile(graph, "reference").run(feeds)["y"])
    assert sum("on live rows" in kernel for kernel in kernels_of(program, feeds)) == skips
