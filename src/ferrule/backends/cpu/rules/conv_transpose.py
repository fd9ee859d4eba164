"""A strided convolution's gradient: a plain convolution for each phase, stored straight into its places."""

from __future__ import annotations

import itertools

from ferrule import ops
from ferrule.ir import Node, Output
from ferrule.ir.node import originating
from ferrule.ir.sizes import fixed
from ferrule.lower.formula import Formula
from ferrule.lower.lowering import Lowering
from ferrule.lower.views import temporary
from ferrule.lower.windows import channels_last
from ferrule.passes.queries import compact


def has_phases(node: Node) -> bool:
    """Constant weights are left to the decomposition, which folds all phases into few products."""
    op, (x, weights) = node.op, node.sources
    assert isinstance(op, ops.ConvTranspose)
    is_fixed = all(isinstance(size, int) for size in (*x.shape[1:], *weights.shape, *op.before, *op.after))
    is_plain = op.groups == 1 and set(op.dilations) == {1} and set(op.strides) != {1}
    return is_fixed and is_plain and compact(weights) is None


def _phase(node: Node, op: ops.ConvTranspose, starts: tuple[int, ...], counts: list[int]) -> Output | None:
    """`counts` results that lie a stride apart from `starts` on, unless no tap reaches them."""
    (x, weights), before, after = node.sources, [], []
    for axis, (start, count, stride, crop) in enumerate(zip(starts, counts, op.strides, op.before, strict=True), 2):
        shift, first = divmod(start + fixed(crop), stride)
        taps, size = range(first, fixed(weights.shape[axis]), stride), fixed(x.shape[axis])
        low, high = shift - len(taps) + 1, shift + count
        if not taps or max(low, 0) >= min(high, size):
            return None
        weights = ops.narrow(weights, axis, taps[-1], len(taps), -stride)
        x = ops.narrow(x, axis, max(low, 0), min(high, size) - max(low, 0))
        before.append(max(-low, 0))
        after.append(max(high - size, 0))
    return ops.conv(x, ops.move_axis(weights, 0, 1), before=before, after=after)


def lower_conv_transpose(lowering: Lowering, node: Node) -> Formula | None:
    op, value = node.op, node.output()
    assert isinstance(op, ops.ConvTranspose)
    if not has_phases(node):
        return None
    result, space = temporary(value.dtype, value.shape, channels_last(value.rank)), list(map(fixed, value.shape[2:]))
    for starts in itertools.product(*(range(min(pair)) for pair in zip(op.strides, space, strict=True))):
        places = Formula.of(result)
        counts = [len(range(*each)) for each in zip(starts, space, op.strides, strict=True)]
        for axis, each in enumerate(zip(starts, counts, op.strides, strict=True), 2):
            places = places.sliced(axis, *each)
        with originating(node.origins):
            phase = _phase(node, op, starts, counts)
        zeros, view = Formula.filled(places.shape, 0, value.dtype), places.as_view()
        assert view is not None
        lowering.write(zeros if phase is None else lowering.walk([phase], node.sources)[0], view)
    return Formula.of(result)
