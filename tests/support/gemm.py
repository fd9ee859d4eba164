"""Operands and oracles for matrix products and convolutions."""

import numpy as np
from support.comparing import compile_for, difference

import ferrule
from ferrule.ops.quantization import IntegerBlockProduct


def convolved(x, weights, stride, padding):
    padded = np.pad(x, [(0, 0), (0, 0), *[(padding, padding)] * 2])
    windows = np.lib.stride_tricks.sliding_window_view(padded, weights.shape[2:], (2, 3))[:, :, ::stride, ::stride]
    return np.einsum("nchwij,ocij->nohw", windows, weights, optimize=True)


def extremes(dtype, *shape):
    """Mostly the ends of the range, where an instruction that saturates in between goes wrong."""
    rng, limits = np.random.default_rng(0), np.iinfo(dtype)
    anything = rng.integers(limits.min, limits.max + 1, shape)
    return np.choose(rng.integers(0, 3, shape), [limits.min, limits.max, anything]).astype(dtype)


def assert_rounds_only_the_rows(bits, block, depth, has_zeros, target, monkeypatch):
    """Rows that 8 bits hold exactly give the float product, and a NaN reaches its own row alone."""
    rng, blocks, columns = np.random.default_rng(0), -(-depth // block), 70
    packed = rng.choice(np.uint8([0, 255, *rng.integers(256, size=6)]), (columns, blocks, block * bits // 8))
    zeros = rng.integers(1 << bits, size=(columns, blocks)) if has_zeros else np.full((columns, blocks), 1 << bits - 1)
    scales = rng.standard_normal((columns, blocks)).astype(np.float32 if has_zeros else np.float16).astype(np.float32)
    x = ferrule.parameter("x", np.float32, ["rows", depth])
    y = IntegerBlockProduct(bits)(x, *map(ferrule.ops.constant, (packed, scales, zeros.astype(np.uint8))))
    program = compile_for(graph := ferrule.Graph([x], {"y": y}), target, monkeypatch)
    for rows in (1, 2, 15):
        integers = rng.choice([127, -127, *rng.integers(-127, 127, 4)], (rows, blocks, block))
        integers[..., 0] = 127
        given = (integers * rng.choice([0, 0.01, 3], (rows, blocks, 1))).reshape(rows, -1)[:, :depth].astype(np.float32)
        given[1:2, 5] = np.nan
        assert not difference(
            program.run({"x": given})["y"], ferrule.compile(graph, "reference").run({"x": given})["y"]
        )
    return program
