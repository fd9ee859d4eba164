"""One of Winograd's transforms as a pass of its own, for weights that change and for their gradient.

for each line of patches (parallel), each patch in it and each vector of channels:
    store matrix @ patch @ matrix'
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass

from ferrule.backends.cpu.emitter import CpuEmitter
from ferrule.ir.sizes import fixed
from ferrule.llvm.builder import Value
from ferrule.lower.steps import InPlaceKernel
from ferrule.lower.views import View

Matrix = tuple[tuple[float, ...], ...]


@dataclass(frozen=True)
class PatchTransform(InPlaceKernel):
    """`source` and the store are (side, side, *lines, patches, channels), with channels in whole, dense vectors."""

    label = "PatchTransform"

    source: View
    matrix: Matrix


def _times(matrix: Matrix, values: Sequence[Value]) -> list[Value]:
    results = []
    for row in matrix:
        (factor, total), *others = sorted(
            ((f, x) for f, x in zip(row, values, strict=True) if f), key=lambda t: t[0] != 1
        )
        total = total if factor == 1 else total * factor
        for factor, value in others:
            total = total + value if factor == 1 else total.builder.multiply_add(value, factor, total)
        results.append(total)
    return results


def emit_patch_transform(kernel: PatchTransform, emitter: CpuEmitter) -> None:
    builder, lanes, matrix, target = emitter.builder, emitter.target.lanes(), kernel.matrix, kernel.store.view
    *lines, patches, channels = target.shape[2:]
    sides = range(len(matrix[0]))
    with (
        emitter.each_unit(tuple(lines), patches * (fixed(channels) // lanes) * 200) as line,
        builder.loop(0, emitter.size(patches)) as patch,
        builder.loop(0, fixed(channels), lanes) as channel,
    ):
        source, result = (emitter.at(view, [0, 0, *line, patch]) + channel for view in (kernel.source, target))
        rows = [
            _times(matrix, [(source + emitter.offset([i, j], kernel.source.strides)).load(lanes) for j in sides])
            for i in sides
        ]
        for j, column in enumerate(zip(*rows, strict=True)):
            for i, value in enumerate(_times(matrix, column)):
                result[emitter.offset([i, j], target.strides)] = value
