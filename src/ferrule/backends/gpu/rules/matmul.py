"""The lowering rules for matrix multiplication, convolution and pooling on a GPU: layouts, tiles and packing."""

from __future__ import annotations

import math
from dataclasses import dataclass, replace

import numpy as np

from ferrule import ops
from ferrule.backends.gpu import tuning
from ferrule.backends.gpu.kernels.depthwise import DepthwiseWindow
from ferrule.backends.gpu.kernels.gemm import RegisterGemm, SharedMemoryGemm
from ferrule.backends.tuning import kernel_key
from ferrule.errors import UnsupportedError
from ferrule.ir import Array, Node, Output
from ferrule.ir.sizes import ceil_divide, fixed, product
from ferrule.ir.types import FLOAT16, FLOAT32, register_type
from ferrule.lower.formula import Formula, apply
from ferrule.lower.kernels import Reduction
from ferrule.lower.lowering import Lowering, constant_view
from ferrule.lower.steps import Store
from ferrule.lower.views import View, permuted, temporary
from ferrule.lower.windows import WindowAxis, channels_first, channels_last, window_axes
from ferrule.ops.integer import IntegerGemm, underlying_op

# On a GPU, a GEMM of no more rows is a reduction: a tile would leave most of the device idle.
FEW_ROWS = 2


@dataclass(frozen=True)
class Operands:
    """`zero` is still to be taken off `left`. `weights` are the right side's elements, if it is constant."""

    left: Formula
    zero: Formula | None
    right: Formula
    weights: Array | None

    def centered(self) -> Formula:
        if self.zero is None:
            return self.left.cast(register_type(self.left.dtype))
        wide = np.dtype(np.int32)
        return apply("subtract", wide, [self.left.cast(wide), self.zero.cast(wide).broadcast(self.left.shape)])


def operands_of(lowering: Lowering, node: Node) -> Operands:
    left, *zeros, right = (lowering.formulas[source] for source in node.sources)
    weights = lowering.constant_array(right)
    if weights is not None:
        if isinstance(node.op, IntegerGemm) and weights.min() >= -128 and weights.max() <= 127:
            weights = weights.astype(np.int8)
        elif lowering.device.half and weights.dtype == FLOAT32 and np.abs(weights).max() <= np.finfo(FLOAT16).max:
            weights = weights.astype(FLOAT16)
    operands = Operands(left, zeros[0] if zeros else None, right, weights)
    # A processor spreads each element of the left side over a vector straight from memory, so it must be ready.
    return replace(operands, left=operands.centered(), zero=None) if lowering.device.target.is_processor else operands


def lower_matmul(lowering: Lowering, node: Node) -> Formula:
    value = node.output()
    shape, depth = value.shape, node.sources[-1].shape[-2]
    if 0 in (node.sources[0].shape[-1], depth):
        return Formula.filled(shape, 0, value.dtype)
    operands, result = operands_of(lowering, node), temporary(register_type(value.dtype), shape)
    right_batch = ((1,) * len(shape) + operands.right.shape[:-2])[len(operands.right.shape) :]
    # Leading axes over which the right side does not change are just more rows.
    batch = max((axis + 1 for axis, size in enumerate(right_batch) if size != 1), default=0)
    rows = product(shape[batch:-1])
    if not lowering.device.target.is_processor and isinstance(rows, int) and rows <= FEW_ROWS:
        _emit_dots(lowering, operands, result)
    else:
        matrices = (*right_batch[:batch], *operands.right.shape[-2:])
        weights = None if operands.weights is None else operands.weights.reshape([fixed(size) for size in matrices])
        operands = replace(operands, right=lowering.reshaped(operands.right, matrices), weights=weights)
        left = lowering.view(operands.left)
        emit_gemm(lowering, result, batch, left.broadcast((*shape[:-1], left.shape[-1])), (), operands)
    return Formula.of(result).cast(value.dtype)


def _emit_dots(lowering: Lowering, operands: Operands, result: View) -> None:
    if operands.weights is None:
        rank = len(operands.right.shape)
        right = lowering.view(operands.right).transposed((*range(rank - 2), rank - 1, rank - 2))
    else:
        right = constant_view(np.ascontiguousarray(operands.weights.swapaxes(-1, -2)))
    left = replace(operands, left=Formula.of(lowering.view(operands.left))).centered()
    shape = (*result.shape, left.shape[-1])
    left = lowering.reshaped(left, (*left.shape[:-1], 1, left.shape[-1]))
    columns = lowering.reshaped(Formula.of(right), (*right.shape[:-2], 1, *right.shape[-2:]))
    terms = apply("multiply", result.dtype, [side.cast(result.dtype).broadcast(shape) for side in (left, columns)])
    lowering.emit(Reduction(Store.plain(result), terms, "add", right.is_contiguous_along(-1)))


