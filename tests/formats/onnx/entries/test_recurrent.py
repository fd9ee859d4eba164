from functools import partial

import numpy as np
import pytest
from support.onnx_ops.layers import SHAPES, layer
from support.onnx_ops.samples import DEVICES, Draw, Sample, Stored, assert_close, check, onnx_runtime, seeds

from ferrule.errors import IndexRangeError, ShapeError, UnsupportedError


@seeds(12)
@pytest.mark.parametrize("op", SHAPES)
def test_layers_agree_with_onnx_runtime(op, device, seed):
    check(partial(layer, op), device, seed, sizes=[(2, 1 + seed % 3), (3, 7), (4, 3)], tolerance=1e-4)


@seeds(4)
@pytest.mark.parametrize("op", SHAPES)
def test_batch_first_is_the_same_layer_transposed(op, device, seed):
    sequence, *last = onnx_runtime(layer(op, Draw(seed, 3, 5)))
    wanted = [sequence.transpose(2, 0, 1, 3), *(state.swapaxes(0, 1) for state in last)]
    assert_close(layer(op, Draw(seed, 3, 5), layout=1).run(device), wanted, 1e-4)


def plain_lstm(draw, *more, **attributes):
    x = draw.normal(draw.length, draw.batch, 3)
    return Sample(
        "LSTM", x, draw.weights(1, 16, 3), draw.weights(1, 16, 4), *more, outputs=3, hidden_size=4, **attributes
    )


def test_new_lengths_need_no_more_compilations():
    assert check(plain_lstm, "cpu", 0, sizes=[(2 + n % 3, 5 + n) for n in range(8)]).compilations == 1


@pytest.mark.parametrize("device", DEVICES)
def test_no_steps_leave_the_first_state(device):
    draw = Draw(0, 2, 0)
    states = [draw.normal(1, 2, 4), draw.normal(1, 2, 4)]
    assert_close(plain_lstm(draw, None, None, *states).run(device), [np.zeros((0, 1, 2, 4), np.float32), *states], 0)


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("length", [-1, 6])
def test_a_length_outside_the_sequence_is_refused(device, length):
    with pytest.raises(IndexRangeError, match="LSTM"):
        plain_lstm(Draw(0, 2, 5), None, np.array([2, length], np.int32)).run(device)


def test_bad_layers_are_refused():
    draw = Draw(0, 2, 5)
    with pytest.raises(ShapeError, match=r"B must have the shape \[1, 32\]"):
        plain_lstm(draw, draw.weights(1, 16)).run("reference")
    with pytest.raises(UnsupportedError, match="Mystery"):
        plain_lstm(draw, activations=["Mystery"] * 3).run("reference")


@seeds(4)
def test_quantized_weights(device, seed):
    def make(draw):
        count, dtype = draw.pick(1, 2), draw.pick(np.int8, np.uint8)
        shape = draw.pick((count,), (count, 32))
        zero = Stored(np.full(shape, 128 if dtype == np.uint8 else 0, dtype))
        return Sample(
            "ms.DynamicQuantizeLSTM",
            draw.normal(draw.length, draw.batch, 6),
            *(draw.stored_codes(dtype, count, rows, 32) for rows in (6, 8)),
            *(draw.weights(count, 64), None, None, None, None),
            *(draw.scales(*shape, about=0.005), zero, draw.scales(*shape, about=0.005), zero),
            outputs=3,
            hidden_size=8,
            direction=["forward", "bidirectional"][count - 1],
        )

    check(make, device, seed, tolerance=2e-2)  # ONNX Runtime rounds inputs and states to 8 bits.
