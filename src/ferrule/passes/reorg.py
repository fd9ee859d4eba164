"""A convolution reads squares of pixels where they lie, so a reorg before it needs no copy."""

from __future__ import annotations

from dataclasses import replace

from ferrule.ir import Output
from ferrule.ops.movement import Transpose, reshape, transpose
from ferrule.ops.placement import Reorg
from ferrule.ops.windows import Conv
from ferrule.passes.queries import used_once
from ferrule.rewrite import Declined, anything, constant, either, of, rule

_CHANNELS_FIRST = (0, 3, 1, 2)
_SQUARES = of(Reorg, anything("x")).named("squares")


@rule(of(Conv, either(_SQUARES, of(Transpose, _SQUARES)), constant("weights")))
def fold_reorg_into_conv(root: Output, squares: Output, x: Output, weights: Output) -> Output | Declined:
    op, reorg, read = root.op, squares.op, root.node.sources[0]
    assert isinstance(op, Conv) and isinstance(reorg, Reorg)
    order = read.op.order if isinstance(read.op, Transpose) else None
    if order != (_CHANNELS_FIRST if reorg.layout == "NHWC" else None) or (op.groups, op.dilations) != (1, (1, 1)):
        return Declined("the convolution does not read whole, neighbouring squares")
    if not (used_once(squares) and used_once(read)):
        return Declined("the copy is needed anyway")
    outputs, depth, height, width = weights.static_shape
    if (height, width, *op.strides) == (3, 3, 1, 1):
        return Declined("Winograd's method saves more than the copy costs")
    side, channels = reorg.stride, depth // reorg.stride**2
    taps = transpose(reshape(weights, (outputs, side, side, channels, height, width)), (0, 3, 4, 1, 5, 2))
    wider = replace(
        op,
        strides=tuple(stride * side for stride in op.strides),
        before=tuple(size * side for size in op.before),
        after=tuple(size * side for size in op.after),
    )
    return wider(
        x if order is None else transpose(x, order), reshape(taps, (outputs, channels, height * side, width * side))
    )