def emit_gemm(
    lowering: Lowering, result: View, batch: int, left: View, slides: tuple[WindowAxis, ...], operands: Operands
) -> None:
    """The right side is (*batch, terms, columns), where an axis of the batch may have size 1."""
    target, leading = lowering.device.target, result.shape[:batch]
    count, rows, (terms, columns) = product(leading), product(result.shape[batch:-1]), operands.right.shape[-2:]
    dtypes = (left.dtype, (operands.right if operands.weights is None else operands.weights).dtype)
    key = kernel_key("Convolution" if slides else "Product", dtypes, (count, rows, terms, columns))
    store = Store.plain(result)
    if target.is_processor:
        tile = lowering.device.tuning.choose(key, tuning.register_tiles(target, result.dtype, rows, columns))
        right = _panels(lowering, operands, tile[1])
        zeros = None
        if any(slide.extent is not None for slide in slides):
            zeros = constant_view(np.zeros(fixed(left.shape[-1]), left.dtype)).address
        right = right.broadcast((*leading, *right.shape[-3:]))
        lowering.emit(RegisterGemm(store, batch, left, slides, right, result.dtype, tile, key, zeros))
        return
    if not (tiles := tuning.local_tiles(target, result.dtype, count, rows, columns)):
        raise UnsupportedError(f"a product needs groups of 4 work-items, and {target.processor} cannot run them")
    tile = lowering.device.tuning.choose(key, tiles)
    right = (
        lowering.view(operands.right)
        if operands.weights is None
        else constant_view(np.ascontiguousarray(operands.weights))
    )
    zero = None
    if operands.zero is not None:
        number = operands.zero.as_number()
        zero = (lowering.view(operands.zero) if number is None else constant_view(np.array([number]))).address
    right = right.broadcast((*leading, terms, columns))
    lowering.emit(SharedMemoryGemm(store, batch, left, slides, right, result.dtype, tile, key, zero))


def _panels(lowering: Lowering, operands: Operands, width: int) -> View:
    """The right side as (*batch, panels, terms, width). The last panel is filled up with zeros."""
    *batch, terms, columns = operands.right.shape
    rank, count = len(batch), ceil_divide(columns, width)
    if operands.weights is not None:
        spare = [(0, 0)] * (rank + 1) + [(0, -fixed(columns) % width)]
        filled = np.pad(operands.weights, spare) if spare[-1][1] else operands.weights
        return constant_view(np.ascontiguousarray(filled.reshape(*filled.shape[:-1], -1, width).swapaxes(-2, -3)))
    packed = temporary(operands.right.dtype, (*batch, count, terms, width))
    target = packed.transposed((*range(rank), rank + 1, rank, rank + 2))
    whole, rest = columns // width, columns % width
    lowering.write(operands.right.split(rank + 1, whole, width), target.narrowed(rank + 1, 0, whole))
    # If the columns are open there may be no last panel, and then `count - whole` is 0.
    last = target.narrowed(rank + 1, whole, count - whole)
    tail = operands.right.sliced(rank + 1, whole * width, rest).split(rank + 1, 1, rest)
    lowering.write(tail, target.narrowed(rank + 1, whole, 1).narrowed(rank + 2, 0, rest))
    spare_columns = last.narrowed(rank + 2, rest, width - rest)
    lowering.write(Formula.filled(spare_columns.shape, 0, packed.dtype), spare_columns)
    return packed


def _channels_last(lowering: Lowering, formula: Formula, value: Output) -> tuple[View, View, Formula]:
    """The input with channels last, a result to match, and that result with its channels first."""
    order = channels_last(value.rank)
    result = temporary(register_type(value.dtype), permuted(value.shape, order))
    back = channels_first(Formula.of(result)).cast(value.dtype)
    return lowering.view(formula.transposed(order), contiguous=-1), result, back


def lower_pool(lowering: Lowering, node: Node) -> Formula:
    op, value = node.op, node.output()
    assert isinstance(op, ops.Pool)
    source, result, back = _channels_last(lowering, lowering.formulas[node.sources[0]], value)
    lowering.emit(
        DepthwiseWindow(Store.plain(result), source, tuple(window_axes(op, source, op.window)), None, op.combine)
    )
    return back


def lower_conv(lowering: Lowering, node: Node) -> Formula:
    op, value = underlying_op(node.op), node.output()
    assert isinstance(op, ops.Conv)
    outputs, depth, *window = map(fixed, node.sources[-1].shape)
    if depth == 0:
        return Formula.filled(value.shape, 0, value.dtype)
    operands, groups, rank = operands_of(lowering, node), op.groups, value.rank
    source, result, back = _channels_last(lowering, operands.left, value)
    slides = tuple(window_axes(op, source, window))
    if depth == 1 and outputs == groups > 1:
        order = (*range(1, rank - 1), 0)
        if operands.weights is None:
            taps = lowering.view(lowering.reshaped(operands.right, (outputs, *window)).transposed(order), contiguous=-1)
        else:
            taps = constant_view(np.ascontiguousarray(operands.weights[:, 0].transpose(order)))
        lowering.emit(DepthwiseWindow(Store.plain(result), source, slides, taps, "add"))
        return back

    grouped, order = (groups, outputs // groups, depth, *window), (0, *range(3, rank + 1), 2, 1)
    flat = (groups, math.prod(window) * depth, outputs // groups)
    if operands.weights is None:
        operands = replace(
            operands, right=lowering.reshaped(lowering.reshaped(operands.right, grouped).transposed(order), flat)
        )
    else:
        weights = operands.weights.reshape(grouped).transpose(order).reshape(flat)
        operands = replace(operands, right=Formula.of(constant_view(weights)), weights=weights)
    strides = (depth * (groups > 1), source.strides[0], *(0 for _ in slides), 1)
    left = View(source.address, (groups, *result.shape[:-1], depth), strides)
    by_group = result.split(rank - 1, groups, outputs // groups).transposed((rank - 1, *range(rank - 1), rank))
    emit_gemm(lowering, by_group, 1, left, slides, operands)
    return back
