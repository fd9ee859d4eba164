"""Convolution along one axis by Toom-Cook (Winograd's F(4, r)): r + 3 multiplications for 4 results, in place of 4r.

A window of over five taps is cut into segments of four. Patches are four results apart too, so segment `s` of one patch
reads the transformed inputs of the patch `s` further on. A dilated convolution is a plain one on each of its phases.

    for each block of patches and panel of NR filters (parallel):
        transform the inputs of those patches and of the few that follow each line, unless this thread just did
        for each point: multiply by the transformed weights of all segments (micro-kernel)
        for each patch: transform back; epilogue and store

As in `winograd.py`, a patch with a NaN, an infinity or an outlier is computed directly.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cache, partial
from typing import Any

import numpy as np

from ferrule.backends.cpu.emitter import CpuEmitter
from ferrule.backends.cpu.kernels.conv.winograd import MOST_ENERGY_RATIO, RESULTS, Winograd, lane_sums
from ferrule.backends.cpu.kernels.gemm.microkernel import MicroKernelTable, PaddedSplit, RowSplit
from ferrule.codegen.formulas import EpilogueWriter
from ferrule.codegen.loops import each_width, regroup
from ferrule.codegen.windows import tap_offset, window_pointer
from ferrule.ir import Array
from ferrule.ir.sizes import ceil_divide, fixed, product
from ferrule.ir.types import FLOAT32, INT64
from ferrule.llvm.builder import Pointer, Value
from ferrule.lower.steps import Store

# The transforms interpolate at the first few of these, and at infinity.
_PLACES = np.array([0, 1, -1, 2, -2, 0.5, -0.5])
# Of a patch's pixels, every result reads one of these two.
_MIDDLE = (2, 3)


def segments_of(taps: int) -> tuple[int, int]:
    """How many segments a window has, and how many taps each."""
    return (1, taps) if taps <= 5 else (-(-taps // RESULTS), RESULTS)


@cache
def _transforms(taps: int) -> tuple[Array, Array, Array]:
    """The matrices for inputs, weights and results. Only that for the weights has entries that float32 rounds."""
    places = _PLACES[: taps + RESULTS - 2]
    others = [np.delete(places, number) for number in range(len(places))]
    inputs = np.array([*(np.append(np.poly(rest)[::-1], 0) for rest in others), np.poly(places)[::-1]])
    weights = [place ** np.arange(taps) / np.prod(place - rest) for place, rest in zip(places, others, strict=True)]
    results = np.column_stack([places ** np.arange(RESULTS)[:, None], np.eye(RESULTS)[-1]])
    return inputs, np.array([*weights, np.eye(taps)[-1]]), results


def transform_weights(weights: Array) -> Array:
    """(out, in, taps) as (points * segments * in, out)."""
    (outputs, depth, taps), (count, length) = weights.shape, segments_of(weights.shape[-1])
    parts = np.zeros((count * length, depth, outputs), np.float32)
    parts[:taps] = weights.transpose(2, 1, 0)
    points = _transforms(length)[1].astype(np.float32) @ parts.reshape(count, length, -1)
    return points.transpose(1, 0, 2).reshape(-1, outputs)


def _combined(matrix: Array, values: Sequence[Value]) -> list[Value]:
    """Opposite places share the sums of their even terms and of their odd ones."""
    known: dict[tuple[tuple[float, int], ...], Value] = {}

    def total(terms: list[tuple[float, int]]) -> Value:
        if (key := tuple(terms)) not in known:
            (factor, number), *rest = sorted(terms, key=lambda term: term[0] != 1)
            known[key] = values[number] if factor == 1 else values[number] * factor
            for factor, number in rest:
                known[key] = values[0].builder.multiply_add(values[number], factor, known[key])
        return known[key]

    results = []
    for row in matrix.tolist():
        halves = [[(factor, n) for n, factor in enumerate(row) if factor and n % 2 == odd] for odd in (0, 1)]
        if not all(halves):
            results.append(total(halves[0] or halves[1]))
            continue
        # Each half is written with a positive last factor, which makes opposite ones the same.
        (a, even), (b, odd) = (
            (half[-1][0] > 0, total([(f * (1 if half[-1][0] > 0 else -1), n) for f, n in half])) for half in halves
        )
        results.append((even + odd if b else even - odd) if a else odd - even if b else -(even + odd))
    return results


@dataclass(frozen=True)
class Winograd1d(Winograd):
    """The axes of the store and the source are (*lines, length, channels), and `slides` has the one axis.

    `weights` is (panels, points * segments * in channels, tile width).
    """

    label = "Winograd1d"


def emit_winograd_1d(kernel: Winograd1d, emitter: CpuEmitter) -> None:
    builder, tile, lanes, (slide,) = emitter.builder, kernel.tile, kernel.tile.lanes, kernel.slides
    gap = slide.dilation
    *lines, length, columns = kernel.store.view.shape
    _, store, _ = regroup([1] * (len(lines) + 2), kernel.store)
    (segments, taps), depth = segments_of(slide.taps), fixed(kernel.source.shape[-1])
    (to_points, _, from_points), points = _transforms(taps), taps + RESULTS - 1
    in_a_line, most = ceil_divide(length, RESULTS * gap), kernel.block * tile.rows
    patches = product(lines) * gap * in_a_line
    blocks, line_length = ceil_divide(patches, most), emitter.size(in_a_line)
    # Each line that a block touches needs a few transformed patches past its end.
    room = most + (segments - 1) * (min(most // in_a_line + 2, most) if isinstance(in_a_line, int) else most)
    input_plane, result_plane = room * depth + 16, most * tile.width + 16

    inputs, results = emitter.scratch(FLOAT32, points * input_plane), emitter.scratch(FLOAT32, points * result_plane)
    table, pixels = emitter.scratch(INT64, segments * most), emitter.scratch(INT64, slide.taps + RESULTS)
    # For each transformed patch: the sum of its pixels' squares, and the smaller sum of a middle pixel's.
    energies, uneven = emitter.scratch(FLOAT32, 2 * room), emitter.scratch(INT64, most)
    patch_results = emitter.scratch(FLOAT32, RESULTS * tile.width)
    count = emitter.size(patches)
    split = RowSplit(emitter, count, tile) if isinstance(count, int) else PaddedSplit(emitter, count, tile, ())
    tiles = MicroKernelTable(emitter, tile, split.heights, columns)
    direct_tiles = MicroKernelTable(emitter, replace(tile, fetches=0), {RESULTS}, columns)

    def first_result(line: Any, step: Any) -> tuple[list[Any], Any]:
        *position, phase = emitter.unflatten(line, (*lines, gap))
        return position, step * (RESULTS * gap) + phase

    def pixel(position: list[Any], start: Any, tap: Any) -> Value:
        reach = tap_offset(emitter, slide, start, tap)
        return window_pointer(emitter, emitter.at(kernel.source, position), [reach], emitter.pointer(kernel.zeros))

    def transform(line: Any, step: Any, slot: Any) -> None:
        rows = [builder.pointer(pixel(*first_result(line, step), tap), FLOAT32) for tap in range(points)]
        sums = [builder.variable(builder.constant(0, FLOAT32, lanes)) for _ in range(4)]

        def channels(start: Any, width: int) -> None:
            values, gains = [(row + start).load(width) for row in rows], emitter.pointer(kernel.gains) + start
            for tap, value in enumerate(values):
                total = sums[_MIDDLE.index(tap) if tap in _MIDDLE else 2 + tap % 2]
                value = builder.padded(value * gains.load(width), lanes)
                total.value = builder.multiply_add(value, value, total.value)
            for point, value in enumerate(_combined(to_points, values)):
                (inputs + (slot * depth + start))[point * input_plane] = value

        emitter.each_vector(depth, lanes, channels)
        (together,) = lane_sums([total.value for total in sums])
        parts = [together.lane(n) for n in range(4)]
        energies[2 * slot], energies[2 * slot + 1] = sum(parts[1:], parts[0]), builder.least(*parts[:2])

    transformed, cost = builder.variable(-1), most * points * segments * depth * tile.vectors // 2
    with emitter.each_unit((blocks, kernel.weights.shape[0]), cost) as (block, number):
        first, end = (n * split.count // emitter.size(blocks) for n in (block, block + 1))
        top, bottom = split.start(first), builder.least(split.start(end), count)
        with builder.when(transformed.value.differs(block)):
            transformed.value, filled = block, builder.variable(0)
            with builder.loop(top, bottom) as patch:
                line, step = patch // line_length, builder.value(patch % line_length)
                is_fresh = step.equals(0) | builder.value(patch).equals(top)
                with builder.loop(builder.select(is_fresh, 0, segments - 1), segments) as segment:
                    transform(line, step + segment, filled.value)
                    filled.value += 1
                slots = [filled.value + (segment - segments) for segment in range(segments)]
                for segment, slot in enumerate(slots):
                    table[segment * most + patch - top] = (inputs + slot * depth).address()
                total = sum((energies[2 * slot] for slot in slots[1:]), energies[2 * slots[0]])
                least = energies[2 * slots[0] + 1] * float(MOST_ENERGY_RATIO * points * segments)
                uneven[patch - top] = (~((total < np.inf) & (total <= least))).to(INT64)
            if isinstance(split, PaddedSplit):
                with builder.loop(bottom, split.start(end)) as patch, builder.loop(0, segments) as segment:
                    table[segment * most + patch - top] = inputs.address()

        steps = segments * depth
        with builder.loop(0, points) as point, builder.loop(first, end) as index:
            row, panel = split.start(index) - top, emitter.at(kernel.weights, [number, point * steps])
            following = panel + max(steps, 128) * tile.width
            tiles.multiply(
                split.height(index),
                table + row,
                depth,
                panel,
                results + (point * result_plane + row * tile.width),
                tile.width,
                number=number,
                taps=(segments, most),
                skip=point * input_plane,
                ahead=tiles.fetch_share(following, steps * tile.width * 4, steps, index - first, end - first),
            )

        with builder.loop(top, bottom) as patch:
            position, start = first_result(patch // line_length, patch % line_length)
            with builder.loop(0, builder.least(tile.width, columns - number * tile.width), lanes) as channel:
                sums = results + ((patch - top) * tile.width + channel)
                values = [(sums + point * result_plane).load(lanes) for point in range(points)]
                for i, value in enumerate(_combined(from_points, values)):
                    (patch_results + channel)[i * tile.width] = value
            with builder.when(uneven[patch - top].differs(0), rarely=True):
                with builder.loop(0, slide.taps + RESULTS - 1) as tap:
                    pixels[tap] = pixel(position, start, tap)
                panel = emitter.at(kernel.direct, [number])
                direct_tiles.multiply(
                    RESULTS, pixels, depth, panel, patch_results, tile.width, number=number, taps=(slide.taps, 1)
                )
            each_width(
                emitter,
                number,
                tile.width,
                columns,
                partial(_finish, emitter, store, kernel, position, start, number, patch_results),
            )


def _finish(
    emitter: CpuEmitter,
    store: Store,
    kernel: Winograd1d,
    line: list[Any],
    start: Any,
    number: Any,
    results: Pointer,
    count: Any,
) -> None:
    builder, tile, gap = emitter.builder, kernel.tile, kernel.slides[0].dilation
    with builder.loop(0, builder.least(RESULTS, (emitter.size(store.view.shape[-2] + gap - 1) - start) // gap)) as i:
        writer = EpilogueWriter(emitter, store, [*line, start + i * gap])
        writer.copy(results + i * tile.width, number * tile.width, count, tile.vectors)
