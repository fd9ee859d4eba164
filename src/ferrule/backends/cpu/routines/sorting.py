"""Sorting, top-k and Unique. Elements become unsigned keys that order as they do, so one sort serves all types."""

from __future__ import annotations

from typing import Any, no_type_check

import numpy as np

from ferrule import ops
from ferrule.codegen.reduce import across_lanes
from ferrule.codegen.script import Script, parallel
from ferrule.ir import Array, DType, Node, Output, TensorType
from ferrule.ir.sizes import product
from ferrule.ir.types import INT64
from ferrule.llvm.builder import Value
from ferrule.lower.formula import Formula
from ferrule.lower.lowering import Lowering
from ferrule.lower.reductions import axes_last
from ferrule.lower.routines import emit_routine, routine
from ferrule.lower.views import inverse, permuted, temporary
from ferrule.ops.builders.arguments import require_rank
from ferrule.ops.dynamic import first_rows

# Fewer keys than this are sorted by insertion.
FEW_KEYS = 48
DIGIT_BITS = 8
# Top-k collects at least this many candidates more than it wants before it sorts them.
LEAST_SURPLUS = 24
# Where wanted elements times all elements are at most this, each wanted one is found by a pass of its own.
MOST_FOR_PASSES = 8192


def key_type(dtype: DType) -> DType:
    return np.dtype(np.uint64 if dtype.itemsize == 8 else np.uint32)


def order_key(x: Value, descending: bool = False) -> Value:
    """The two zeros get one key, and so does every NaN, which is the largest."""
    unsigned = key_type(x.dtype)
    signed, top = np.dtype(f"i{unsigned.itemsize}"), 1 << (8 * unsigned.itemsize - 1)
    if x.dtype.kind == "f":
        bits = (x + 0.0).view(signed)
        key = x.builder.select(x.differs(x), -1, bits ^ (bits >> 8 * unsigned.itemsize - 1 | top))
    else:
        key = x.to(signed) ^ top if x.dtype.kind == "i" else x
    return ~key.to(unsigned) if descending else key.to(unsigned)


def order_keys(x: Array) -> Array:
    """`order_key`, for constants."""
    unsigned = key_type(x.dtype)
    top = unsigned.type(1 << (8 * unsigned.itemsize - 1))
    if x.dtype.kind != "f":
        return x.astype(unsigned) ^ top if x.dtype.kind == "i" else x.astype(unsigned)
    bits = (x + 0).view(unsigned)
    return np.where(np.isnan(x), ~unsigned.type(0), np.where(bits >= top, ~bits, bits | top))


def bit_mask(truths: Value) -> Value:
    """An int64 with a bit for each lane."""
    builder = truths.builder
    bits = builder.name(f"bitcast {truths} to i{truths.lanes}")
    return builder.emit(INT64, 1, f"{'bitcast' if truths.lanes == 64 else 'zext'} i{truths.lanes} {bits} to i64")


def lowest_bit(mask: Value) -> Value:
    """The number of the lowest bit that is set."""
    return mask.builder.intrinsic("cttz", mask, mask.builder.constant(True, bool))


def _ramp(like: Value) -> Value:
    return like.builder.ramp(like.lanes)


@Script
def sort(keys: Any, places: Any, count: Any) -> None:
    """A stable sort of `keys[0, :count]`, which `places[0]` follows. The second row of each is working space."""
    if count < FEW_KEYS:
        for i in range(1, count):
            key, place, hole = keys[0, i], places[0, i], i
            while hole > 0:
                if keys[0, hole - 1] <= key:
                    break
                keys[0, hole], places[0, hole] = keys[0, hole - 1], places[0, hole - 1]
                hole -= 1
            keys[0, hole], places[0, hole] = key, place
    else:
        starts, mask = np.empty(1 << DIGIT_BITS, np.int64), (1 << DIGIT_BITS) - 1
        varying, side = keys.dtype.type(0), 0
        for i in range(count):
            varying |= keys[0, i] ^ keys[0, 0]
        for bit in range(0, 8 * keys.dtype.itemsize, DIGIT_BITS):
            shift = keys.dtype.type(bit)
            if (varying >> shift) & mask == 0:
                continue
            for digit in range(0, mask + 1, 8):
                starts[digit : digit + 8] = 0
            for i in range(count):
                starts[(keys[side, i] >> shift) & mask] += 1
            total = 0
            for digit in range(mask + 1):
                starts[digit], total = total, total + starts[digit]
            for i in range(count):
                moved, origin = keys[side, i], places[side, i]
                target = starts[(moved >> shift) & mask]
                starts[(moved >> shift) & mask] = target + 1
                keys[1 - side, target], places[1 - side, target] = moved, origin
            side = 1 - side
        for i in range(count * side):
            keys[0, i], places[0, i] = keys[1, i], places[1, i]


