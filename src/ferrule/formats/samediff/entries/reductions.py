"""Ops that combine elements along axes."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from functools import partial

from ferrule import ops
from ferrule.formats.samediff.entries.arithmetic import as_float
from ferrule.formats.samediff.entries.registry import ENTRIES, int_in, ints_in, nd4j_op
from ferrule.formats.samediff.records import Arguments
from ferrule.ir import Output
from ferrule.ir.sizes import product
from ferrule.ir.types import BOOL, INT64
from ferrule.ops.builders.reductions import cumulative_product, cumulative_sum
from ferrule.ops.checks import normalize_axes, require

ALL_AXES = (1 << 31) - 1
Reduction = Callable[[Output, Sequence[int], bool], Output]


def _position(find: Callable[[Output, int], Output], x: Output, axes: Sequence[int], keep: bool) -> Output:
    """Along several axes, the position is counted through all of them in row-major order."""
    others = [axis for axis in range(x.rank) if axis not in axes]
    sizes = [*(x.shape[axis] for axis in others), product(x.shape[axis] for axis in axes)]
    found = find(ops.reshape(ops.transpose(x, [*others, *axes]), sizes), -1)
    return ops.unsqueeze(found, axes) if keep else found


_OF_ANY: dict[str, Reduction] = {
    "reduce_sum": ops.reduce_sum,
    "reduce_prod": ops.reduce_product,
    "reduce_max": ops.reduce_max,
    "reduce_min": ops.reduce_min,
    "all": lambda x, *how: ops.reduce_min(ops.cast(x, BOOL), *how),
    "any": lambda x, *how: ops.reduce_max(ops.cast(x, BOOL), *how),
    "countNonZero": lambda x, *how: ops.reduce_sum(ops.cast(ops.cast(x, BOOL), INT64), *how),
    "argmax": partial(_position, ops.arg_max),
    "argmin": partial(_position, ops.arg_min),
}
_OF_FLOATS: dict[str, Reduction] = {
    "reduce_mean": ops.reduce_mean,
    "reduce_norm1": lambda x, *how: ops.reduce_sum(abs(x), *how),
    "reduce_norm2": lambda x, *how: ops.sqrt(ops.reduce_sum(x * x, *how)),
    "reduce_norm_max": lambda x, *how: ops.reduce_max(abs(x), *how),
    "reduce_sqnorm": lambda x, *how: ops.reduce_sum(x * x, *how),
}
REDUCTIONS = frozenset({*_OF_ANY, *_OF_FLOATS})


def keeps_axes(arguments: Arguments) -> bool:
    """Early hashed reductions had the flag among their floats."""
    return arguments.flag(0, bool(arguments.real(0, 0)) and not arguments.dimensions)


def _reduction(
    function: Reduction, of_floats: bool, arguments: Arguments, x: Output, axes: Output | None = None
) -> Output:
    """Numbered ops have their axes in `dimensions`, and hashed ones in their last input or among the integers."""
    chosen = arguments.dimensions or (arguments.integers if axes is None else ints_in(axes))
    reduced = normalize_axes(None if not chosen or ALL_AXES in chosen else chosen, x.rank)
    return function(as_float(arguments, x) if of_floats else x, reduced, keeps_axes(arguments))


ENTRIES.update({name: partial(_reduction, function, False) for name, function in _OF_ANY.items()})
ENTRIES.update({name: partial(_reduction, function, True) for name, function in _OF_FLOATS.items()})


def _running(function: Callable[..., Output], arguments: Arguments, x: Output, axis: Output | None = None) -> Output:
    axes = arguments.integers[2:] if axis is None else ints_in(axis)
    require(len(axes) < 2, f"a running total along the several axes {list(axes)} is not supported")
    along = x if axes else ops.reshape(x, [product(x.shape)])
    chosen = ops.constant(axes[0] if axes else 0, INT64)
    return ops.reshape(function(along, chosen, exclusive=arguments.integer(0), reverse=arguments.integer(1)), x.shape)


ENTRIES.update(cumsum=partial(_running, cumulative_sum), cumprod=partial(_running, cumulative_product))


@nd4j_op("top_k")
def top_k(arguments: Arguments, x: Output, count: Output | None = None) -> list[Output]:
    # The flag that asks for sorted results was the first integer before there were booleans.
    is_sorted, place = (arguments.flag(0), 0) if arguments.booleans else (bool(arguments.integer(0, 1)), 1)
    wanted = arguments.integer(place, 1) if count is None else int_in(count)
    places = ops.arg_sort(x, -1, wanted, descending=True)
    if not is_sorted:
        places = ops.take_along_axis(places, ops.arg_sort(places, -1), -1)
    return [ops.take_along_axis(x, places, -1), places]
