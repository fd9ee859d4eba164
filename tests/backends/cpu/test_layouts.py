"""Layers that would be right but slow if they were lowered as written, against NumPy in float64."""

import numpy as np
import pytest
from support.kernels import steps_of, uses
from support.models import floats

import ferrule
from ferrule import ops


def run_and_trace(build, shape, x):
    parameter = ferrule.parameter("x", x.dtype, shape)
    program = ferrule.compile(ferrule.Graph([parameter], {"y": build(parameter)}))
    return program, steps_of(program, {"x": x})


@pytest.mark.parametrize("groups", [1, 4, 12])
@pytest.mark.parametrize("offset", [0, 300])
def test_group_norm_after_a_convolution_keeps_channels_last(groups, offset):
    weights = floats(24, 5, 1, 1, seed=1)

    def build(x):
        image = ops.conv(x, ops.constant(weights)) + offset
        batch, _, height, width = image.shape
        rows = ops.reshape(image, (batch, groups, 24 // groups * height * width))
        return ops.reshape(ops.normalize(rows, 2, 1e-3) + np.zeros((groups, 1), "f"), image.shape)

    program, steps = run_and_trace(build, ["n", 5, "h", "w"], floats(2, 5, 6, 7))
    assert not uses("RowNormalize", steps)
    assert sum(np.prod(work.shape) == 2 * 24 * 6 * 7 for work in steps) == 2
    for batch, height, width in [(2, 6, 7), (1, 41, 37), (3, 1, 2), (0, 3, 3)]:
        x = floats(batch, 5, height, width)
        image = np.einsum("nchw,oc->nohw", np.float64(x), weights[:, :, 0, 0])
        rows = image.reshape(batch, groups, 24 // groups * height * width)
        wanted = (rows - rows.mean(2, keepdims=True)) / np.sqrt(rows.var(2, keepdims=True) + 1e-3)
        found = program.run({"x": x})["y"]
        np.testing.assert_allclose(found, wanted.reshape(image.shape), atol=1e-3 if offset else 2e-5)


@pytest.mark.parametrize(
    ("filters", "kernel"), [(2, "DepthwiseWindow"), (3, "DepthwiseWindow"), (4, "DepthwiseWindow"), (5, "Gemm")]
)
def test_several_filters_for_each_channel(filters, kernel):
    weights = floats(7 * filters, 1, 3, 3, seed=1)

    def build(x):
        return ops.conv(ops.relu(x), ops.constant(weights), strides=2, before=1, after=1, groups=7)

    program, steps = run_and_trace(build, ["n", 7, "h", "w"], floats(2, 7, 6, 9))
    assert {work.kernel for work in steps} == {"Pointwise", kernel}
    for shape in [(2, 7, 6, 9), (1, 7, 1, 1), (3, 7, 11, 4)]:
        x = floats(*shape)
        padded = np.pad(np.maximum(np.float64(x), 0).repeat(filters, 1), [(0, 0), (0, 0), (1, 1), (1, 1)])
        windows = np.lib.stride_tricks.sliding_window_view(padded, (3, 3), (2, 3))[:, :, ::2, ::2]
        wanted = np.einsum("nchwij,cij->nchw", windows, weights[:, 0])
        np.testing.assert_allclose(program.run({"x": x})["y"], wanted, atol=1e-5)


@pytest.mark.parametrize("spoilt", [False, True])
def test_attention_that_clears_nan_does_not_copy_repeated_heads(spoilt):
    queries, keys, values = floats(2, 6, 2, 16, seed=1) / 2, floats(2, 2, 50, 16, seed=2), floats(2, 2, 50, 16)
    mask = np.float32([[0] * 50, [-np.inf] * 50])
    values[1, 0, 7, 3] = np.inf if spoilt else 1

    def repeated(x):
        return ops.reshape(ops.broadcast_to(ops.reshape(x, (2, 2, 1, 50, 16)), (2, 2, 3, 50, 16)), (2, 6, 50, 16))

    feeds = {"keys": keys, "values": values}
    k, v = (ferrule.parameter(name, np.float32, keys.shape) for name in feeds)
    shares = ops.softmax(ops.constant(queries) @ ops.move_axis(repeated(k), -1, -2) + mask)
    program = ferrule.compile(ferrule.Graph([k, v], {"y": ops.where(ops.is_nan(shares), 0, shares) @ repeated(v)}))
    steps = steps_of(program, feeds)
    assert uses("BlockedAttention", steps)
    assert max(np.prod(work.shape) for work in steps) <= values.size
    with np.errstate(all="ignore"):
        weights = np.exp(queries @ np.float64(keys).repeat(3, 1).swapaxes(-1, -2) + mask)
        wanted = np.nan_to_num(weights / weights.sum(-1, keepdims=True)) @ values.repeat(3, 1)
    np.testing.assert_allclose(program.run(feeds)["y"], wanted, atol=1e-5)
