"""Descriptions of the kernels that every device has. Each device chooses the code to emit for them."""

from __future__ import annotations

from dataclasses import dataclass

from ferrule.ir import Size
from ferrule.ir.sizes import product
from ferrule.lower.formula import Formula
from ferrule.lower.steps import Kernel
from ferrule.lower.views import View


@dataclass(frozen=True)
class Reduction(Kernel):
    """`source` has the store's axes, then those that are reduced.

    `reduced_innermost` says that a reduced axis is the fastest in memory, so that vectors should run along it.
    """

    label = "Reduction"

    source: Formula
    combine: str
    reduced_innermost: bool


@dataclass(frozen=True)
class RowNormalize(Kernel):
    """Softmax ("softmax"), layer norm ("center") or RMS norm ("scale") along the last axis. CPUs have "log_softmax"."""

    label = "RowNormalize"

    source: Formula
    kind: str
    epsilon: float = 0.0


@dataclass(frozen=True)
class PrefixScan(Kernel):
    """An inclusive scan, such as a cumulative sum, along the last axis."""

    label = "PrefixScan"

    source: Formula
    combine: str


@dataclass(frozen=True)
class TopK(Kernel):
    """The indices that sort the last axis, cut to the length of the store's last axis. Ties keep their order."""

    label = "TopK"

    source: Formula
    descending: bool


@dataclass(frozen=True)
class AttentionKernel(Kernel):
    """`softmax(scale * queries @ keys.T + mask) @ values`. The store is (*batch, queries, value width).

    All views have that batch. The layout of the mask is the device's choice.
    """

    queries: View
    keys: View
    values: View
    mask: View | None
    scale: float
    # Whether a mask value below `HIDING` replaces its score, rather than being added to it.
    selects: bool

    @property
    def operations(self) -> Size:
        (*rows, width), (length, depth) = self.store.view.shape, self.keys.shape[-2:]
        return 2 * product(rows) * length * (depth + width)
