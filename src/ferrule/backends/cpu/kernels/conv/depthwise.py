"""Depthwise convolution and pooling on NHWC data, vectorised along channels.

for each output line and `GROUP` neighbouring output pixels (parallel):
    fill a table with pointers to the input pixels that they read, or to padding
    for each vector of channels:
        for each line of the window: load each input pixel once, and add it to every output that uses it
    epilogue and store
"""

from __future__ import annotations

from contextlib import ExitStack
from dataclasses import dataclass
from typing import Any

from ferrule.backends.cpu.emitter import CpuEmitter
from ferrule.codegen import scalar
from ferrule.codegen.formulas import EpilogueWriter, formula_cost
from ferrule.codegen.loops import regroup
from ferrule.codegen.windows import tap_offset, window_pointer
from ferrule.ir import Size
from ferrule.ir.sizes import ceil_divide, product, smaller
from ferrule.ir.types import INT64
from ferrule.lower.steps import Kernel
from ferrule.lower.views import View
from ferrule.lower.windows import WindowAxis
from ferrule.ops.reduction import neutral

# Results along the last spatial axis that are summed side by side.
GROUP = 8
# A wider window is looped over, and not written out tap by tap.
MAX_UNROLLED_TAPS = 9


@dataclass(frozen=True)
class DepthwiseWindow(Kernel):
    """The store's axes are (batch, *space, channels). `weights`, if there are any, are (taps, channels)."""

    label = "DepthwiseWindow"

    source: View
    slides: tuple[WindowAxis, ...]
    weights: View | None
    combine: str

    @property
    def operations(self) -> Size:
        return 0 if self.weights is None else 2 * product(self.weights.shape[:-1]) * product(self.store.view.shape)


def _taps_inside(emitter: CpuEmitter, axis: WindowAxis, first: Any, last: Any) -> tuple[Any, Any]:
    """The range of taps with which some result from `first` to `last` reads the input."""
    assert axis.extent is not None
    builder, before, rest = emitter.builder, emitter.size(axis.before), axis.dilation - 1
    start = builder.greatest(before + rest - last * axis.stride, 0) // axis.dilation
    end = builder.greatest(emitter.size(axis.extent) + before + rest - first * axis.stride, 0) // axis.dilation
    return start, builder.least(end, axis.taps)


def emit_depthwise_window(kernel: DepthwiseWindow, emitter: CpuEmitter) -> None:
    builder, source, weights, dtype = emitter.builder, kernel.source, kernel.weights, kernel.source.dtype
    *outer, width, channels = kernel.store.view.shape
    *leading, last = kernel.slides
    _, store, _ = regroup([1] * len(kernel.store.view.shape), kernel.store)
    lanes = emitter.target.lanes(dtype.itemsize)
    group = ceil_divide(width, ceil_divide(width, GROUP)) if isinstance(width, int) else GROUP
    # A line is a run of taps along the last axis that is written out. The other taps are looped over.
    unrolled = last.taps if last.taps <= MAX_UNROLLED_TAPS and last.dilation <= 2 else 1
    line_shape = (*(slide.taps for slide in leading), last.taps // unrolled)
    # A pool leaves out the taps that see only padding, along the axes that have many. Its lines then vary in number.
    clips = [not weights and x.extent is not None and n > 3 for x, n in zip(kernel.slides, line_shape, strict=True)]
    spans = [*(0,) * len(leading), (smaller(group, width) - 1) * last.stride]
    most = zip(kernel.slides, line_shape, clips, spans, strict=True)
    lines = product(
        smaller(n, x.extent + span + 1) if clipped and x.extent is not None else n for x, n, clipped, span in most
    )
    reach = (group - 1) * last.stride + (unrolled - 1) * last.dilation + 1 if unrolled > 1 else group
    spacing, pitch = (last.stride, 1) if unrolled > 1 else (1, last.stride)
    entries = ceil_divide(reach, 4) * 4

    table, sums = emitter.scratch(INT64, lines * entries), emitter.scratch(dtype, group * channels)
    padding, nothing = emitter.scratch(dtype, channels), neutral(kernel.combine, dtype)
    emitter.each_vector(
        emitter.size(channels), lanes, lambda c, n: (padding + c).store(builder.constant(nothing, dtype, n))
    )
    cost = group * ceil_divide(channels, lanes) * (lines * unrolled // 2 + 1 + formula_cost(store.epilogue))
    with emitter.each_unit((*outer, ceil_divide(width, group)), cost) as (item, *place, number):
        first, image = number * group, emitter.at(source, [item])
        listed, final = builder.variable(0), builder.least(first + group, emitter.size(width)) - 1
        with ExitStack() as loops:
            ends = zip(kernel.slides, line_shape, clips, [*place, first], [*place, final], strict=True)
            *taps, tap = (
                loops.enter_context(builder.loop(*(_taps_inside(emitter, x, low, high) if clipped else (0, count))))
                for x, count, clipped, low, high in ends
            )
            reaches = [tap_offset(emitter, slide, *pair) for slide, *pair in zip(leading, place, taps, strict=True)]
            index = builder.ramp(entries) * pitch + (
                first * last.stride + tap * last.dilation - emitter.size(last.before)
            )
            # The group may overhang the last result, so its taps are checked even where no padding is.
            across = (index * emitter.size(last.step), index.within(emitter.size(source.shape[-2])))
            table[listed.value * entries] = window_pointer(emitter, image, [*reaches, across], padding)
            listed.value += 1

        def sum_channels(channel: Any, count: int) -> None:
            totals = [builder.variable(builder.constant(nothing, dtype, count)) for _ in range(group)]
            with builder.loop(0, listed.value if any(clips) else emitter.size(lines)) as line:
                factors = [
                    emitter.at(weights, [line * unrolled + t, channel]).load(count) for t in range(unrolled) if weights
                ]
                for entry in range(reach):
                    uses = [
                        (i, t)
                        for i in range(group)
                        for t in range(unrolled)
                        if i * spacing + t * last.dilation == entry
                    ]
                    if uses:
                        value = (builder.pointer(table[line * entries + entry], dtype) + channel).load(count)
                    for i, t in uses:
                        if factors:
                            totals[i].value = builder.multiply_add(value, factors[t], totals[i].value)
                        else:
                            totals[i].value = scalar.compute(kernel.combine, totals[i].value, value)
            for i, total in enumerate(totals):
                sums[i * emitter.size(channels) + channel] = total.value

        emitter.each_vector(emitter.size(channels), lanes, sum_channels)
        with builder.loop(0, builder.least(group, emitter.size(width) - first)) as i:
            EpilogueWriter(emitter, store, [item, *place, first + i]).copy(
                sums + i * emitter.size(channels), 0, emitter.size(channels), unroll=2
            )
