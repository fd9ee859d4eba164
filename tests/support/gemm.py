"""Operands and oracles for matrix products and convolutions."""

import numpy as np


def convolved(x, weights, stride, padding):
    padded = np.pad(x, [(0, 0), (0, 0), *[(padding, padding)] * 2])
    windows = np.lib.stride_tricks.sliding_window_view(padded, weights.shape[2:], (2, 3))[:, :, ::stride, ::stride]
    return np.einsum("nchwij,ocij->nohw", windows, weights, optimize=True)


def extremes(dtype, *shape):
    """Mostly the ends of the range, where an instruction that saturates in between goes wrong."""
    rng, limits = np.random.default_rng(0), np.iinfo(dtype)
    anything = rng.integers(limits.min, limits.max + 1, shape)
    return np.choose(rng.integers(0, 3, shape), [limits.min, limits.max, anything]).astype(dtype)
