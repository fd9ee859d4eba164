"""The rows skip a target only where this processor lacks its instructions."""

import numpy as np
import pytest
from support.comparing import compile_for

import ferrule
from ferrule.errors import UnsupportedError


def test_a_misspelt_target_fails_and_is_not_skipped(monkeypatch):
    x = ferrule.parameter("x", np.float32, [1])
    with pytest.raises((UnsupportedError, pytest.skip.Exception), match="avx3") as raised:
        compile_for(ferrule.Graph([x], {"y": -x}), "avx3", monkeypatch)
    assert raised.type is UnsupportedError
