"""The gradient of pooling on NHWC data. It gathers rather than scatters, so threads never write to the same place.

for each line of pixels (parallel), each pixel and each vector of channels:
    PoolArgmax:    for each tap of this output pixel's window: keep the index of the largest
    PoolBackward:  for each window that covers this input pixel: add that window's gradient
"""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from contextlib import ExitStack
from dataclasses import dataclass
from typing import Any

from ferrule.backends.cpu.emitter import CpuEmitter
from ferrule.codegen.formulas import EpilogueWriter, formula_cost
from ferrule.ir import Shape
from ferrule.ir.sizes import ceil_divide
from ferrule.ir.types import INT32, lowest
from ferrule.llvm.builder import Value
from ferrule.lower.steps import Kernel
from ferrule.lower.views import View, dense_strides
from ferrule.lower.windows import WindowAxis

MAX_UNROLLED_TAPS = 9


@dataclass(frozen=True)
class PoolArgmax(Kernel):
    """The flat spatial index of each window's first largest element. Axes are (batch, *space, channels)."""

    label = "PoolArgmax"

    source: View
    slides: tuple[WindowAxis, ...]


@dataclass(frozen=True)
class PoolBackward(Kernel):
    """The sum of `values` over the windows that cover a pixel. With `winners`, only those whose argmax it is count."""

    label = "PoolBackward"

    values: View
    winners: View | None
    slides: tuple[WindowAxis, ...]


def _each(
    emitter: CpuEmitter, counts: Sequence[int], body: Callable[[Sequence[Any]], None], chosen: Sequence[Any] = ()
) -> None:
    if not counts:
        body(chosen)
    elif math.prod(counts) <= MAX_UNROLLED_TAPS:
        for index in range(counts[0]):
            _each(emitter, counts[1:], body, [*chosen, index])
    else:
        with emitter.builder.loop(0, counts[0]) as index:
            _each(emitter, counts[1:], body, [*chosen, index])


def _place(emitter: CpuEmitter, pixel: Sequence[Any], space: Shape) -> Value:
    return emitter.builder.value(emitter.offset(pixel, dense_strides(space))).to(INT32)


def _each_result(kernel: Kernel, emitter: CpuEmitter, lanes: int, cost: int, compute: Callable[..., Value]) -> None:
    """Store `compute(item, pixel, channel, count)` everywhere, a line of pixels to a unit."""
    *outer, width, channels = kernel.store.view.shape
    work = width * ceil_divide(channels, lanes) * (cost + formula_cost(kernel.store.epilogue))
    with emitter.each_unit(tuple(outer), work) as (item, *line), emitter.builder.loop(0, emitter.size(width)) as column:
        writer = EpilogueWriter(emitter, kernel.store, [item, *line, column])
        emitter.each_vector(
            emitter.size(channels), lanes, lambda c, n: writer.write(c, n, compute(item, [*line, column], c, n))
        )


def emit_pool_argmax(kernel: PoolArgmax, emitter: CpuEmitter) -> None:
    builder, source, slides = emitter.builder, kernel.source, kernel.slides
    window, space = [slide.taps for slide in slides], source.shape[1:-1]

    def winner(item: Any, result: Sequence[Any], channel: Any, count: int) -> Value:
        best = builder.variable(builder.constant(lowest(source.dtype), source.dtype, count))
        place = builder.variable(builder.constant(-1, INT32, count))

        def look(taps: Sequence[Any]) -> None:
            axes = zip(slides, result, taps, strict=True)
            pixel = [
                index * slide.stride + tap * slide.dilation - emitter.size(slide.before) for slide, index, tap in axes
            ]
            with ExitStack() as inside:
                for slide, index in zip(slides, pixel, strict=True):
                    if slide.extent is not None:
                        inside.enter_context(builder.when(builder.value(index).within(emitter.size(slide.extent))))
                value, old = emitter.at(source, [item, *pixel, channel]).load(count), best.value
                wins = (~(value <= old) & old.equals(old)) | (place.value < 0)  # The first NaN wins, and stays.
                best.value, place.value = (
                    builder.select(wins, value, old),
                    builder.select(wins, _place(emitter, pixel, space), place.value),
                )

        _each(emitter, window, look)
        return place.value

    _each_result(kernel, emitter, emitter.target.lanes(source.dtype.itemsize), 4 * math.prod(window), winner)


def emit_pool_backward(kernel: PoolBackward, emitter: CpuEmitter) -> None:
    builder, values, winners, slides = emitter.builder, kernel.values, kernel.winners, kernel.slides
    reaches = [(slide.taps - 1) * slide.dilation + 1 for slide in slides]
    overlaps = [ceil_divide(reach, slide.stride) for reach, slide in zip(reaches, slides, strict=True)]

    def collect(item: Any, pixel: Sequence[Any], channel: Any, count: int) -> Value:
        total = builder.variable(builder.constant(0, values.dtype, count))

        def ask(steps_back: Sequence[Any]) -> None:
            with ExitStack() as covering:
                result = []
                for slide, reach, index, back, size in zip(
                    slides, reaches, pixel, steps_back, values.shape[1:], strict=False
                ):
                    padded = builder.value(index + emitter.size(slide.before))
                    result.append(padded // slide.stride - back)
                    offset = padded - result[-1] * slide.stride
                    is_tap = (offset < reach) & builder.value(offset % slide.dilation).equals(0)
                    covering.enter_context(builder.when(result[-1].within(emitter.size(size)) & is_tap))
                value = emitter.at(values, [item, *result, channel]).load(count)
                if winners is not None:
                    place = _place(emitter, pixel, kernel.store.view.shape[1:-1])
                    value = builder.select(
                        emitter.at(winners, [item, *result, channel]).load(count).equals(place), value, 0
                    )
                total.value += value

        _each(emitter, overlaps, ask)
        return total.value

    _each_result(kernel, emitter, emitter.target.lanes(values.dtype.itemsize), 4 * math.prod(overlaps), collect)
