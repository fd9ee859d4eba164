"""Inputs that have a stored value."""

import numpy as np
import pytest

import ferrule
from ferrule import ops
from ferrule.ir import Parameter, TensorType
from ferrule.ir.sizes import symbol


@pytest.mark.parametrize("device", ["cpu", "reference"])
def test_a_stored_value_gives_its_open_sizes_their_numbers(device):
    rows, x = symbol("rows"), ferrule.parameter("x", np.float32, [1])
    w = Parameter("w", TensorType(x.dtype, (rows, 3)), np.ones((2, 3), np.float32))()
    y = ops.reshape(w, (rows * 3,)) * x + ops.cast(ops.iota(rows * 3), np.float32)
    program = ferrule.compile(ferrule.Graph([x, w], {"y": y}), device)
    assert program.run({"x": [10.0]})["y"].tolist() == [10, 11, 12, 13, 14, 15]
    assert program.run({"x": [10.0], "w": [[2.0, 2.0, 2.0]]})["y"].tolist() == [20, 21, 22]
