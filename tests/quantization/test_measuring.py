"""What counts as an error."""

import math

import numpy as np
import pytest

from ferrule.quantization.measuring import error_of


@pytest.mark.parametrize(
    ("found", "expected", "error"),
    [
        ([3.0, 5.0], [3.0, 4.0], 0.2),
        ([-math.inf, 5.0], [-math.inf, 4.0], 0.25),
        ([0.0, 4.0], [-math.inf, 4.0], math.inf),
        ([math.nan, 4.0], [3.0, 4.0], math.inf),
        ([1.0], [0.0], math.inf),
        ([0.0], [0.0], 0),
        ([3.0], [3.0, 4.0], 1),
        ([1, 2, 3, 9], [1, 2, 3, 4], 0.25),
    ],
)
def test_one_output(found, expected, error):
    assert error_of([{"y": np.array(found)}], [{"y": np.array(expected)}]) == pytest.approx(error)


def test_samples_are_pooled_and_the_worst_output_counts():
    expected = [{"a": np.array(3.0), "b": np.array(1.0)}, {"a": np.array(4.0), "b": np.array(1.0)}]
    found = [{"a": np.array(4.0), "b": np.array(1.1)}, {"a": np.array(4.0), "b": np.array(1.1)}]
    assert error_of(found, expected) == pytest.approx(0.2)
