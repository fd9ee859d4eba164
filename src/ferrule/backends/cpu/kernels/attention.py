"""Fused attention with an online softmax (flash attention), so that the matrix of scores is never stored.

    for each head and panel of NR queries (parallel):
        pack the scaled queries as a depth x NR panel
        for each block of keys, except those at the ends that the mask hides (`key_ranges.py`):
            scores = keys @ panel (micro-kernel), plus the mask
            update each query's running maximum and sum, and rescale its results so far
            results += exp(scores).T @ values (micro-kernel)
        divide by the sums; epilogue and store

Scores are computed transposed, with queries along the vector lanes. Then neither keys nor values need packing, and the
softmax needs no horizontal reductions.
"""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import numpy as np

from ferrule.backends.cpu.emitter import CpuEmitter
from ferrule.backends.cpu.kernels.gemm.microkernel import MicroKernelTable, MicroTile, RowSplit, choose_tile
from ferrule.backends.cpu.kernels.key_ranges import UNDERFLOW
from ferrule.codegen.attention import masked
from ferrule.codegen.formulas import EpilogueWriter
from ferrule.codegen.reduce import across_lanes
from ferrule.ir import Size
from ferrule.ir.sizes import ceil_divide, fixed
from ferrule.ir.types import FLOAT32, INT32, INT64
from ferrule.llvm import maths
from ferrule.llvm.builder import Pointer, Value, Variable
from ferrule.lower.kernels import AttentionKernel
from ferrule.lower.views import View, dense_strides

# Keys in a block, whose scores and values stay in the nearest caches.
BLOCK_KEYS = 96


@dataclass(frozen=True)
class BlockedAttention(AttentionKernel):
    """The store's axes are (*batch, queries, value width), and all views have that batch.

    `values` may be read up to a whole vector past its width. `mask` is (*batch, keys, queries), with stride 0 or 1
    along queries, and may be read up to a tile's width past its end. It runs only if `is_active` is 1.
    """

    label = "BlockedAttention"

    tile: MicroTile
    is_active: Size
    cap: float | None = None
    # The results of `key_ranges`, as (*batch, panels, 2) and (*batch, panels).
    ranges: tuple[View, View] | None = None


def _largest(emitter: CpuEmitter, rows: Any, width: int, start: Callable[[Any], Pointer]) -> Value:
    """The largest size of any element of some rows, or NaN."""
    builder, lanes = emitter.builder, emitter.target.lanes()
    top = builder.variable(builder.constant(0, INT32, lanes))

    def add(row: Any, column: Any, count: int) -> None:
        bits = builder.padded((start(row).of(INT32) + column).load(count), lanes)
        top.value = builder.greatest(top.value, bits & 0x7FFFFFFF)

    with builder.loop(0, rows) as row:
        emitter.each_vector(width, lanes, partial(add, row), unroll=4)
    return across_lanes("maximum", top.value).view(FLOAT32)


def _key_range(
    kernel: BlockedAttention,
    emitter: CpuEmitter,
    position: list[Any],
    number: Any,
    panel: Pointer,
    head: Variable,
    largest: Variable,
) -> tuple[Value, Value]:
    """The keys that cannot be skipped. `largest` remembers the largest element of the keys of `head`."""
    assert kernel.ranges is not None
    builder, (ranges, gaps), keys = emitter.builder, kernel.ranges, emitter.size(kernel.keys.shape[-2])
    depth, width = fixed(kernel.keys.shape[-1]), fixed(kernel.store.view.shape[-1])
    low, high = (builder.variable(emitter.at(ranges, [*position, number, end]).load()) for end in (0, 1))
    with builder.when(high.value - low.value < keys):
        with builder.when(head.value.differs(own := emitter.offset(position, dense_strides(ranges.shape[:-2])))):
            of_keys = _largest(emitter, keys, depth, lambda key: emitter.at(kernel.keys, [*position, key]))
            of_values = _largest(emitter, keys, width, lambda key: emitter.at(kernel.values, [*position, key]))
            head.value, largest.value = own, of_keys + of_values * 0.0
        bound = largest.value * _largest(emitter, 1, depth * kernel.tile.width, lambda _: panel) * float(depth)
        with builder.when(
            ~(bound * 4.0 + (UNDERFLOW + 4 * abs(kernel.cap or 0)) < emitter.at(gaps, [*position, number]).load())
        ):
            low.value, high.value = 0, keys
    return low.value, high.value


