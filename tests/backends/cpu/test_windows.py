"""Windows that overhang their input, or overlap much, give what the reference gives."""

import numpy as np
import pytest
from support.comparing import compile_for, difference
from support.kernels import steps_of
from support.models import floats

import ferrule
from ferrule import ops


@pytest.mark.parametrize("seed", range(12))
def test_random_pools(seed, monkeypatch):
    rng = np.random.default_rng(seed)
    window, strides, gaps = (rng.choice(choices, 2).tolist() for choices in ([2, 5, 7, 13], [1, 1, 2, 9], [1, 1, 3]))
    before = [int(rng.integers((n - 1) * gap + 1)) for n, gap in zip(window, gaps, strict=True)]
    after = [(n - 1) * gap - low + int(rng.integers(3)) for n, gap, low in zip(window, gaps, before, strict=True)]
    x = ferrule.parameter("x", np.float32, [1, 5, *(["h", "w"] if seed % 2 else [3, 21])])
    y = ops.pool(
        ["maximum", "add"][seed // 2 % 2], x, window, strides=strides, dilations=gaps, before=before, after=after
    )
    program = compile_for(graph := ferrule.Graph([x], {"y": y}), "host", monkeypatch)
    for space in [(3, 21), (1, 1), (17, 2)][: 1 + 2 * (seed % 2)]:
        feeds = {"x": floats(1, 5, *space)}
        assert not difference(program.run(feeds)["y"], ferrule.compile(graph, "reference").run(feeds)["y"])


@pytest.mark.parametrize("corner", [1.0, np.inf])
def test_taps_that_see_only_padding_are_dropped_if_finite(corner, monkeypatch):
    x, weights = ferrule.parameter("x", np.float32, [1, 4, 5, 30]), floats(6, 4, 3, 3)
    weights[0, 0, 0, 0] = corner
    graph = ferrule.Graph([x], {"y": ops.conv(x, ops.constant(weights), dilations=8, before=8, after=8)})
    program, feeds = compile_for(graph, "host", monkeypatch), {"x": floats(1, 4, 5, 30)}
    assert not difference(program.run(feeds)["y"], ferrule.compile(graph, "reference").run(feeds)["y"])
    assert sum(step.operations for step in steps_of(program, feeds)) == 2 * 150 * 24 * (3 if corner == 1 else 9)


@pytest.mark.parametrize("combine", ["maximum", "add"])
@pytest.mark.parametrize(("strides", "before", "after"), [(2, 1, 1), (1, 1, 1), (2, 0, 2), (1, 3, 0)])
def test_padded_pools_on_a_large_planar_image(combine, strides, before, after):
    x, image = ferrule.parameter("x", np.float32, (2, 9, 61, 64)), floats(2, 9, 61, 64)
    image[0, 0, 0, 0] = image[1, 2, 30, 63] = np.nan
    graph = ferrule.Graph([x], {"y": ops.pool(combine, x, 3, strides=strides, before=before, after=after)})
    found, wanted = (ferrule.compile(graph, device).run({"x": image})["y"] for device in ("cpu", "reference"))
    np.testing.assert_allclose(found, wanted, atol=1e-5)
