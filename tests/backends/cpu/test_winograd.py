"""Winograd in one, two and three dimensions: right on ordinary data, and no pixel reaches past its windows."""

import numpy as np
import pytest
from support.comparing import compile_for
from support.kernels import steps_of, uses
from support.models import floats

import ferrule
from ferrule import ops

# The label, the input's space, the window, the dilation and the groups.
CASES = [
    *(("Winograd1d", (131,), (taps,), gap, 1) for taps, gap in [(3, 1), (4, 2), (5, 1), (7, 5), (11, 3), (16, 1)]),
    ("Winograd1d", (15, 9), (7, 1), 1, 1),
    ("Winograd1d", (40, 3), (1, 6), 1, 1),
    ("Winograd", (13, 14), (3, 3), 1, 3),
    ("Winograd", (15, 23), (3, 3), 2, 1),
    ("Winograd", (4, 7, 11), (3, 3, 3), 1, 1),
    ("Winograd", (5, 8, 7), (2, 3, 3), 1, 2),
]


@pytest.mark.parametrize("is_open", [False, True])
@pytest.mark.parametrize("number", range(len(CASES)))
def test_against_the_direct_sum(number, is_open, monkeypatch):
    label, space, window, gap, groups = CASES[number]
    x = ferrule.parameter("x", np.float32, [2, 35 * groups, "length" if is_open else space[0], *space[1:]])
    before, after = ([(taps - 1) * gap // 2 * side for taps in window] for side in (1, number % 2 or 2))
    weights = ops.constant(floats(70 * groups, 35, *window) / np.float32(np.sqrt(35 * np.prod(window))))
    y = ops.conv(x, weights, dilations=gap, before=before, after=after, groups=groups)
    graph = ferrule.Graph([x], {"y": y})
    program = compile_for(graph, ["host", "avx2", "neon-shaped"][(number + is_open) % 3], monkeypatch, threads=2)
    for length in (space[0], 2)[: 1 + is_open]:
        for outlier in (0, np.nan, -1e20):
            given = floats(2, 35 * groups, length, *space[1:])
            given.flat[given.size // 3] += outlier
            wanted = ferrule.compile(graph, "reference").run({"x": given})["y"]
            np.testing.assert_allclose(program.run({"x": given})["y"], wanted, rtol=1e-5, atol=1e-4)
    assert uses(label, steps_of(program, {"x": given}))
