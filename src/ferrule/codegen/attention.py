"""What the devices' attention kernels share."""

from __future__ import annotations

from ferrule.llvm.builder import Value
from ferrule.ops.layers import HIDING


def masked(score: Value, bias: Value, selects: bool) -> Value:
    """A score with its mask added. If `selects`, a mask below `HIDING` replaces the score, even an infinite one."""
    return score.builder.select(bias < HIDING, bias, score + bias) if selects else score + bias
