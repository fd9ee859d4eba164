"""Convolutions and pools without the taps that only ever see padding."""

from __future__ import annotations

from dataclasses import replace
from typing import Any

import numpy as np

from ferrule.ir import Output
from ferrule.ops.movement import with_size
from ferrule.ops.sources import Constant
from ferrule.ops.windows import Conv, Pool, Windowed
from ferrule.passes.queries import stored
from ferrule.rewrite import Declined, anything, constant, either, of, rule


def _taps_in_reach(op: Windowed, axis: int, taps: int, size: Any, results: Any) -> tuple[int, int]:
    """How many taps at the front and at the back of one axis can go, with the padding that they read."""
    before, after, gap = op.before[axis], op.after[axis], op.dilations[axis]
    if not isinstance(before, int) or not isinstance(after, int):
        return 0, 0
    if not isinstance(size, int) or not isinstance(results, int) or not size or not results:
        return 0, 0
    front = min(max(-(((results - 1) * op.strides[axis] - before) // gap), 0), before // gap, taps - 1)
    back = min(max(taps + (-before - size) // gap, 0), after // gap, taps - 1 - front)
    return front, back


@rule(either(of(Pool, anything("x")), of(Conv, anything("x"), constant("weights"))))
def trim_window(root: Output, x: Output, weights: Output | None = None) -> Output | Declined:
    op: Any = root.op
    window: Any = op.window if weights is None else weights.static_shape[2:]
    cuts = [_taps_in_reach(op, *axis) for axis in zip(range(x.rank), window, x.shape[2:], root.shape[2:], strict=False)]
    if not any(map(any, cuts)):
        return Declined("every tap may see the input")
    if weights is not None and not np.isfinite(stored(weights).astype(np.float32)).all():
        return Declined("a weight is not finite, so its product with the padding is not zero")
    for axis, (front, back) in enumerate(cuts):
        before = with_size(op.before, axis, op.before[axis] - front * op.dilations[axis])
        op = replace(op, before=before, after=with_size(op.after, axis, op.after[axis] - back * op.dilations[axis]))
        window = with_size(window, axis, window[axis] - front - back)
        if weights is not None:
            weights = Constant(stored(weights).take(range(front, front + window[axis]), 2 + axis))()
    return replace(op, window=window)(x) if weights is None else op(x, weights)
