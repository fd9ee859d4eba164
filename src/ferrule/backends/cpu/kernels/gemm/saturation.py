"""Exact int8 GEMM with `pmaddubsw`, for x86 processors that lack VNNI.

That instruction adds two neighbouring products in 16 bits, and saturates. With inputs up to 255 it cannot, unless the
two weights have one sign and add up to more than 128 in size. The second of such a pair is taken out of its panel and
put into an extra step, which the kernel multiplies afterwards.
"""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np

from ferrule.ir import Array
from ferrule.lower.views import Address

MOST_IN_A_PAIR = 128
# With more extra steps than this for each step, pairs of 16-bit numbers are quicker.
MOST_EXTRA_STEPS = 0.25


@dataclass(frozen=True)
class ExtraSteps:
    """Panel `p` has those from `firsts[p]` to `firsts[p + 1]`, and never more than it has steps.

    `steps` says which step of the rows each one multiplies, and `weights` is laid out as a panel is.
    """

    firsts: Address
    steps: Address
    weights: Address


def _may_saturate(first: Array, second: Array) -> Array:
    return np.abs(first.astype(np.int16) + second) > MOST_IN_A_PAIR


def has_few_extra_steps(weights: Array, axis: int, columns: int) -> bool:
    """An estimate, for panels of so many columns. `axis` is the one along which weights are paired."""
    weights = np.moveaxis(weights, axis, 0)
    share = _may_saturate(weights[:-1:2], weights[1::2]).mean() if len(weights) > 1 else 0
    return 1 - (1 - share) ** (2 * columns) <= MOST_EXTRA_STEPS


def take_out_extra_steps(panels: Array) -> tuple[Array, Array, Array]:
    """The arrays of `ExtraSteps` for (panels, steps, bytes), which is changed in place."""
    seconds = panels[..., 1::2]
    are_large = _may_saturate(panels[..., ::2], seconds)
    panel, step = np.nonzero(are_large.any(-1))
    weights = np.zeros((len(step) + 1, panels.shape[-1]), panels.dtype)
    weights[:-1, 1::2] = np.where(are_large[panel, step], seconds[panel, step], 0)
    seconds[are_large] = 0
    return np.searchsorted(panel, np.arange(len(panels) + 1)), np.append(step, 0), weights
