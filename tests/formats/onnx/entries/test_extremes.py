"""The same draws at sizes of 0 and 1, and in float16."""

from functools import partial

import numpy as np
import pytest
from support.onnx_ops.layers import (
    attention,
    dft,
    einsum,
    fused_conv,
    group_query,
    layer,
    numpy_einsum,
    product,
    skip_norm,
)
from support.onnx_ops.samples import DEVICES, Draw, Stored, assert_close, check, onnx_reference

pytestmark = pytest.mark.parametrize("device", DEVICES)


@pytest.mark.parametrize("make", [partial(layer, "LSTM"), partial(layer, "GRU"), group_query, skip_norm])
def test_open_sizes_may_become_one(device, make):
    check(make, device, 2, sizes=[(2, 3), (3, 4), (1, 1)], tolerance=1e-4)


@pytest.mark.parametrize(
    ("make", "oracle"),
    [
        (einsum, numpy_einsum),
        (partial(product, "MatMulInteger"), onnx_reference),
    ],
)
def test_open_sizes_may_become_zero(device, make, oracle):
    check(make, device, 7, oracle, sizes=[(2, 3), (3, 4), (0, 2), (1, 2)])


@pytest.mark.parametrize(
    "make",
    [partial(layer, "LSTM"), partial(attention, opset=25), group_query, skip_norm, fused_conv, dft],
)
def test_float16_follows_float32(device, make):
    wanted = make(Draw(5, 2, 5)).run("reference")
    sample = make(Draw(5, 2, 5))
    for name, value in sample.inputs.items():
        if isinstance(value, Stored) and value.array.dtype == np.float32:
            value.array = value.array.astype(np.float16)
        elif name in sample.feeds and value.dtype == np.float32:
            sample.feeds[name] = value.astype(np.float16)
    assert_close(sample.run(device), [x.astype(np.float16) for x in wanted], 5e-3)


def test_attention_on_an_empty_batch(device):
    full, empty = (attention(Draw(7, batch, 3), 25) for batch in (2, 0))
    program = full.program(device, empty)
    shape = program.run(full.feeds)["y0"].shape
    assert program.run(empty.feeds)["y0"].shape == (0, *shape[1:])
