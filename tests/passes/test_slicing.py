"""A layer runs only on the tokens whose results are read."""

import numpy as np
import pytest
from support.comparing import difference
from support.kernels import steps_of
from support.models import floats

import ferrule
from ferrule import ops


def layer(x):
    batch, count, _ = x.shape
    q, k, v = (ops.move_axis(ops.reshape(x @ floats(32, 32, seed=n), (batch, count, 2, 16)), 2, 1) for n in range(3))
    mixed = ops.reshape(
        ops.move_axis(
            ops.attention(q, k, v, 0.01, ops.cast(ops.less(ops.iota(count)[:, None], ops.iota(count)), np.float32)),
            1,
            2,
        ),
        x.shape,
    )
    x = ops.normalize(x + mixed @ floats(32, 32))
    return ops.normalize(x + ops.gelu(x @ floats(32, 128) + floats(128)) @ floats(128, 32))


@pytest.mark.parametrize("count", [40, "count"])
@pytest.mark.parametrize(("token", "is_all_read"), [(0, False), (-1, False), (0, True)])
def test_only_keys_and_values_need_every_token(count, token, is_all_read):
    y = layer(x := ferrule.parameter("x", np.float32, ["batch", count, 32]))
    graph = ferrule.Graph([x], {"one": y[:, token], **({"all": y} if is_all_read else {})})
    program, feeds = ferrule.compile(graph), {"x": floats(3, 40, 32)}
    assert not difference(program.run(feeds)["one"], ferrule.compile(graph, "reference").run(feeds)["one"])
    products = sum(step.operations for step in steps_of(program, feeds) if step.kernel.startswith("Gemm"))
    assert products == 2 * 3 * 32 * 32 * (2 * 40 + 10 * (40 if is_all_read else 1))


def test_only_the_columns_that_constant_indices_reach_are_computed():
    x, places = ferrule.parameter("x", np.float32, [2, 9, 16]), 50 + np.arange(9)[:, None] - np.arange(9)
    y = ops.take_along_axis(x @ floats(2, 16, 100), ops.constant(np.broadcast_to(places, (2, 9, 9))), 2)
    program, feeds = ferrule.compile(ferrule.Graph([x], {"y": y})), {"x": floats(2, 9, 16)}
    wanted = np.take_along_axis(feeds["x"] @ floats(2, 16, 100), places[None], 2)
    assert not difference(program.run(feeds)["y"], wanted)
    assert sum(step.operations for step in steps_of(program, feeds)) == 2 * 2 * 9 * 16 * 17
