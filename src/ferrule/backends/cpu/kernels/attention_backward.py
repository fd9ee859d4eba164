"""Attention's gradient, a panel of queries at a time, so that memory grows with the length and not with its square.

    for each head (parallel):
        for each panel of NR queries:
            weights = softmax(keys @ queries' + mask)              both [keys, NR], in scratch memory
            slopes  = weights * (values @ gradient' - its weighted mean)
            values' gradient += weights @ gradient
            keys' gradient   += slopes @ queries
            queries' gradient = slopes' @ keys

As in the forward kernel, queries lie along the vector lanes. A head has one writer, so threads do not change the sums.
"""

from __future__ import annotations

from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from ferrule.backends.cpu.emitter import CpuEmitter
from ferrule.backends.cpu.kernels.gemm.microkernel import MicroKernelTable, MicroTile, RowSplit, choose_tile
from ferrule.codegen.attention import masked
from ferrule.ir import Size
from ferrule.ir.sizes import ceil_divide, fixed, product
from ferrule.ir.types import FLOAT32, INT64
from ferrule.llvm import maths
from ferrule.llvm.builder import Pointer, Value
from ferrule.lower.steps import InPlaceKernel
from ferrule.lower.views import View
from ferrule.ops.layers import HIDING


@dataclass(frozen=True)
class AttentionBackward(InPlaceKernel):
    """The store is the gradient of the queries. All views have one batch, and rows of whole vectors with stride 1.

    `mask` is (*batch, keys, queries), with stride 0 or 1 along queries, and may be read a tile past its end.
    """

    label = "AttentionBackward"

    of_keys: View
    of_values: View
    gradient: View
    queries: View
    keys: View
    values: View
    mask: View | None
    scale: float
    selects: bool
    tile: MicroTile

    @property
    def operations(self) -> Size:
        (*rows, depth), (length, width) = self.queries.shape, self.values.shape[-2:]
        return 2 * product(rows) * length * (3 * depth + 2 * width)


class _Products:
    """The matrix products of one head. A strip is [keys, NR] in scratch memory."""

    def __init__(self, kernel: AttentionBackward, emitter: CpuEmitter) -> None:
        self.emitter, self.tile, self.keys = emitter, kernel.tile, emitter.size(kernel.keys.shape[-2])
        widest = max(fixed(kernel.keys.shape[-1]), fixed(kernel.values.shape[-1]))
        self.panel = emitter.scratch(FLOAT32, widest * self.tile.width)
        self.rows = emitter.scratch(INT64, self.tile.width + 8)
        self.totals = emitter.scratch(FLOAT32, widest * self.tile.width)

    def _split(self, tile: MicroTile) -> tuple[RowSplit, Any]:
        builder = self.emitter.builder
        split = RowSplit(self.emitter, builder.greatest(self.keys, 1), tile)
        return split, builder.least(split.count, self.keys)

    def _tile_for(self, view: View, row_step: int = 1) -> MicroTile:
        tile = choose_tile(self.emitter.target, self.tile.arithmetic, view.shape[-1])
        return replace(tile, row_step=row_step, panel_step=None)

    def fill(
        self, strip: Pointer, by_key: View, by_query: View, head: Any, first: Any, count: Any, scale: float
    ) -> None:
        """`strip = scale * by_key @ by_query'`. Copies of the last query fill up a last panel."""
        emitter, builder, tile = self.emitter, self.emitter.builder, self.tile
        depth = fixed(by_key.shape[-1])
        with builder.loop(0, tile.width, tile.lanes) as start:
            places = [first + builder.least(start + lane, count - 1) for lane in range(tile.lanes)]
            rows = [emitter.at(by_query, [*head, place]) for place in places]
            with builder.loop(0, depth) as index:
                self.panel[index * tile.width + start] = builder.vector([row[index] for row in rows]) * scale
        split, tiles = self._split(tile)
        table = MicroKernelTable(emitter, tile, split.heights)
        with builder.loop(0, tiles) as index:
            row = split.start(index)
            for offset in range(tile.rows):
                self.rows[offset] = emitter.at(by_key, [*head, row + offset]).address()
            table.multiply(split.height(index), self.rows, depth, self.panel, strip + row * tile.width, tile.width)

    def add_to_keys(self, result: View, strip: Pointer, by_query: View, head: Any, first: Any, count: Any) -> None:
        """`result += strip @ by_query`, from nothing at the first panel."""
        emitter, builder, tile = self.emitter, self.emitter.builder, self._tile_for(result)
        (split, tiles), width = self._split(tile), fixed(result.shape[-1])
        table = MicroKernelTable(emitter, tile, split.heights, width)
        with builder.loop(0, tiles) as index:
            row = split.start(index)
            for offset in range(tile.rows):
                self.rows[offset] = (strip + (row + offset) * self.tile.width).address()
            with builder.loop(0, ceil_divide(width, tile.width)) as part:
                table.multiply(
                    split.height(index),
                    self.rows,
                    count,
                    emitter.at(by_query, [*head, first]) + part * tile.width,
                    emitter.at(result, [*head, row]) + part * tile.width,
                    emitter.size(result.strides[-2]),
                    number=part,
                    adds=first,
                    panel_step=emitter.size(by_query.strides[-2]),
                )

    def store_queries(self, result: View, strip: Pointer, by_key: View, head: Any, first: Any, count: Any) -> None:
        """`result = strip' @ by_key`."""
        emitter, builder, span = self.emitter, self.emitter.builder, self.tile.width
        tile, width = self._tile_for(result, span), fixed(result.shape[-1])
        split = RowSplit(emitter, span, tile)
        table = MicroKernelTable(emitter, tile, split.heights, width)
        with builder.loop(0, span) as query:
            self.rows[query] = (strip + query).address()
        with builder.loop(0, split.count) as index:
            row = split.start(index)
            with builder.when(builder.value(row) < count), builder.loop(0, ceil_divide(width, tile.width)) as part:
                table.multiply(
                    split.height(index),
                    self.rows + row,
                    self.keys,
                    emitter.at(by_key, head) + part * tile.width,
                    self.totals + (row * width + part * tile.width),
                    width,
                    number=part,
                    panel_step=emitter.size(by_key.strides[-2]),
                )
        with builder.loop(0, count) as query, builder.loop(0, width, tile.lanes) as column:
            total = (self.totals + (query * width + column)).load(tile.lanes)
            emitter.at(result, [*head, first + query])[column] = total


