"""Depthwise convolution and pooling on NHWC data.

    for each output pixel and channel (one work-item):
        for each tap of the window: accumulate

On a processor, a work-item takes all channels of a pixel, in vectors.
"""

from __future__ import annotations

from collections.abc import Sequence
from contextlib import ExitStack
from dataclasses import dataclass
from typing import Any

from ferrule.backends.gpu.emitter import GpuEmitter
from ferrule.codegen import scalar
from ferrule.codegen.formulas import EpilogueWriter
from ferrule.ir import Size
from ferrule.ir.sizes import product
from ferrule.ir.types import register_type
from ferrule.llvm.builder import Index, Value
from ferrule.lower.steps import Kernel
from ferrule.lower.views import View
from ferrule.lower.windows import WindowAxis
from ferrule.ops.reduction import neutral


def reach(
    emitter: GpuEmitter, slides: Sequence[WindowAxis], place: Sequence[Index], taps: Sequence[Index]
) -> tuple[Any, Value | None]:
    """The offset that one tap reads for one output pixel, and whether it is inside the input (None if always)."""
    offset: Any = 0
    inside = None
    for slide, position, tap in zip(slides, place, taps, strict=True):
        index = emitter.builder.value(position * slide.stride + tap * slide.dilation - emitter.size(slide.before))
        offset = offset + index * emitter.size(slide.step)
        if slide.extent is not None:
            within = index.within(emitter.size(slide.extent))
            inside = within if inside is None else inside & within
    return offset, inside


@dataclass(frozen=True)
class DepthwiseWindow(Kernel):
    """The store's axes are (batch, *space, channels). `weights`, if there are any, are (*taps, channels)."""

    label = "DepthwiseWindow"

    source: View
    slides: tuple[WindowAxis, ...]
    weights: View | None
    combine: str

    @property
    def operations(self) -> Size:
        return 0 if self.weights is None else 2 * product(self.weights.shape[:-1]) * product(self.store.view.shape)


def emit_depthwise_window(kernel: DepthwiseWindow, emitter: GpuEmitter) -> None:
    builder, source, weights = emitter.builder, kernel.source, kernel.weights
    *outer, channels = kernel.store.view.shape
    dtype = register_type(source.dtype)
    with emitter.each_unit((*outer, 1 if emitter.target.is_processor else channels)) as (item, *place, first):
        writer, nothing = EpilogueWriter(emitter, kernel.store, [item, *place]), neutral(kernel.combine, dtype)

        def combine(channel: Any, lanes: int) -> None:
            total = builder.variable(empty := builder.constant(nothing, dtype, lanes))
            with ExitStack() as loops:
                taps = [loops.enter_context(builder.loop(0, slide.taps)) for slide in kernel.slides]
                offset, inside = reach(emitter, kernel.slides, place, taps)
                seen = builder.variable(empty)
                with builder.when(True if inside is None else inside):
                    seen.value = emitter.widened(emitter.at(source, [item]) + offset + channel, source.dtype, lanes)
                if weights is None:
                    total.value = scalar.compute(kernel.combine, total.value, seen.value)
                else:
                    factor = emitter.widened(emitter.at(weights, [*taps, channel]), weights.dtype, lanes)
                    total.value = builder.multiply_add(seen.value, factor, total.value)
            writer.write(channel, lanes, total.value)

        if emitter.target.is_processor:
            emitter.each_vector(emitter.size(channels), emitter.target.lanes(dtype.itemsize), combine)
        else:
            combine(first, 1)
