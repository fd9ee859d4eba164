"""The gradient of pooling. Each pixel asks the windows that cover it, so nothing is scattered."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from contextlib import ExitStack
from dataclasses import dataclass
from typing import Any

from ferrule.backends.cpu.emitter import Emitter, Writer, formula_cost
from ferrule.backends.cpu.kernels.product import Slide
from ferrule.ir import Shape
from ferrule.ir.sizes import ceil_divide
from ferrule.ir.types import INT32, lowest
from ferrule.llvm.builder import Value
from ferrule.lower.steps import Kernel
from ferrule.lower.views import View, dense_strides

MAX_UNROLLED_TAPS = 9


@dataclass(frozen=True)
class Winners(Kernel):
    """The place of each window's first largest element. Axes are (batch, *space, channels)."""

    source: View
    slides: tuple[Slide, ...]


@dataclass(frozen=True)
class Unpooling(Kernel):
    """The sum of `values` over the windows that cover a pixel, or over those that it won."""

    values: View
    winners: View | None
    slides: tuple[Slide, ...]


def _each(k: Emitter, counts: Sequence[int], body: Callable[[Sequence[Any]], None], chosen: Sequence[Any] = ()) -> None:
    if not counts:
        body(chosen)
    elif math.prod(counts) <= MAX_UNROLLED_TAPS:
        for index in range(counts[0]):
            _each(k, counts[1:], body, [*chosen, index])
    else:
        with k.f.loop(0, counts[0]) as index:
            _each(k, counts[1:], body, [*chosen, index])


def _place(k: Emitter, pixel: Sequence[Any], space: Shape) -> Value:
    return k.f.value(k.offset(pixel, dense_strides(space))).to(INT32)


def _each_result(kernel: Kernel, k: Emitter, lanes: int, cost: int, compute: Callable[..., Value]) -> None:
    """Store `compute(item, pixel, channel, count)` everywhere, a line of pixels to a unit."""
    *outer, width, channels = kernel.store.view.shape
    work = width * ceil_divide(channels, lanes) * (cost + formula_cost(kernel.store.epilogue))
    with k.each_unit(tuple(outer), work) as (item, *line), k.f.loop(0, k.size(width)) as column:
        writer = Writer(k, kernel.store, [item, *line, column])
        k.each_vector(k.size(channels), lanes, lambda c, n: writer.write(c, n, compute(item, [*line, column], c, n)))


def emit_winners(kernel: Winners, k: Emitter) -> None:
    f, source, slides = k.f, kernel.source, kernel.slides
    window, space = [slide.taps for slide in slides], source.shape[1:-1]

    def winner(item: Any, result: Sequence[Any], channel: Any, count: int) -> Value:
        best = f.variable(f.constant(lowest(source.dtype), source.dtype, count))
        place = f.variable(f.constant(-1, INT32, count))

        def look(taps: Sequence[Any]) -> None:
            axes = zip(slides, result, taps, strict=True)
            pixel = [index * slide.stride + tap * slide.dilation - k.size(slide.before) for slide, index, tap in axes]
            with ExitStack() as inside:
                for slide, index in zip(slides, pixel, strict=True):
                    if slide.extent is not None:
                        inside.enter_context(f.when(f.value(index).within(k.size(slide.extent))))
                value, old = k.at(source, [item, *pixel, channel]).load(count), best.value
                wins = (~(value <= old) & old.equals(old)) | (place.value < 0)  # The first NaN wins, and stays.
                best.value, place.value = (
                    f.select(wins, value, old),
                    f.select(wins, _place(k, pixel, space), place.value),
                )

        _each(k, window, look)
        return place.value

    _each_result(kernel, k, k.target.lanes(source.dtype.itemsize), 4 * math.prod(window), winner)


def emit_unpooling(kernel: Unpooling, k: Emitter) -> None:
    f, values, winners, slides = k.f, kernel.values, kernel.winners, kernel.slides
    reaches = [(slide.taps - 1) * slide.dilation + 1 for slide in slides]
    overlaps = [ceil_divide(reach, slide.stride) for reach, slide in zip(reaches, slides, strict=True)]

    def collect(item: Any, pixel: Sequence[Any], channel: Any, count: int) -> Value:
        total = f.variable(f.constant(0, values.dtype, count))

        def ask(steps_back: Sequence[Any]) -> None:
            with ExitStack() as covering:
                result = []
                for slide, reach, index, back, size in zip(
                    slides, reaches, pixel, steps_back, values.shape[1:], strict=False
                ):
                    padded = f.value(index + k.size(slide.before))
                    result.append(padded // slide.stride - back)
                    offset = padded - result[-1] * slide.stride
                    is_tap = (offset < reach) & f.value(offset % slide.dilation).equals(0)
                    covering.enter_context(f.when(result[-1].within(k.size(size)) & is_tap))
                value = k.at(values, [item, *result, channel]).load(count)
                if winners is not None:
                    place = _place(k, pixel, kernel.store.view.shape[1:-1])
                    value = f.select(k.at(winners, [item, *result, channel]).load(count).equals(place), value, 0)
                total.value += value

        _each(k, overlaps, ask)
        return total.value

    _each_result(kernel, k, k.target.lanes(values.dtype.itemsize), 4 * math.prod(overlaps), collect)
