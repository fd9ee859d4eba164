"""The lowering rules for the composites of training steps."""

from __future__ import annotations

from ferrule.backends.cpu.kernels.attention_backward import AttentionBackward
from ferrule.backends.cpu.kernels.gemm.microkernel import choose_tile
from ferrule.backends.cpu.kernels.gemm.types import GemmTypes
from ferrule.backends.cpu.kernels.norm_backward import NormBackward
from ferrule.ir import Node, Shape, Size
from ferrule.ir.sizes import product
from ferrule.ir.types import FLOAT32, register_type
from ferrule.lower.attention import attention_result
from ferrule.lower.formula import Formula
from ferrule.lower.lowering import Lowering, LoweringRule
from ferrule.lower.reductions import axes_last
from ferrule.lower.steps import Store
from ferrule.lower.views import Address, Buffer, View, dense_view, inverse, permuted, temporary
from ferrule.ops.training import (
    AttentionGradient,
    BatchNormalize,
    CrossEntropy,
    GeluGradient,
    NormalizeGradient,
    Recompute,
    SwishGradient,
    Variance,
)


def lower_norm_gradient(lowering: Lowering, node: Node) -> Formula | None:
    op, value = node.op, node.output()
    assert isinstance(op, NormalizeGradient)
    gradient, source = (lowering.formulas[x].cast(register_type(value.dtype)) for x in node.sources)
    order, innermost = axes_last(source, op.axes)
    if not innermost:
        return None
    shape, rank = permuted(value.shape, order), len(order) - len(op.axes)
    result = temporary(source.dtype, (*shape[:rank], product(shape[rank:])))
    gradient, source = (lowering.reshaped(x.transposed(order), result.shape) for x in (gradient, source))
    lowering.emit(NormBackward(Store.plain(result), gradient, source, op.centered, op.epsilon))
    return Formula.of(dense_view(result.address.buffer, shape).transposed(inverse(order))).cast(value.dtype)


def _whole_vectors(lowering: Lowering, formula: Formula, batch: Shape) -> View:
    """Rows that zeros fill up to whole vectors, which changes no product."""
    none = (0,) * len(formula.shape)
    if spare := -formula.shape[-1] % lowering.device.target.lanes():
        formula = Formula.of(lowering.padded(formula, none, (*none[1:], spare)))
    return lowering.view(formula, contiguous=-1).broadcast((*batch, *formula.shape[-2:]))


def _by_key(lowering: Lowering, mask: Formula, shape: Shape, slack: int) -> View:
    """A mask with `shape`, which is (*batch, keys, queries)."""
    rank = len(shape)
    mask = mask.broadcast((1,) * (rank - len(mask.shape)) + mask.shape)
    mask = mask.transposed((*range(rank - 2), rank - 1, rank - 2))
    if all(load.strides[-1] == 0 for load in mask.loads):
        return lowering.view(mask.sliced(rank - 1, 0, 1)).broadcast(shape)
    return lowering.stored(mask.broadcast((*mask.shape[:-1], shape[-1])), range(rank), slack).broadcast(shape)


def lower_attention_gradient(lowering: Lowering, node: Node) -> Formula | None:
    """One kernel gives all three gradients, side by side in one buffer. The first node to ask emits it."""
    op, value, target = node.op, node.output(), lowering.device.target
    assert isinstance(op, AttentionGradient)
    operands = [lowering.formulas[source].cast(FLOAT32) for source in node.sources]
    fits = all(isinstance(x.shape[-1], int) and 0 not in x.shape for x in operands[:4])
    if not fits or register_type(value.dtype) != FLOAT32:
        return None
    key, batch = (AttentionBackward, op.scale, op.selects, *operands), value.shape[:-2]
    if (key, op.index) not in lowering.copies:
        gradient, *inputs = (_whole_vectors(lowering, x, batch) for x in operands[:4])
        buffer = Buffer(FLOAT32, sum(product(view.shape) for view in inputs))
        start: Size = 0
        for index, view in enumerate(inputs):
            strides = attention_result(FLOAT32, view.shape).strides
            lowering.copies[key, index] = View(Address(buffer, start), view.shape, strides)
            start += product(view.shape)
        first, second, third = (lowering.copies[key, index] for index in range(3))
        queries, keys, values = inputs
        count = queries.shape[-2]
        is_long = target.registers >= 32 and isinstance(count, int) and -count % (4 * target.lanes()) * 8 <= count
        tile = choose_tile(target, GemmTypes.plain(FLOAT32), (4 if is_long else 2) * target.lanes())
        mask = _by_key(lowering, operands[4], (*batch, keys.shape[-2], count), tile.width) if operands[4:] else None
        lowering.emit(
            AttentionBackward(
                Store.plain(first), second, third, gradient, queries, keys, values, mask, op.scale, op.selects, tile
            )
        )
    return Formula.of(lowering.copies[key, op.index].narrowed(len(batch) + 1, 0, value.shape[-1])).cast(value.dtype)


def _recomputed(lowering: Lowering, node: Node) -> None:
    """Decomposed only now, its parts are merged with no others. Each is computed where it is used, and not stored."""


RULES: dict[type, LoweringRule] = {
    AttentionGradient: lower_attention_gradient,
    NormalizeGradient: lower_norm_gradient,
    **dict.fromkeys([BatchNormalize, CrossEntropy, GeluGradient, Recompute, SwishGradient, Variance], _recomputed),
}
