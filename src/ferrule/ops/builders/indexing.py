"""Reading, writing and finding elements by tuples of indices."""

from __future__ import annotations

import math
from collections.abc import Sequence

from ferrule import ops
from ferrule.ir import Output
from ferrule.ir.sizes import fixed
from ferrule.ir.types import BOOL, INT64, STRING, is_float
from ferrule.ops.builders.arguments import one_of, require_rank, shaped, widen
from ferrule.ops.builders.coordinates import unravel
from ferrule.ops.checks import require
from ferrule.ops.elementwise import relaxed_cast
from ferrule.ops.movement import positions

_COMBINERS = {"none": "replace", "add": "add", "mul": "multiply", "max": "maximum", "min": "minimum", "mean": "add"}


def _coordinates(indices: Output) -> list[Output]:
    """An index tensor for each entry of the last axis."""
    require_rank(indices, "indices", 1, math.inf)
    return [indices[..., component] for component in range(fixed(indices.shape[-1]))]


def gather_nd(x: Output, indices: Output, *, batch_dims: int = 0) -> Output:
    coordinates = _coordinates(indices)
    require(0 <= batch_dims < min(x.rank, indices.rank), f"batch_dims is {batch_dims}, which leaves no axis to index")
    x = shaped(x, (*indices.shape[:batch_dims], *x.shape[batch_dims:]), "to match the batch of the indices, the data")
    if not coordinates and not batch_dims:
        return ops.broadcast_to(x, (*indices.shape[:-1], *x.shape))
    return ops.gather(x, [*(positions(indices.shape[:-1], axis) for axis in range(batch_dims)), *coordinates])


def scatter_reducing(x: Output, indices: Sequence[Output], updates: Output, reduction: str) -> Output:
    combine = _COMBINERS[one_of("reduction", reduction, _COMBINERS)]
    if x.dtype == BOOL:
        combine = {"add": "maximum", "multiply": "minimum"}.get(combine, combine)
    if reduction != "mean":
        return ops.scatter(x, indices, updates, combine)
    wide = widen(x).dtype if is_float(x.dtype) or x.dtype.itemsize == 8 else INT64
    counts = ops.scatter(ops.full(x.shape, 1, wide), indices, ops.constant(1, wide), "add")
    if is_float(wide):
        return relaxed_cast(ops.scatter(ops.cast(x, wide), indices, ops.cast(updates, wide), "add") / counts, x.dtype)
    # Quotients and remainders are summed apart, so that a sum which would overflow still has its mean.
    old, new, shares = ops.cast(x, wide), ops.cast(updates, wide), ops.gather(counts, indices)
    whole = ops.scatter(ops.divide(old, counts), indices, ops.divide(new, shares), "add")
    rest = ops.scatter(ops.remainder(old, counts), indices, ops.remainder(new, shares), "add")
    return ops.cast(whole + ops.divide(rest - rest % counts, counts), x.dtype)


def scatter_nd(x: Output, indices: Output, updates: Output, *, reduction: str = "none") -> Output:
    coordinates = _coordinates(indices)
    updates = shaped(updates, (*indices.shape[:-1], *x.shape[len(coordinates) :]), "updates")
    if not coordinates:
        return scatter_reducing(x[None], [ops.full(indices.shape[:-1], 0, INT64)], updates, reduction)[0]
    return scatter_reducing(x, coordinates, updates, reduction)


def non_zero(x: Output) -> Output:
    found = ops.true_positions(ops.not_equal(x, "") if x.dtype == STRING else x)
    return ops.stack(unravel(found, x.shape)) if x.rank else ops.full((0, *found.shape), 0, INT64)
