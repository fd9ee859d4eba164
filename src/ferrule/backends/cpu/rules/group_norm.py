"""Group norm with channels last, as convolutions leave them. As rows, it would need a transpose before and after."""

from __future__ import annotations

from ferrule import ops
from ferrule.ir import Output
from ferrule.ir.sizes import fixed
from ferrule.ir.types import is_float
from ferrule.ops.elementwise import at_least_float32
from ferrule.passes.movement import drop_idle_movement, merge_reshapes
from ferrule.passes.queries import stored, used_once
from ferrule.rewrite import Declined, anything, constant, of, rule

_FARTHEST = 8
_KEEPS_LAYOUT = (ops.Elementwise, ops.Cast, ops.Concat, ops.Slice, ops.Gather)


def _follows_window(x: Output) -> bool:
    level = {x}
    for _ in range(_FARTHEST):
        if any(isinstance(value.op, ops.Conv | ops.Pool) for value in level):
            return True
        kept = [value for value in level if isinstance(value.op, _KEEPS_LAYOUT)]
        level = {source for value in kept for source in value.node.sources if source.rank == x.rank}
    return False


def _group_means(x: Output, groups: int) -> Output:
    by_channel = ops.reduce_mean(x, range(2, x.rank))
    return ops.reduce_mean(ops.reshape(by_channel, (x.shape[0], groups, fixed(x.shape[1]) // groups)), 2, keep=True)


def _for_each_channel(by_group: Output, x: Output) -> Output:
    batch, groups, _ = by_group.shape
    repeated = ops.broadcast_to(by_group, (batch, groups, x.shape[1] // groups))
    return ops.reshape(repeated, (*x.shape[:2], *(1,) * (x.rank - 2)))


@rule(of(ops.Normalize, of(ops.Reshape, anything("x"))))
def normalize_groups_by_channel(root: Output, x: Output) -> Output | Declined:
    op = root.op
    assert isinstance(op, ops.Normalize)
    if min(x.rank, root.rank) < 3 or x.shape[0] != root.shape[0] or op.axes != tuple(range(2, root.rank)):
        return Declined("it is not over all but the batch and the groups")
    channels, groups = x.shape[1], root.shape[1]
    if not (op.centered and isinstance(channels, int) and isinstance(groups, int) and 0 < groups <= channels):
        return Declined("it is not a centered norm of a fixed number of groups")
    if channels % groups or not _follows_window(x):
        return Declined("the groups are not whole channels of a convolution's result")
    wide = at_least_float32(x)
    mean = _for_each_channel(_group_means(wide, groups), x)
    opposite = mean - wide  # Not the difference below: a value with two readers would be stored.
    factor = _for_each_channel(1 / ops.sqrt(_group_means(opposite * opposite, groups) + op.epsilon), x)
    return ops.reshape(ops.cast((wide - mean) * factor, root.dtype), root.shape)


@rule(of(ops.Reshape, (of(ops.Reshape, anything("x")) + constant("shift")).where(used_once)))
def add_zeros_without_reshaping(root: Output, x: Output, shift: Output) -> Output:
    """PyTorch's group norm adds a zero to each group, which turns -0 into 0 and so cannot always be dropped."""
    return x + 0 if x.shape == root.shape and is_float(x.dtype) and not any(stored(shift).tobytes()) else root


RULES = (normalize_groups_by_channel, add_zeros_without_reshaping, merge_reshapes, drop_idle_movement)
