"""Linear maps are merged, and moved ahead of resampling, only where that holds and pays."""

import numpy as np
import pytest
from support.comparing import difference
from support.kernels import steps_of
from support.models import floats

import ferrule
from ferrule import ops


def multiply_adds(y, *inputs):
    graph, feeds = ferrule.Graph(inputs, {"y": y}), {x.op.label: floats(*x.static_shape) for x in inputs}
    program = ferrule.compile(graph)
    assert not difference(program.run(feeds)["y"], ferrule.compile(graph, "reference").run(feeds)["y"])
    return sum(step.operations for step in steps_of(program, feeds)) // 2


@pytest.mark.parametrize(
    ("middle", "between", "wanted"),
    [
        (40, lambda x: x, 8 * 12),
        (40, ops.relu, 40 * 20),
        (2, lambda x: x, 2 * 20),
        (40, lambda x: x + floats(30, 1), 800),
    ],
)
def test_two_maps_in_a_row(middle, between, wanted):
    x = ferrule.parameter("x", np.float32, (1, 30, 8))
    image = ops.reshape(ops.move_axis(between(x @ floats(8, middle) + floats(middle)), 2, 1), (1, middle, 5, 6))
    assert multiply_adds(ops.conv(image, ops.constant(floats(12, middle, 1, 1))), x) == 30 * wanted


@pytest.mark.parametrize("mode", ["nearest", "linear", "cubic"])
@pytest.mark.parametrize(
    ("between", "pixels"), [(lambda x: x, 12), (ops.relu, 108), (lambda x: x * floats(32, 1, 1), 108)]
)
def test_channels_are_mixed_before_an_image_is_enlarged(mode, between, pixels):
    small, large = (ferrule.parameter(name, np.float32, (1, 32, 3 * n, 4 * n)) for name, n in (("a", 1), ("b", 3)))
    joined = ops.concat([between(ops.resize(small, (9, 12), mode=mode)), large], 1)
    assert multiply_adds(ops.conv(joined, ops.constant(floats(20, 64, 1, 1))), small, large) == 640 * (108 + pixels)