@Script
@no_type_check
def _pick_in_passes(x: Any, order: Any, row: Any, descending: bool, lanes: int) -> None:
    """With no branch on the data. A key and its place share 64 bits, so no two are equal."""
    width, half = x.shape[1], lanes // 2
    packed = np.empty(min(width, MOST_FOR_PASSES) + lanes, np.uint64)
    for i in range(0, width // half * half, half):
        wide = np.uint64(order_key(x[row, i : i + half], descending))
        packed[i : i + half] = wide << 32 | np.uint64(_ramp(wide) + i)
    for i in range(width // half * half, width):
        packed[i] = np.uint64(order_key(x[row, i], descending)) << 32 | np.uint64(i)
    least = np.uint64(0)
    for rank in range(order.shape[1]):
        packed[width : width + half] = least - 1
        # What was picked before wraps round, and becomes the largest.
        best = packed[0 : 0 + half] - least
        for i in range(half, width, half):
            best = min(best, packed[i : i + half] - least)
        least += across_lanes("minimum", best) + 1
        order[row, rank] = (least - 1) & 0xFFFFFFFF


@Script
@no_type_check
def top_k(x: Any, order: Any, *, descending: bool, lanes: int) -> None:
    """Candidates that beat the worst of the best so far are collected, and sorted whenever there are too many."""
    width, wanted = x.shape[1], order.shape[1]
    room = min(wanted + max(wanted, LEAST_SURPLUS), width)
    keys, places = np.empty((2, room + lanes), key_type(x.dtype)), np.empty((2, room + lanes), np.int64)
    for (row,) in parallel(len(x) * min(wanted, 1), cost=width // 4 + 60 * wanted + 50):
        if keys.dtype.itemsize == 4 and wanted * width <= MOST_FOR_PASSES and wanted <= 16:
            _pick_in_passes(x, order, row, descending, lanes)
            continue
        for i in range(room):
            keys[0, i], places[0, i] = order_key(x[row, i], descending), i
        count, done = room, room
        while True:
            sort(keys, places, count)
            if done == width:
                break
            count, worst = wanted, keys[0, wanted - 1]
            while done + lanes <= width and count < room:
                hits = bit_mask(order_key(x[row, done : done + lanes], descending) < worst)
                while hits != 0:
                    place = done + lowest_bit(hits)
                    keys[0, count], places[0, count] = order_key(x[row, place], descending), place
                    count, hits = count + 1, hits & (hits - 1)
                done += lanes
            while done < width and count < room:
                keys[0, count], places[0, count] = order_key(x[row, done], descending), done
                count, done = count + (keys[0, count] < worst), done + 1
        for rank in range(wanted):
            order[row, rank] = places[0, rank]


def lower_arg_sort(lowering: Lowering, node: Node) -> Formula:
    op, source, shape = node.op, lowering.formulas[node.sources[0]], node.output().shape
    assert isinstance(op, ops.ArgSort)
    order, _ = axes_last(source, (op.axis,))
    *rows, wanted = permuted(shape, order)
    x = Formula.of(lowering.view(source.transposed(order), contiguous=-1))
    x, result = lowering.reshaped(x, (product(rows), x.shape[-1])), temporary(INT64, (product(rows), wanted))
    emit_routine(lowering, top_k, [x], [result], descending=op.descending, lanes=lowering.device.target.lanes())
    return lowering.reshaped(Formula.of(result), (*rows, wanted)).transposed(inverse(order))


@Script
def distinct_rows(x: Any, firsts: Any, groups: Any, counts: Any, total: Any, *, ascending: bool) -> None:
    count, width = x.shape
    keys, places = np.empty((2, count), key_type(x.dtype)), np.empty((2, count), np.int64)
    for _ in parallel(1, cost=1):
        for i in range(count):
            places[0, i] = i
        for column in range(width - 1, -1, -1):
            for i in range(count):
                keys[0, i] = order_key(x[places[0, i], column])
            sort(keys, places, count)
        found = 0
        for i in range(count):
            row, is_new = places[0, i], i == 0
            for column in range(width):
                is_new |= order_key(x[row, column]) != order_key(x[places[0, max(i - 1, 0)], column])
            if is_new:
                firsts[found], counts[found], found = row, 0, found + 1
            groups[row] = found - 1
            counts[found - 1] += 1
        total[0] = found
        if not ascending:
            for group in range(found):
                places[0, group], counts[group] = -1, 0
            found = 0
            for i in range(count):
                if places[0, groups[i]] < 0:
                    places[0, groups[i]], firsts[found], found = found, i, found + 1
                groups[i] = places[0, groups[i]]
                counts[groups[i]] += 1


def _distinct_types(rows: TensorType) -> tuple[TensorType, ...]:
    return *(TensorType(INT64, rows.shape[:1]),) * 3, TensorType(INT64, (1,))


def expand_distinct_rows(ascending: bool, rows: Output) -> list[Output]:
    require_rank(rows, "its input", 2)
    firsts, groups, counts, total = routine(distinct_rows, _distinct_types, [rows], ascending=ascending)
    return [first_rows(firsts, total), groups, first_rows(counts, total)]
