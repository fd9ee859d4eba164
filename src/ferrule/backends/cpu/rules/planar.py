"""Small pools and depthwise convolutions on images that are not stored channels last, such as a model's input.

They become formulas with a load for each tap, since two transposes would cost more than the work itself.
"""

from __future__ import annotations

import itertools
import math
from collections.abc import Sequence
from functools import reduce

import numpy as np

from ferrule.ir import Node
from ferrule.ir.sizes import fixed, hint, product
from ferrule.ir.types import register_type
from ferrule.lower.formula import Formula, apply
from ferrule.lower.lowering import Lowering
from ferrule.lower.views import temporary
from ferrule.ops.reduction import neutral
from ferrule.ops.windows import Windowed

MOST_TAPS, LEAST_WIDTH, MOST_REGIONS = 9, 16, 9
# A padded copy of fewer elements stays in the cache.
LEAST_LARGE = 1 << 16


def _runs(size: int, results: int, taps: int, stride: int, gap: int, before: int) -> list[tuple[int, int, list[int]]]:
    """Runs of results that see the same taps: the first, the count, and where its taps fall inside the image."""
    places = np.arange(results)[:, None] * stride + np.arange(taps) * gap - before
    inside = (places >= 0) & (places < size)
    starts = [0, *(np.flatnonzero((inside[1:] != inside[:-1]).any(1)) + 1).tolist(), results]
    return [(first, end - first, places[first][inside[first]].tolist()) for first, end in itertools.pairwise(starts)]


def _pool_by_regions(lowering: Lowering, node: Node, window: Sequence[int], combine: str) -> Formula | None:
    """The middle and each border are pooled apart, which spares a padded copy of a large image."""
    op, value = node.op, node.output()
    assert isinstance(op, Windowed)
    image = lowering.formulas[node.sources[0]].cast(register_type(value.dtype))
    axes = list(zip(image.shape[2:], value.shape[2:], window, op.strides, op.dilations, op.before, strict=True))
    if not all(isinstance(size, int) for axis in axes for size in axis) or hint(product(image.shape)) < LEAST_LARGE:
        return None
    regions = list(itertools.product(*(_runs(*map(fixed, axis)) for axis in axes))) if 0 not in value.shape else []
    if not 0 < len(regions) <= MOST_REGIONS or not all(places for region in regions for _, _, places in region):
        return None
    source, result = Formula.of(lowering.view(image)), temporary(image.dtype, value.shape)
    for region in regions:
        taps, part = [source], result
        for axis, ((first, count, places), stride) in enumerate(zip(region, op.strides, strict=True), 2):
            taps = [tap.sliced(axis, place, count, stride) for tap in taps for place in places]
            part = part.narrowed(axis, first, count)
        lowering.write(reduce(lambda total, tap: apply(combine, image.dtype, [tap, total]), taps), part)
    return Formula.of(result).cast(value.dtype)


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
    is_padded = any(size != 0 for size in (*op.before, *op.after))
    if is_padded and weights is None and (pooled := _pool_by_regions(lowering, node, window, combine)) is not None:
        return pooled
    if is_padded:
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
