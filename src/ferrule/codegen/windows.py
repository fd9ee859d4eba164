"""Addressing the taps of a convolution or pooling window."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from ferrule.codegen.emitter import Emitter
from ferrule.llvm.builder import Pointer, Value
from ferrule.lower.windows import WindowAxis


def tap_offset(emitter: Emitter, axis: WindowAxis, result: Any, tap: Any) -> tuple[Any, Value | None]:
    """The offset of what is read, and whether it is inside the input (None if it always is)."""
    index = result * axis.stride + tap * axis.dilation - emitter.size(axis.before)
    inside = None if axis.extent is None else emitter.builder.value(index).within(emitter.size(axis.extent))
    return index * emitter.size(axis.step), inside


def window_pointer(
    emitter: Emitter, start: Pointer, reaches: Sequence[tuple[Any, Value | None]], padding: Pointer
) -> Value:
    """The address that a tap reads, or `padding` if it falls outside. Offsets may be vectors."""
    address: Value = start.address() + sum(offset for offset, _ in reaches) * start.dtype.itemsize
    for _, inside in reaches:
        if inside is not None:
            address = emitter.builder.select(inside, address, padding.address())
    return address
