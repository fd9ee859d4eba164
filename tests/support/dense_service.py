"""The model that the server tests serve: large enough for every core, with answers that NumPy can check."""

import numpy as np

# NumPy would import this on first use, and a child forked in the middle of an import waits for it for ever.
from numpy.testing import assert_allclose
from support.models import floats, model_bytes

from ferrule import ort

WIDTH = 256
WEIGHTS = floats(WIDTH, WIDTH, seed=1) / 16
DENSE = model_bytes(
    f"g (float[rows,{WIDTH}] x) => (float[rows,{WIDTH}] y) {{ a = MatMul(x, w) b = Tanh(a) y = MatMul(b, w) }}",
    w=WEIGHTS,
)


def open_session(threads=2):
    options = ort.SessionOptions()
    options.intra_op_num_threads = threads
    return ort.InferenceSession(DENSE, options)


def assert_right(y, x):
    assert_allclose(y, np.tanh(x @ WEIGHTS) @ WEIGHTS, atol=1e-4)


def serve(session, seed=0, rows=256):
    """One request, checked."""
    x = floats(rows, WIDTH, seed=seed)
    assert_right(session.run(None, {"x": x})[0], x)
