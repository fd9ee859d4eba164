"""Which GEMMs, convolutions and attentions go to the tensor cores, and how their operands are laid out."""

from __future__ import annotations

import numpy as np

from ferrule import ops
from ferrule.backends.gpu.cuda.ptx import is_turing
from ferrule.backends.gpu.cuda.tensor_cores.attention import MAX_WIDTH, TensorAttention
from ferrule.backends.gpu.cuda.tensor_cores.gemm import TensorCoreGemm, tensor_tiles
from ferrule.backends.gpu.cuda.tensor_cores.warps import CHUNK
from ferrule.backends.gpu.rules import matmul
from ferrule.backends.gpu.rules.table import RULES as SHARED_RULES
from ferrule.backends.tuning import kernel_key
from ferrule.ir import DType, Node
from ferrule.ir.sizes import fixed, product
from ferrule.ir.types import BFLOAT16, FLOAT16, FLOAT32
from ferrule.lower.attention import attention_result
from ferrule.lower.formula import BoundsCheck, EpilogueInput, Formula
from ferrule.lower.lowering import Lowering, LoweringRule, constant_view
from ferrule.lower.steps import Store
from ferrule.lower.views import View, inverse, permuted, temporary
from ferrule.lower.windows import WindowAxis, window_axes
from ferrule.ops.layers import MaskedAttention


def _short_type(lowering: Lowering, node: Node) -> DType | None:
    """The type in which the tensor cores would take a node's operands, if they may."""
    dtype = node.output().dtype
    if any(0 in source.shape for source in node.sources):
        return None
    factors = [lowering.formulas[source] for source in node.sources[:3]]  # Not a mask, which stays as it is.
    if len(stored := {factor.unwidened().dtype for factor in factors}) == 1:
        (dtype,) = stored
    if dtype == FLOAT32 and lowering.device.half:
        constants = map(lowering.constant_array, factors)
        fits = all(array is None or np.abs(array).max() <= np.finfo(FLOAT16).max for array in constants)
        return FLOAT16 if fits else None
    return dtype if dtype == FLOAT16 or (dtype == BFLOAT16 and not is_turing(lowering.device.target)) else None


def _is_in_chunks(view: View) -> bool:
    # A constant with gaps is uploaded from wherever its lowest element lies.
    buffer = view.address.buffer
    is_placed = buffer.array is None or buffer.array.flags.c_contiguous
    sizes = (view.address.offset, view.shape[-1], *view.strides[:-1])
    return is_placed and view.strides[-1] == 1 and all(size % CHUNK == 0 for size in sizes)


def _in_chunks(lowering: Lowering, formula: Formula, dtype: DType) -> View:
    """As `dtype`, with the last axis in aligned chunks. Zeros fill up the last chunk."""
    spare, none = -formula.shape[-1] % CHUNK, (0,) * len(formula.shape)
    if (array := lowering.constant_array(formula)) is not None:
        filled = np.zeros((*array.shape[:-1], array.shape[-1] + -array.shape[-1] % CHUNK), dtype)
        filled[..., : array.shape[-1]] = array
        return constant_view(filled)
    formula = formula.cast(dtype)
    if (view := formula.as_view()) is not None and _is_in_chunks(view):
        return view
    if spare != 0:
        return lowering.padded(formula, none, (*none[1:], spare))
    last = len(none) - 1
    return lowering.stored(formula, [*(axis for axis in formula.natural_order() if axis != last), last])


def _rounding(result: View) -> Store:
    """Sums are float32, and are stored in the result's own type even if no epilogue follows."""
    return Store(Formula(result.shape, (EpilogueInput(FLOAT32),)).cast(result.dtype), result)


def _emit(
    lowering: Lowering, result: View, batch: int, left: View, slides: tuple[WindowAxis, ...], right: View
) -> None:
    device, (columns, terms) = lowering.device, right.shape[-2:]
    count, rows = product(result.shape[:batch]), product(result.shape[batch:-1])
    key = kernel_key("TensorConvolution" if slides else "TensorProduct", [left.dtype], (count, rows, terms, columns))
    tile = device.tuning.choose(key, tensor_tiles(device.driver.card.processors, count, rows, columns))
    right = right.broadcast((*result.shape[:batch], columns, terms))
    lowering.emit(TensorCoreGemm(_rounding(result), batch, left, slides, right, FLOAT32, tile, key))


