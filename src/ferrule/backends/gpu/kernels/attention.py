"""Fused attention with an online softmax (flash attention), so that scores never reach global memory.

    for each head and query (one work-item), with the query and its results in registers:
        for each block of `STAGED` keys, which the group copies to local memory with their values:
            for each few keys: score them, update the running maximum and sum, rescale and add to the results
        divide by the sum; epilogue and store

On a processor, a work-item takes a vector of queries, and reads keys and values in place.
"""

from __future__ import annotations

import math
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial, reduce
from typing import Any

from ferrule.backends.gpu.emitter import GpuEmitter
from ferrule.codegen.attention import masked
from ferrule.codegen.formulas import EpilogueWriter
from ferrule.ir.sizes import ceil_divide, fixed
from ferrule.ir.types import FLOAT32
from ferrule.llvm import maths
from ferrule.llvm.builder import Value
from ferrule.lower.kernels import AttentionKernel
from ferrule.lower.views import View

# Keys in local memory at a time.
STAGED = 16
# The widest head whose query and sums are kept by one work-item.
MAX_WIDTH = 128

# Reads one element of a key or a value, given their numbers.
Reader = Callable[[Any, Any], Value]


@dataclass(frozen=True)
class BlockedAttention(AttentionKernel):
    """All views have the store's leading axes. The mask's last two are (queries, keys)."""

    label = "BlockedAttention"


def local_bytes(depth: int, width: int) -> int:
    return STAGED * (depth + width) * FLOAT32.itemsize


def emit_attention(kernel: BlockedAttention, emitter: GpuEmitter) -> None:
    builder, lanes, in_vectors = emitter.builder, emitter.target.lanes(), emitter.target.is_processor
    *outer, count, _ = kernel.store.view.shape
    depth, width = fixed(kernel.keys.shape[-1]), fixed(kernel.values.shape[-1])
    length = emitter.size(kernel.keys.shape[-2])
    together = 8 if in_vectors else 2
    group = 1 if in_vectors else min(builder.group, 64)
    *batch, block = emitter.each_group((*outer, ceil_divide(count, group * lanes)), group)
    me = 0 if group == 1 else builder.local_id()
    first = (block * group + me) * lanes
    mine = [builder.least(first + lane, emitter.size(count) - 1) for lane in range(lanes)]

    def read(view: View, row: Any, column: Any) -> Value:
        return emitter.widened(emitter.at(view, [*batch, row, column]), view.dtype)

    def of_my_queries(view: View, column: Any) -> Value:
        return (
            read(view, 0, column)
            if view.strides[-2] == 0
            else builder.vector([read(view, row, column) for row in mine])
        )

    def each(size: int, body: Callable[[Any], None]) -> None:
        """A GPU keeps an array in registers only if its indices are constants."""
        if in_vectors:
            with builder.loop(0, size) as index:
                body(index)
        else:
            for index in range(size):
                body(index)

    query, sums = builder.private_array(FLOAT32, max(depth, 1) * lanes), builder.private_array(FLOAT32, width * lanes)
    nothing = builder.constant(0, FLOAT32, lanes)
    each(depth, lambda i: (query + i * lanes).store(builder.spread(of_my_queries(kernel.queries, i), lanes)))
    each(width, lambda i: (sums + i * lanes).store(nothing))
    top, total = builder.variable(builder.constant(-math.inf, FLOAT32, lanes)), builder.variable(nothing)

    def attend(numbers: list[Any], key: Reader, value: Reader) -> None:
        dots = [builder.variable(nothing) for _ in numbers]

        def multiply(i: Any) -> None:
            element = (query + i * lanes).load(lanes)
            for number, dot in zip(numbers, dots, strict=True):
                dot.value = builder.multiply_add(element, key(number, i), dot.value)

        each(depth, multiply)
        scores = [dot.value * kernel.scale for dot in dots]
        if kernel.mask is not None:
            scores = [
                masked(score, of_my_queries(kernel.mask, n), kernel.selects)
                for score, n in zip(scores, numbers, strict=True)
            ]
        highest = reduce(builder.greatest, scores, top.value)
        origin = builder.select(highest.equals(-math.inf), nothing, highest)  # While every key so far is masked.
        fading = maths.exp_of_negative(top.value - origin)
        weights = [maths.exp_of_negative(score - origin) for score in scores]
        top.value, total.value = highest, builder.multiply_add(total.value, fading, sum(weights[1:], weights[0]))

        def accumulate(i: Any) -> None:
            result = (sums + i * lanes).load(lanes) * fading
            for number, weight in zip(numbers, weights, strict=True):
                result = builder.multiply_add(weight, value(number, i), result)
            sums[i * lanes] = result

        each(width, accumulate)

    def attend_all(start: Any, stop: Any, key: Reader, value: Reader) -> None:
        whole = start + (stop - start) // together * together
        for begin, end, step in ((start, whole, together), (whole, stop, 1)):
            if not (isinstance(begin, int) and isinstance(end, int) and begin == end):
                with builder.loop(begin, end, step) as number:
                    attend([number + offset for offset in range(step)], key, value)

    if in_vectors:
        attend_all(0, length, partial(read, kernel.keys), partial(read, kernel.values))
    else:
        keys, values = builder.local_array(FLOAT32, STAGED * depth), builder.local_array(FLOAT32, STAGED * width)
        with builder.loop(0, length, STAGED) as start:
            stop = builder.least(start + STAGED, length)
            for staged, view, size in ((keys, kernel.keys, depth), (values, kernel.values, width)):
                with builder.loop(me, (stop - start) * size, group) as index:
                    staged[index] = read(view, start + index // size, index % size)
            builder.barrier()
            attend_all(
                start, stop, lambda n, i: keys[(n - start) * depth + i], lambda n, i: values[(n - start) * width + i]
            )
            builder.barrier()

    with builder.when(builder.value(length) > 0):  # With no keys the sums stay zero.
        each(width, lambda i: (sums + i * lanes).store((sums + i * lanes).load(lanes) / total.value))
    if in_vectors:
        with builder.loop(0, builder.least(lanes, emitter.size(count) - first)) as lane:
            writer = EpilogueWriter(emitter, kernel.store, [*batch, first + lane])
            emitter.each_vector(
                width,
                lanes,
                lambda i, n: writer.write(i, n, builder.vector([sums[(i + j) * lanes + lane] for j in range(n)])),
            )
    else:
        with builder.when(builder.value(first) < emitter.size(count)):
            writer = EpilogueWriter(emitter, kernel.store, [*batch, first])
            each(width, lambda i: writer.write(i, 1, sums[i]))
