"""Float16 and bfloat16 stay float32 between ops. A graph's outputs and its casts round."""

import ml_dtypes
import numpy as np
import pytest

import ferrule
from ferrule import ops
from ferrule.ops.recurrence import GraphCell, recur

DEVICES = ["reference", "cpu", pytest.param("opencl", marks=pytest.mark.opencl)]
pytestmark = pytest.mark.parametrize("device", DEVICES)


def computed(function, device, *arrays):
    inputs = [ferrule.parameter(str(n), array.dtype, array.shape) for n, array in enumerate(arrays)]
    program = ferrule.compile(ferrule.Graph(inputs, {"y": function(*inputs)}), device)
    return program.run({str(n): array for n, array in enumerate(arrays)})["y"]


@pytest.mark.parametrize("stored", [False, True])
def test_a_spelt_out_softmax_of_large_scores_is_finite(stored, device):
    keys = np.full((64, 7), 40, np.float16)

    def softmax(q, k):
        scores = ops.transpose(q @ (keys if stored else k))[::-1]
        weights = ops.exp(scores - ops.reduce_max(scores, 0, keep=True)) * 2
        return weights / ops.reduce_sum(weights, 0, keep=True)

    result = computed(softmax, device, np.full((5, 64), 40, np.float16), keys)
    np.testing.assert_array_equal(result, np.full((7, 5), 1 / 7, np.float16), strict=True)


@pytest.mark.parametrize("dtype", [np.float16, ml_dtypes.bfloat16])
def test_small_terms_survive_until_the_output(dtype, device):
    x = np.array([1, 2, 3], dtype)
    np.testing.assert_array_equal(computed(lambda x: ops.concat([x + 8192, x])[:3] - 8192, device, x), x, strict=True)


def test_outputs_casts_and_bitcasts_round(device):
    x = np.float16([300, 2])
    assert computed(lambda x: x * x, device, x).tolist() == [np.inf, 4]
    assert computed(lambda x: ops.cast(ops.cast(x, np.float32) * 300, np.float16) / x, device, x)[0] == np.inf
    assert computed(lambda x: ops.bitcast(x * x, np.uint16), device, x).tolist() == [0x7C00, 0x4400]


def test_constants_are_not_rounded_by_folding(device):
    large = ops.constant(np.full(100, 300, np.float16))
    assert (computed(lambda x: large * large / x, device, np.full(100, 300, np.float16)) == 300).all()


def test_a_recurrence_keeps_float32(device):
    state, entry = (ferrule.parameter(name, np.float16, [2]) for name in "se")
    cell = GraphCell(ferrule.Graph([state, entry], {"next": state + entry * 0.5}))
    steps = np.ones((8, 2), np.float16)
    result = computed(lambda first, x: recur(cell, [first], [x])[0][-1] - first, device, np.float16([4096, 0]), steps)
    assert result.tolist() == [4, 4]
