"""Attention for one new token: a few queries, of heads that share their keys and values.

    for each group of queries (parallel):
        for each key: a dot product with each query, plus the mask
        a softmax over each query's scores
        for a few vectors of columns: for each key: add its value, weighted, to each query's sums
        epilogue and store

Vectors run along the depth, since `attention.py`'s lanes of queries would be nearly empty.
"""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

import numpy as np

from ferrule.backends.cpu.emitter import CpuEmitter
from ferrule.codegen.attention import masked
from ferrule.codegen.formulas import EpilogueWriter
from ferrule.codegen.reduce import across_lanes
from ferrule.ir import Size
from ferrule.ir.sizes import ceil_divide, fixed
from ferrule.ir.types import FLOAT32
from ferrule.llvm import maths
from ferrule.llvm.builder import Pointer, Value
from ferrule.lower.kernels import AttentionKernel

MOST_QUERIES = 4


@dataclass(frozen=True)
class DecodeAttention(AttentionKernel):
    """The store is (*batch, queries, value width) and `mask` is (*batch, queries, keys).

    `values` may be read up to a whole vector past its width. It runs only if `is_active` is 1.
    """

    label = "DecodeAttention"

    is_active: Size
    cap: float | None = None


def emit_decode_attention(kernel: DecodeAttention, emitter: CpuEmitter) -> None:
    builder, lanes = emitter.builder, emitter.target.lanes()
    *batch, count, width = kernel.store.view.shape
    count, width, depth, keys = fixed(count), fixed(width), fixed(kernel.keys.shape[-1]), kernel.keys.shape[-2]
    pitch = (ceil_divide(keys, lanes) + 1) * lanes
    queries, scores = emitter.scratch(FLOAT32, count * depth), emitter.scratch(FLOAT32, count * pitch)
    rows, length = [scores + query * emitter.size(pitch) for query in range(count)], emitter.size(keys)
    cost = keys * (count * (2 * (depth + width) // lanes + 12) + (depth + width) // 4)
    with emitter.each_unit((kernel.is_active, *batch), cost) as (_, *position):
        with builder.loop(0, count) as query, builder.loop(0, depth) as index:
            queries[query * depth + index] = emitter.at(kernel.queries, [*position, query, index]).load() * kernel.scale
        with builder.loop(0, length) as key:
            for query, score in enumerate(_dot_products(emitter, queries, count, depth, kernel, [*position, key])):
                if kernel.cap is not None:
                    score = maths.tanh(score) * kernel.cap
                if kernel.mask is not None:
                    score = masked(score, emitter.at(kernel.mask, [*position, query, key]).load(), kernel.selects)
                rows[query][key] = score
        factors = [_exponentials(emitter, row, length) for row in rows]

        def mix(column: Any, vectors: int, last: int) -> None:
            sums = [[builder.variable(builder.constant(0, FLOAT32, lanes)) for _ in range(vectors)] for _ in rows]
            with builder.loop(0, length) as key:
                start = emitter.at(kernel.values, [*position, key]) + column
                parts = [(start + j * lanes).load(lanes) for j in range(vectors)]
                for row, totals in zip(rows, sums, strict=True):
                    weight = row[key]
                    for part, total in zip(parts, totals, strict=True):
                        total.value = builder.multiply_add(part, weight, total.value)
            for query, totals in enumerate(sums):
                writer = EpilogueWriter(emitter, kernel.store, [*position, query])
                for j, total in enumerate(totals):
                    filled = last if j == vectors - 1 else lanes
                    writer.write(column + j * lanes, filled, (total.value * factors[query]).pick(range(filled)))

        most = min((emitter.target.registers - 1) // (count + 1), 8)
        whole, rest = divmod(width, most * lanes)
        if whole:
            with builder.loop(0, whole * most * lanes, most * lanes) as column:
                mix(column, most, lanes)
        if rest:
            mix(width - rest, ceil_divide(rest, lanes), (rest - 1) % lanes + 1)


def _dot_products(
    emitter: CpuEmitter, queries: Pointer, count: int, depth: int, kernel: DecodeAttention, position: list[Any]
) -> list[Value]:
    builder, lanes, key = emitter.builder, emitter.target.lanes(), emitter.at(kernel.keys, position)
    sums = [builder.variable(builder.constant(0, FLOAT32, lanes)) for _ in range(count)]

    def add(start: Any, filled: int) -> None:
        part = builder.padded((key + start).load(filled), lanes)
        for query, total in enumerate(sums):
            factor = builder.padded((queries + (start + query * depth)).load(filled), lanes)
            total.value = builder.multiply_add(part, factor, total.value)

    emitter.each_vector(depth, lanes, add, unroll=8)
    return [across_lanes("add", total.value) for total in sums]


def _exponentials(emitter: CpuEmitter, scores: Pointer, length: Any) -> Value:
    """Turn scores into weights in place, and return what those must be multiplied by."""
    builder, lanes = emitter.builder, emitter.target.lanes()
    scores[length] = builder.constant(-np.inf, FLOAT32, lanes)
    top = builder.variable(builder.constant(np.finfo(np.float32).min, FLOAT32, lanes))
    total = builder.variable(builder.constant(0, FLOAT32, lanes))
    with builder.loop(0, length, lanes) as start:
        top.value = builder.greatest(top.value, (scores + start).load(lanes))  # A NaN spreads through the sum.
    largest = across_lanes("maximum", top.value)
    with builder.loop(0, length, lanes) as start:
        scores[start] = weights = maths.exp_of_negative((scores + start).load(lanes) - largest)
        total.value += weights
    return builder.select(builder.value(length) > 0, 1 / across_lanes("add", total.value), 0)
