"""Flash attention on tensor cores. Scores never leave registers.

for each head and 64 queries (one thread block, 16 queries to a warp):
    for each block of keys and values, double-buffered in shared memory:
        scores = queries @ keys.T (mma), scaled and masked
        update each query's running maximum and sum, and rescale its results so far
        results += exp(scores) @ values (mma)
    divide by the sums; epilogue and store
"""

from __future__ import annotations

import math
import operator
from dataclasses import dataclass
from functools import reduce
from typing import Any

from ferrule.backends.gpu.cuda.tensor_cores.warps import CHUNK, LANES, SIDE, SharedTile, Sums, Warps, results_bytes
from ferrule.backends.gpu.emitter import GpuEmitter
from ferrule.backends.gpu.kernels.attention import BlockedAttention
from ferrule.codegen.attention import masked
from ferrule.ir.sizes import ceil_divide, fixed
from ferrule.ir.types import FLOAT32, INT64, UINT32
from ferrule.llvm.builder import Value
from ferrule.lower.views import View

WARPS = 4
# The widest head for which the queries and two blocks of keys and values fit in shared memory.
MAX_WIDTH = 128


@dataclass(frozen=True)
class TensorAttention(BlockedAttention):
    """Queries, keys and values are 16-bit floats, whose last axes are in whole, aligned 16-byte chunks."""

    label = "TensorAttention"


def _fill(warps: Warps, tile: SharedTile, view: View, batch: list[Any], first: Any) -> None:
    """With the rows from `first` on, and zeros past the end of either axis."""
    emitter = warps.emitter
    for row, chunk, is_mine in warps.shares(tile):
        with emitter.builder.when(is_mine):
            number, column = row.to(INT64) + first, chunk.to(INT64) * CHUNK
            is_there = (number < emitter.size(view.shape[-2])) & (column < fixed(view.shape[-1]))
            warps.copy(
                tile.place(row, chunk),
                emitter.at(view, batch),
                number * emitter.size(view.strides[-2]) + column,
                is_there,
            )


def _exp(x: Value) -> Value:
    """The card's own is good to 22 bits, and a weight keeps 11 at most."""
    return x.builder.call("llvm.nvvm.ex2.approx.ftz.f32", (FLOAT32, 1), x * math.log2(math.e))


def emit_tensor_attention(kernel: TensorAttention, emitter: GpuEmitter) -> None:
    builder, (*outer, count, _) = emitter.builder, kernel.store.view.shape
    depth, width = (math.ceil(fixed(view.shape[-1]) / SIDE) * SIDE for view in (kernel.keys, kernel.values))
    length, span = emitter.size(kernel.keys.shape[-2]), 64 if depth + width <= 128 else 32
    *batch, block = emitter.each_group((*outer, ceil_divide(count, WARPS * SIDE)), WARPS * LANES)
    queries, stage_bytes = SharedTile(0, WARPS * SIDE, depth), 2 * span * (depth + width)
    warps = Warps(emitter, kernel.queries.dtype, max(queries.end + 2 * stage_bytes, results_bytes(WARPS, width)))
    top, lane = block * queries.rows + warps.warp.to(INT64) * SIDE, warps.lane.to(INT64)

    def tiles(first: Any) -> tuple[SharedTile, SharedTile]:
        keys = SharedTile(builder.value(first // span).to(UINT32) % 2 * stage_bytes + queries.end, span, depth)
        return keys, SharedTile(keys.end, span, width)

    def fetch(first: Any) -> None:
        with builder.when(builder.value(first) < length):
            for tile, view in zip(tiles(first), (kernel.keys, kernel.values), strict=True):
                _fill(warps, tile, view, batch, first)
        warps.commit()

    # Each lane has a share in two rows: elements 0 and 1 of every block, and elements 2 and 3.
    def in_row(blocks: list[Sums], half: int) -> Sums:
        return [variable for block in blocks for variable in block[2 * half : 2 * half + 2]]

    sums = warps.zeros(width)
    peaks, totals = ([builder.variable(builder.constant(start, FLOAT32)) for _ in range(2)] for start in (-math.inf, 0))

    def score(dot: Value, half: int, key: Value) -> Value:
        result = dot * kernel.scale
        if kernel.mask is not None:
            query = builder.least(top + lane // 4 + 8 * half, emitter.size(count) - 1)
            bias = emitter.widened(
                emitter.at(kernel.mask, [*batch, query, builder.least(key, length - 1)]), kernel.mask.dtype
            )
            result = masked(result, bias, kernel.selects)
        return result if kernel.keys.shape[-2] % span == 0 else builder.select(key < length, result, -math.inf)

    def weigh(dots: Sums, half: int, first: Any) -> None:
        """Turn one row's dot products into weights, and rescale what the row has summed so far."""
        keys = [lane % 4 * 2 + first + (index // 2 * CHUNK + index % 2) for index in range(len(dots))]
        scores = [score(dot.value, half, key) for dot, key in zip(dots, keys, strict=True)]
        peak = warps.across_row(builder.greatest, reduce(builder.greatest, scores, peaks[half].value))
        origin = builder.select(peak.equals(-math.inf), 0, peak)  # While every key so far is masked.
        fading, weights = _exp(peaks[half].value - origin), [_exp(each - origin) for each in scores]
        peaks[half].value = peak
        totals[half].value = builder.multiply_add(totals[half].value, fading, reduce(operator.add, weights))
        for dot, weight in zip(dots, weights, strict=True):
            dot.value = weight
        for variable in in_row(sums, half):
            variable.value = variable.value * fading

    _fill(warps, queries, kernel.queries, batch, block * queries.rows)
    fetch(0)
    with builder.loop(0, length, span) as first:
        warps.wait(0)  # After which nobody reads the stage that is filled next.
        fetch(first + span)
        (keys, values), dots = tiles(first), warps.zeros(span)
        for term in range(0, depth, SIDE):
            square = warps.square(queries, warps.warp * SIDE, term)
            for key in range(0, span, SIDE):
                warps.multiply_by_rows(dots[key // CHUNK :], square, warps.square(keys, key, term))
        for half in range(2):
            weigh(in_row(dots, half), half, first)
        for key in range(0, span, SIDE):
            # Two blocks of sums lie in the lanes just as the left operand of an `mma` must.
            weights = [variable.value for block in dots[key // CHUNK :][:2] for variable in block]
            square = [warps.pair(*weights[index : index + 2]) for index in range(0, 8, 2)]
            for column in range(0, width, SIDE):
                factors = warps.square(values, key, column, transposed=True)
                warps.multiply(sums[column // CHUNK], square, factors[:2])
                warps.multiply(sums[column // CHUNK + 1], square, factors[2:])
    for half, total in enumerate(totals):
        factor = builder.select(builder.value(length) > 0, 1 / warps.across_row(operator.add, total.value), 0)
        for variable in in_row(sums, half):
            variable.value = variable.value * factor
    warps.finish(kernel.store, batch, [sums], top, 0)
