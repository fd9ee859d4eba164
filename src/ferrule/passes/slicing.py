"""Computing only the rows that are read: a slice moves up through the ops that treat its axis one entry at a time.

A classifier reads its first token, and a decoder its last. Their last layers then run on that token alone.
"""

from __future__ import annotations

from dataclasses import replace

import numpy as np

from ferrule.ir import Output
from ferrule.ir.sizes import hint, product
from ferrule.ir.types import is_float
from ferrule.ops.elementwise import Cast, Elementwise
from ferrule.ops.indexing import Gather
from ferrule.ops.layers import Attention, Gelu, Normalize, Softmax
from ferrule.ops.movement import Reshape, Slice, Transpose, broadcast_to, narrow, reshape, with_size
from ferrule.ops.products import MatMul
from ferrule.ops.quantization import BlockProduct
from ferrule.ops.sources import Constant
from ferrule.passes.queries import compact, used_once
from ferrule.rewrite import Declined, anything, of, rule

_PRODUCTS = (MatMul, BlockProduct, Attention)
# How many ops may lie between a slice and a product, and how many readers a value on the way may have.
_FARTHEST, _MOST_READERS = 12, 4


def axes_above(value: Output, axis: int) -> dict[int, int] | None:
    """For the inputs that have it, the axis that becomes `axis` of `value`. None if entries along it are mixed."""
    op, sources, size = value.op, value.node.sources, value.shape[axis]
    if isinstance(op, Reshape):
        shape, outer = sources[0].shape, product(value.shape[:axis])
        return next(({0: n} for n in range(len(shape)) if shape[n] == size and product(shape[:n]) == outer), None)
    if isinstance(op, Transpose):
        return {0: op.order[axis]}
    if isinstance(op, Normalize | Softmax):
        return None if axis in (op.axes if isinstance(op, Normalize) else (op.axis,)) else {0: axis}
    back = axis - value.rank
    if isinstance(op, Elementwise | Cast | Gelu):
        if not is_float(value.dtype):  # An integer's division by zero must still be reported.
            return None
        chosen = list(range(len(sources)))
    elif isinstance(op, MatMul) and back == -1:
        chosen = [1]
    elif isinstance(op, _PRODUCTS) and back == -2:
        chosen = [0, *range(3, len(sources))] if isinstance(op, Attention) else [0]
    elif (
        isinstance(op, _PRODUCTS)
        and back < -2
        and not isinstance(op, Attention)
        and sources[1].rank == 2 + isinstance(op, BlockProduct)
    ):
        chosen = [0]
    else:
        return None
    varying = [n for n in chosen if sources[n].rank >= -back and sources[n].shape[back] != 1]
    return (
        {n: sources[n].rank + back for n in varying} if all(sources[n].shape[back] == size for n in varying) else None
    )


def _leads_to_product(value: Output, axis: int, steps: int, seen: set[Output]) -> bool:
    if not steps or value in seen or len(value.consumers) > _MOST_READERS or not (axes := axes_above(value, axis)):
        return False
    seen.add(value)
    above = [(value.node.sources[n], own) for n, own in axes.items()]
    return isinstance(value.op, _PRODUCTS) or any(_leads_to_product(*each, steps - 1, seen) for each in above)


@rule(of(Slice, anything("x")))
def slice_before_computing(root: Output, x: Output) -> Output | Declined:
    op = root.op
    assert isinstance(op, Slice)
    if any(reader.node.op != op for reader in x.consumers) or 2 * hint(op.count) > hint(x.shape[op.axis]):
        return Declined("much of it is read")
    if not _leads_to_product(x, op.axis, _FARTHEST, set()):
        return Declined("it would spare no product")
    axes, sources = axes_above(x, op.axis) or {}, x.node.sources
    parts = [replace(op, axis=axes[n])(source) if n in axes else source for n, source in enumerate(sources)]
    return reshape(parts[0], with_size(x.shape, op.axis, op.count)) if isinstance(x.op, Reshape) else x.op(*parts)


@rule(of(Gather))
def narrow_before_gathering(root: Output) -> Output | Declined:
    """Constant indices may reach only part of a product, as relative positions do in a short text."""
    assert isinstance(root.op, Gather)
    x, *indices = root.node.sources
    for axis, index in enumerate(indices, root.op.axis):
        if (places := compact(index)) is None or not places.size or not isinstance(size := x.shape[axis], int):
            continue
        low, high = int(places.min()), int(places.max())
        if (
            low >= 0
            and high < size
            and 2 * (high - low + 1) <= size
            and used_once(x)
            and _leads_to_product(x, axis, _FARTHEST, set())
        ):
            indices[axis - root.op.axis] = broadcast_to(Constant(np.asarray(places - places.min()))(), index.shape)
            return root.op(narrow(x, axis, low, high - low + 1), *indices)
    return Declined("the indices may reach most of it")
