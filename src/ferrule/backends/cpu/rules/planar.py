"""Small pools and depthwise convolutions on images that are not stored channels last, such as a model's input.

They become formulas with a load for each tap, since two transposes would cost more than the work itself.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from functools import reduce

import numpy as np

from ferrule.ir import Node
from ferrule.ir.sizes import hint
from ferrule.ir.types import register_type
from ferrule.lower.formula import Formula, apply
from ferrule.lower.lowering import Lowering
from ferrule.ops.reduction import neutral
from ferrule.ops.windows import Windowed

MOST_TAPS, LEAST_WIDTH = 9, 16


def planar_window(
    lowering: Lowering, node: Node, window: Sequence[int], combine: str, weights: Formula | None = None
) -> Formula | None:
    """`weights` are (channels, 1, *window). None if the kernels for channels last suit better."""
    op, value, image = node.op, node.output(), lowering.formulas[node.sources[0]]
    assert isinstance(op, Windowed)
    dtype, rank = register_type(value.dtype), value.rank
    is_planar = image.natural_order()[-1] == rank - 1 and hint(value.shape[-1]) >= LEAST_WIDTH and op.strides[-1] <= 2
    if not is_planar or math.prod(window) > MOST_TAPS or image.shape[1] != value.shape[1]:
        return None
    if any(size != 0 for size in (*op.before, *op.after)):
        source = lowering.padded(image.cast(dtype), (0, 0, *op.before), (0, 0, *op.after), neutral(combine, dtype))
    else:
        source = lowering.view(image.cast(dtype))
    terms = []
    for tap in np.ndindex(*window):
        seen, factor = Formula.of(source), weights
        for axis, (place, gap, stride) in enumerate(zip(tap, op.dilations, op.strides, strict=True), 2):
            seen, factor = (
                seen.sliced(axis, place * gap, value.shape[axis], stride),
                factor and factor.sliced(axis, place, 1),
            )
        if factor is not None:
            factor = factor.transposed((1, 0, *range(2, rank))).cast(dtype).broadcast(value.shape)
        terms.append([seen] if factor is None else [seen, factor])
    first = terms[0][0] if weights is None else apply("multiply", dtype, terms[0])
    function = combine if weights is None else "multiply_add"
    return reduce(lambda total, term: apply(function, dtype, [*term, total]), terms[1:], first).cast(value.dtype)