def lower_matmul(lowering: Lowering, node: Node) -> Formula | None:
    value, (left, right) = node.output(), (lowering.formulas[source] for source in node.sources[:2])
    if (dtype := _short_type(lowering, node)) is None:
        return SHARED_RULES[ops.MatMul](lowering, node)
    shape, rank = value.shape, value.rank
    right = right.broadcast((1,) * (rank - len(right.shape)) + right.shape)
    # Leading axes over which the right side does not change are just more rows.
    batch = max((axis + 1 for axis, size in enumerate(right.shape[:-2]) if size != 1), default=0)
    if isinstance(rows := product(shape[batch:-1]), int) and rows <= matmul.FEW_ROWS:
        return SHARED_RULES[ops.MatMul](lowering, node)
    right = right.transposed((*range(rank - 2), rank - 1, rank - 2))
    columns = _in_chunks(lowering, lowering.reshaped(right, (*right.shape[:batch], *right.shape[-2:])), dtype)
    lines, result = _in_chunks(lowering, left, dtype), temporary(value.dtype, shape)
    _emit(lowering, result, batch, lines.broadcast((*shape[:-1], lines.shape[-1])), (), columns)
    return Formula.of(result)


def lower_conv(lowering: Lowering, node: Node) -> Formula | None:
    op, value, dtype = node.op, node.output(), _short_type(lowering, node)
    if dtype is None or not isinstance(op, ops.Conv) or (op.groups > 1 and node.sources[1].shape[1] % CHUNK != 0):
        return SHARED_RULES[ops.Conv](lowering, node)
    rank, groups = value.rank, op.groups
    order = (0, *range(2, rank), 1)
    source, weights = (_in_chunks(lowering, lowering.formulas[each].transposed(order), dtype) for each in node.sources)
    outputs, *window, depth = weights.shape
    flat = lowering.reshaped(Formula.of(weights), (groups, outputs // groups, product(window) * depth))
    result = temporary(value.dtype, permuted(value.shape, order))
    slides = tuple(window_axes(op, source, [*map(fixed, window)]))
    strides = (depth * (groups > 1), source.strides[0], *(0 for _ in slides), 1)
    left = View(source.address, (groups, *result.shape[:-1], depth), strides)
    by_group = result.split(rank - 1, groups, outputs // groups).transposed((rank - 1, *range(rank - 1), rank))
    _emit(lowering, by_group, 1, left, slides, _in_chunks(lowering, flat, dtype))
    return Formula.of(result).transposed(inverse(order))


def lower_attention(lowering: Lowering, node: Node) -> Formula | None:
    op, value, dtype = node.op, node.output(), _short_type(lowering, node)
    assert isinstance(op, ops.Attention)
    (*batch, count, width), (length, depth) = value.shape, node.sources[1].shape[-2:]
    if dtype is None or not all(isinstance(size, int) and size <= MAX_WIDTH for size in (width, depth)):
        return SHARED_RULES[ops.Attention](lowering, node)
    views = [_in_chunks(lowering, lowering.formulas[source], dtype) for source in node.sources[:3]]
    queries, keys, values = (view.broadcast((*batch, *view.shape[-2:])) for view in views)
    masks = [lowering.view(lowering.formulas[mask]).broadcast((*batch, count, length)) for mask in node.sources[3:]]
    result = attention_result(value.dtype, value.shape)
    lowering.emit(
        TensorAttention(
            _rounding(result),
            queries,
            keys,
            values,
            masks[0] if masks else None,
            op.scale,
            isinstance(op, MaskedAttention),
        )
    )
    return Formula.of(result)


def lower_normalize(lowering: Lowering, node: Node) -> Formula | None:
    """A group cannot share a row in which an index may fail, so embeddings are looked up by a kernel of their own."""
    source = lowering.formulas[node.sources[0]]
    if any(isinstance(term, BoundsCheck) for term in source.terms):
        lowering.formulas[node.sources[0]] = Formula.of(lowering.stored(source, range(len(source.shape))))
    return SHARED_RULES[ops.Normalize](lowering, node)


RULES: dict[type, LoweringRule] = {
    ops.MatMul: lower_matmul,
    ops.Conv: lower_conv,
    ops.Attention: lower_attention,
    MaskedAttention: lower_attention,
    ops.Normalize: lower_normalize,
}
