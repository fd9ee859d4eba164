"""Finding the elements that are true, for NonZero and Compress, and looking numbers up in a table."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any, no_type_check

import numpy as np

from ferrule import ops
from ferrule.backends.cpu.routines.sorting import bit_mask, lowest_bit, order_key, order_keys
from ferrule.codegen.script import Script, parallel
from ferrule.ir import Array, DType, Node, Output, TensorType
from ferrule.ir.sizes import ceil_divide, product
from ferrule.ir.types import INT64, register_type
from ferrule.lower.formula import Formula
from ferrule.lower.lowering import Lowering
from ferrule.lower.routines import emit_routine, routine
from ferrule.lower.views import temporary

BLOCK = 1024
# Integer keys that span no more than this, or than this many times their count, index a table directly.
DIRECT_SPAN, DIRECT_SPREAD = 4096, 8


@Script
@no_type_check
def true_first(mask: Any, places: Any) -> None:
    whole, count = len(mask) // 64 * 64, 0
    for _ in parallel(1, cost=1):
        for start in range(0, whole, 64):
            hits = bit_mask(mask[start : start + 64])
            while hits != 0:
                places[count] = start + lowest_bit(hits)
                count, hits = count + 1, hits & (hits - 1)
        for place in range(whole, len(mask)):
            places[count] = place
            count += mask[place]


def lower_true_first(lowering: Lowering, node: Node) -> Formula:
    places = temporary(INT64, node.output().shape)
    emit_routine(lowering, true_first, [Formula.of(lowering.view(lowering.formulas[node.sources[0]], -1))], [places])
    return Formula.of(places)


@Script
def last_not_above(keys: Any, start: Any, count: Any, key: Any) -> Any:
    """A binary search among `count` ascending keys, with no branch on them. Gives `start` if all are above `key`."""
    while count > 1:
        half = count >> 1
        start, count = start + half * (keys[start + half] <= key), count - half
    return start


@Script
@no_type_check
def search(x: Any, keys: Any, places: Any, *, span: int, must_find: bool) -> None:
    """With a `span`, `keys` has the least key and then a place for every integer from there on."""
    for (block,) in parallel(ceil_divide(len(x), BLOCK), cost=BLOCK * (3 if span else 40)):
        for i in range(block * BLOCK, min((block + 1) * BLOCK, len(x))):
            key = order_key(x[i])
            if span:
                place = np.int64(keys[1 + min(key - keys[0], span)])
            else:
                near = last_not_above(keys, 0, len(keys), key)
                place = near + 1 if keys[near] == key else 0
            if must_find:
                assert place != 0, x[i]
            places[i] = place


def _one_place_each(x: TensorType, _: TensorType) -> tuple[TensorType]:
    return (TensorType(INT64, x.shape),)


def places_among(x: Output, keys: Array, must_find: bool = False) -> Output:
    """For each element its place among `keys`, counted from 1, or else 0. The keys ascend, and have its type."""
    if not keys.size:
        return ops.full(x.shape, 0, INT64)
    table, span = order_keys(keys), 0
    if keys.dtype.kind != "f" and (gap := int(table[-1] - table[0])) < max(DIRECT_SPAN, DIRECT_SPREAD * keys.size):
        span, direct = gap + 1, np.zeros(gap + 3, table.dtype)
        direct[0], direct[1 + (table - table[0])] = table[0], np.arange(1, keys.size + 1)
        table = direct
    inputs = [ops.reshape(x, [product(x.shape)]), ops.Constant(table)()]
    failure = "none of its categories is" * must_find
    return ops.reshape(routine(search, _one_place_each, inputs, failure, span=span, must_find=must_find)[0], x.shape)


def exact_keys(keys: Any, dtype: DType) -> dict[Any, Any]:
    """Those Python numbers that `dtype` holds exactly, in ascending order, each with its value in that type."""
    if dtype.kind == "f":
        with np.errstate(over="ignore"):
            kept = {key: dtype.type(key) for key in keys if key is not None and float(dtype.type(key)) == key}
        return dict(sorted(kept.items())) | ({None: dtype.type("nan")} if None in keys else {})
    low, high = (0, 1) if dtype.kind == "b" else (np.iinfo(dtype).min, np.iinfo(dtype).max)
    return {key: int(key) for key in sorted(k for k in keys if k is not None and low <= k <= high and k == int(k))}


def expand_look_up(x: Output, *, table: Mapping[Any, Any], default: Any, dtype: DType) -> list[Output]:
    x = ops.cast(x, register_type(x.dtype))
    keys = exact_keys(table, x.dtype)
    values = np.array([0 if default is None else default, *(table[key] for key in keys)], dtype)
    places = places_among(x, np.array(list(keys.values()), x.dtype), must_find=default is None)
    return [ops.take(ops.Constant(values)(), places)]
