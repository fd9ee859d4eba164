"""Weights that `DequantizeLinear` widens block by block."""

import ml_dtypes
import numpy as np
import pytest
from support.models import floats, model

import ferrule


@pytest.mark.parametrize(
    ("dtype", "has_zeros", "depth", "block"),
    [
        (ml_dtypes.uint4, True, 100, 32),
        (ml_dtypes.int4, False, 128, 16),
        (ml_dtypes.int4, True, 96, 24),
        (np.int8, True, 100, 64),
        (np.uint8, False, 100, 128),
        (np.uint8, True, 100, 10),
    ],
)
def test_products_match_the_definition(dtype, has_zeros, depth, block):
    rng, limits, blocks = np.random.default_rng(0), ml_dtypes.iinfo(dtype), -(-depth // block)
    codes, zeros = (rng.integers(limits.min, limits.max + 1, (rows, 70)) for rows in (depth, blocks))
    scales, x = floats(blocks, 70), floats(3, depth)
    proto = model(
        f"""g (float[n, {depth}] x) => (float[n, 70] y) {{
            w = DequantizeLinear <axis = 0, block_size = {block}> (codes, scales{", zeros" * has_zeros})
            y = MatMul(x, w) }}""",
        codes=codes.astype(dtype),
        scales=scales,
        zeros=zeros.astype(dtype),
    )
    proto.opset_import[0].version = 21
    rows = np.arange(depth) // block
    expected = x @ ((codes - zeros[rows] * has_zeros) * scales[rows])
    found = ferrule.compile(ferrule.load(proto.SerializeToString())).run({"x": x})["y"]
    np.testing.assert_allclose(found, expected, atol=1e-5 * np.abs(expected).max())