def emit_attention(kernel: BlockedAttention, emitter: CpuEmitter) -> None:
    builder, tile, mask = emitter.builder, kernel.tile, kernel.mask
    lanes, span = tile.lanes, tile.width
    *batch, queries, width = kernel.store.view.shape
    keys, depth = kernel.keys.shape[-2:]
    assert isinstance(width, int) and isinstance(depth, int)
    mixing = replace(choose_tile(emitter.target, tile.arithmetic, width), row_step=span, panel_step=None)
    pitch, most = ceil_divide(width, mixing.width) * mixing.width, BLOCK_KEYS // tile.rows * tile.rows
    # The last panel of queries is filled up with copies of the last query, whose results are not stored.
    mixed_rows = queries if isinstance(queries, int) and queries < span else span

    panel, scores = emitter.scratch(FLOAT32, depth * span), emitter.scratch(FLOAT32, most * span)
    key_rows, score_rows = emitter.scratch(INT64, tile.rows), emitter.scratch(INT64, span)
    totals = emitter.scratch(FLOAT32, span * pitch)
    factors = emitter.scratch(FLOAT32, span)
    key_split = RowSplit(
        emitter, emitter.size(keys) if isinstance(keys, int) else builder.greatest(emitter.size(keys), 1), tile
    )
    query_split = RowSplit(emitter, mixed_rows, mixing)
    scoring_tiles = MicroKernelTable(emitter, tile, key_split.heights)
    mixing_tiles = MicroKernelTable(emitter, mixing, query_split.heights, width)
    head, largest = builder.variable(-1), builder.variable(builder.constant(0, FLOAT32))
    with builder.loop(0, span) as query:
        score_rows[query] = (scores + query).address()

    cost = (keys * (depth + width + 24) * tile.vectors) // 2 + depth * span
    with emitter.each_unit((kernel.is_active, *batch, ceil_divide(queries, span)), cost) as (_, *position, number):
        first = number * span
        count = builder.least(span, emitter.size(queries) - first)
        with builder.loop(0, span, lanes) as start:
            rows = [
                emitter.at(kernel.queries, [*position, first + builder.least(start + i, count - 1)])
                for i in range(lanes)
            ]
            with builder.loop(0, depth) as index:
                column = emitter.offset([index], kernel.queries.strides[-1:])
                panel[index * span + start] = builder.vector([row[column] for row in rows]) * kernel.scale
        with (
            builder.when(builder.value(emitter.size(keys)).equals(0)),
            builder.loop(0, mixed_rows * pitch, lanes) as index,
        ):
            totals[index] = builder.constant(0, FLOAT32, lanes)
        # Starting from the lowest number and not from minus infinity lets a block be masked out whole.
        tops = [
            builder.variable(builder.constant(np.finfo(np.float32).min, FLOAT32, lanes)) for _ in range(tile.vectors)
        ]
        sums = [builder.variable(builder.constant(0, FLOAT32, lanes)) for _ in range(tile.vectors)]

        skipped: Any = 0
        tiles, blocks = key_split.count, emitter.size(ceil_divide(keys, most))
        if kernel.ranges is not None:
            low, high = _key_range(kernel, emitter, position, number, panel, head, largest)
            skipped = key_split.tile_of(low)
            tiles = key_split.tile_of(builder.greatest(high, 1) - 1) + 1 - skipped
            blocks = builder.least((tiles + (most // tile.rows - 1)) // (most // tile.rows), blocks)
        with builder.loop(0, blocks) as block:
            first_tile, end_tile = (n * tiles // blocks + skipped for n in (block, block + 1))
            top, bottom = key_split.start(first_tile), key_split.start(end_tile)
            with builder.loop(first_tile, end_tile) as index:
                row = key_split.start(index)
                for offset in range(tile.rows):
                    key_rows[offset] = emitter.at(kernel.keys, [*position, row + offset]).address()
                scoring_tiles.multiply(
                    key_split.height(index), key_rows, depth, panel, scores + (row - top) * span, span
                )

            before = [each.value for each in tops]
            with builder.loop(top, bottom) as key:
                for j, each in enumerate(tops):
                    place = scores + ((key - top) * span + j * lanes)
                    score = place.load(lanes)
                    if kernel.cap is not None:
                        place.store(score := maths.tanh(score) * kernel.cap)
                    if mask is not None:
                        bias = emitter.at(mask, [*position, key, first + j * lanes]).load(
                            1 if mask.strides[-1] == 0 else lanes
                        )
                        place.store(score := masked(score, bias, kernel.selects))
                    each.value = builder.greatest(
                        each.value, score
                    )  # A NaN is skipped here, and spreads through the sum.
            for j, (old, each, total) in enumerate(zip(before, tops, sums, strict=True)):
                with builder.when(builder.any(old.differs(each.value)) & (builder.value(block) > 0)):
                    factors[j * lanes] = factor = maths.exp_of_negative(old - each.value)
                    total.value *= factor
                    with (
                        builder.loop(j * lanes, min((j + 1) * lanes, mixed_rows)) as query,
                        builder.loop(0, width, lanes) as column,
                    ):
                        place = totals + (query * pitch + column)
                        place.store(place.load(lanes) * factors[query])
            with builder.loop(0, bottom - top) as key:
                for j, (each, total) in enumerate(zip(tops, sums, strict=True)):
                    place = scores + (key * span + j * lanes)
                    place.store(weight := maths.quick_exp(place.load(lanes) - each.value))
                    total.value += weight

            with builder.loop(0, query_split.count) as index:
                row, height = query_split.start(index), query_split.height(index)
                with builder.when(builder.value(row) < count), builder.loop(0, pitch // mixing.width) as part:
                    mixing_tiles.multiply(
                        height,
                        score_rows + row,
                        bottom - top,
                        emitter.at(kernel.values, [*position, top]) + part * mixing.width,
                        totals + (row * pitch + part * mixing.width),
                        pitch,
                        number=part,
                        adds=block,
                        panel_step=emitter.size(kernel.values.strides[-2]),
                    )

        for j, total in enumerate(sums):
            factors[j * lanes] = builder.select(builder.value(emitter.size(keys)) > 0, 1 / total.value, 0)
        with builder.loop(0, count) as query:
            writer, factor = EpilogueWriter(emitter, kernel.store, [*position, first + query]), factors[query]

            def finish(column: Any, n: int) -> None:
                writer.write(column, n, (totals + (query * pitch + column)).load(n) * factor)

            emitter.each_vector(width, lanes, finish)
