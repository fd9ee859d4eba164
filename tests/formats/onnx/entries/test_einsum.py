import numpy as np
import pytest
from support.onnx_ops.layers import einsum, numpy_einsum
from support.onnx_ops.samples import DEVICES, Sample, check, seeds

from ferrule.errors import ShapeError


@seeds(48)
def test_random_equations(device, seed):
    check(einsum, device, seed, numpy_einsum, tolerance=0)


@pytest.mark.parametrize("device", DEVICES)
def test_an_empty_sum_is_zero(device):
    (result,) = Sample("Einsum", np.ones((2, 0)), np.ones((0, 3)), equation="ij,jk").run(device)
    np.testing.assert_array_equal(result, np.zeros((2, 3)), strict=True)


@pytest.mark.parametrize(
    ("equation", "message"),
    [
        ("ij,jk", "2 terms for 1 inputs"),
        ("ijk", "does not fit"),
        ("i1", "only letters"),
        ("ii", "differ in size"),
        ("ij->ii", "repeats a label"),
        ("ij->k", "no input has"),
    ],
)
def test_bad_equations_are_refused(equation, message):
    with pytest.raises(ShapeError, match=message):
        Sample("Einsum", np.ones((2, 3)), equation=equation).run("reference")