def _through_softmax(
    kernel: AttentionBackward, emitter: CpuEmitter, weights: Pointer, slopes: Pointer, head: Any, first: Any
) -> None:
    """Turn scores into weights, and the weights' gradient into that of the unscaled scores."""
    builder, mask, lanes, span = emitter.builder, kernel.mask, kernel.tile.lanes, kernel.tile.width
    keys, columns = emitter.size(kernel.keys.shape[-2]), range(0, span, lanes)

    def bias(mask: View, key: Any, column: int) -> Value:
        return emitter.at(mask, [*head, key, first + column]).load(1 if mask.strides[-1] == 0 else lanes)

    tops, sums, means = (
        [builder.variable(builder.constant(start, FLOAT32, lanes)) for _ in columns]
        for start in (np.finfo(np.float32).min, 0, 0)
    )
    with builder.loop(0, keys) as key:
        for column, top in zip(columns, tops, strict=True):
            score = (place := weights + (key * span + column)).load(lanes)
            if mask is not None:
                place.store(score := masked(score, bias(mask, key, column), kernel.selects))
            top.value = builder.greatest(top.value, score)
    with builder.loop(0, keys) as key:
        for column, top, total, mean in zip(columns, tops, sums, means, strict=True):
            place = weights + (key * span + column)
            place.store(weight := maths.exp_of_negative(place.load(lanes) - top.value))
            total.value += weight
            mean.value = builder.multiply_add(weight, (slopes + (key * span + column)).load(lanes), mean.value)
    factors = [1 / total.value for total in sums]
    centers = [mean.value * factor for mean, factor in zip(means, factors, strict=True)]
    with builder.loop(0, keys) as key:
        for column, factor, center in zip(columns, factors, centers, strict=True):
            at = key * span + column
            weights[at] = weight = (weights + at).load(lanes) * factor
            slope = weight * ((slopes + at).load(lanes) - center) * kernel.scale
            if mask is not None and kernel.selects:
                slope = builder.select(bias(mask, key, column) < HIDING, 0, slope)
            slopes[at] = slope


def emit_attention_backward(kernel: AttentionBackward, emitter: CpuEmitter) -> None:
    builder, span, lanes = emitter.builder, kernel.tile.width, kernel.tile.lanes
    (*batch, queries, _), keys = kernel.queries.shape, kernel.keys.shape[-2]
    products = _Products(kernel, emitter)
    weights, slopes = (emitter.scratch(FLOAT32, keys * span) for _ in range(2))
    work = 3 * kernel.keys.shape[-1] + 2 * kernel.values.shape[-1] + 32
    with emitter.each_unit(tuple(batch), queries * keys * work // (2 * lanes) + 100) as head:
        for result in () if isinstance(queries, int) else (kernel.of_keys, kernel.of_values):
            with (
                builder.when(emitter.size(queries).equals(0)),
                builder.loop(0, emitter.size(keys)) as key,
                builder.loop(0, fixed(result.shape[-1]), lanes) as column,
            ):
                emitter.at(result, [*head, key])[column] = builder.constant(0, FLOAT32, lanes)
        with builder.loop(0, emitter.size(queries), span) as first:
            panel = head, first, builder.least(span, emitter.size(queries) - first)
            products.fill(weights, kernel.keys, kernel.queries, *panel, kernel.scale)
            products.fill(slopes, kernel.values, kernel.gradient, *panel, 1.0)
            _through_softmax(kernel, emitter, weights, slopes, head, first)
            products.add_to_keys(kernel.of_values, weights, kernel.gradient, *panel)
            products.add_to_keys(kernel.of_keys, slopes, kernel.queries, *panel)
            products.store_queries(kernel.store.view, slopes, kernel.keys, *panel)
