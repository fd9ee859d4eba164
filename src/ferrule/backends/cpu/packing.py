"""Weight packing: constants rearranged into the panels that the micro-kernel reads, once for a whole program."""

from __future__ import annotations

import weakref
from collections.abc import Callable, Hashable, Sequence
from typing import TYPE_CHECKING, Any

import numpy as np

from ferrule.backends.cpu.kernels.gemm.saturation import take_out_extra_steps
from ferrule.ir import Array
from ferrule.runtime.weights import WeightSpace

if TYPE_CHECKING:
    from ferrule.backends.cpu.kernels.gemm.microkernel import MicroTile


class Weights:
    def __init__(self) -> None:
        self.space = WeightSpace()
        self.packed: dict[Hashable, tuple[Sequence[weakref.ref[Any]], Callable[[], Array | None]]] = {}
        self.taken_out: dict[int, tuple[Array, tuple[Array, ...]]] = {}

    def panels(self, source: Array, tile: MicroTile, arrange: Callable[[Array], Array], form: Hashable) -> Array:
        """`arrange(source)`, which is (..., depth, columns), as (..., panels, depth / group, width * group).

        What is missing from the last panel or group is zeros. `form` names the arrangement, to find the result again.
        """
        return self._once(
            [source],
            (tile.arithmetic, tile.width, tile.step_multiple, form),
            lambda: self._panels(arrange(source), tile),
        )

    def coded_panels(self, packed: Array, scales: Array, zeros: Array, tile: MicroTile) -> Array:
        """The operands of a `BlockProduct` as (panels, blocks, bytes), laid out as `GemmTypes` describes."""

        def pack() -> Array:
            count, blocks, width = -(-len(packed) // tile.width), packed.shape[1], tile.width
            result, start = self.space.zeros((count, blocks, width * tile.arithmetic.column_step), packed.dtype), 0
            parts = [scales.astype(tile.arithmetic.scales)[..., None], zeros[..., None]]
            codes = _in_fours(np.ascontiguousarray(packed).view("<u4"), tile.arithmetic.bits)
            for part in (*parts[: 1 + (tile.arithmetic.zero is None)], codes):
                words = pad_axis(part, 0, width).reshape(count, width, blocks, -1).transpose(0, 2, 3, 1)
                size = words[0, 0].nbytes
                result[..., start : start + size] = (
                    np.ascontiguousarray(words).view(np.uint8).reshape(count, blocks, size)
                )
                start += size
            return result

        return self._once([packed, scales, zeros], (tile.arithmetic, tile.width), pack)

    def extra_steps(self, panels: Array) -> tuple[Array, ...]:
        """What `saturation.py` takes out of panels that were packed here. Only the first call changes them."""
        if id(panels) not in self.taken_out:
            self.taken_out[id(panels)] = panels, take_out_extra_steps(panels.reshape(panels.shape[-3:]))
        return self.taken_out[id(panels)][1]

    def _once(self, sources: Sequence[Array], form: Hashable, make: Callable[[], Array]) -> Array:
        """An address names an array only for as long as the owner of that memory lives."""
        owners = [_owner(source) for source in sources]
        key = (form, *((source.ctypes.data, source.shape, source.strides, source.dtype) for source in sources))
        known, result = self.packed.get(key, ((), lambda: None))
        if (found := result()) is None or any(old() is not new for old, new in zip(known, owners, strict=True)):
            found = make()
            self.packed[key] = [weakref.ref(owner) for owner in owners], weakref.ref(found)
        return found

    def _panels(self, matrix: Array, tile: MicroTile) -> Array:
        group, width = tile.arithmetic.group, tile.width
        matrix = pad_axis(matrix, -2, group * tile.step_multiple)
        *batch, depth, columns = matrix.shape
        whole, depth = columns // width, depth // group
        packed = self.space.zeros((*batch, -(-columns // width), depth, width * group), tile.arithmetic.panels)
        # As (..., depth, group, panels, width), which is the matrix's own order.
        target = np.moveaxis(packed.reshape(*packed.shape[:-1], width, group), (-4, -2), (-2, -1))
        matrix = matrix.reshape(*batch, depth, group, columns)
        target[..., :whole, :] = matrix[..., : whole * width].reshape(*batch, depth, group, whole, width)
        if columns % width:
            target[..., whole, : columns % width] = matrix[..., whole * width :]
        return packed


def _in_fours(words: Array, bits: int) -> Array:
    """Words of consecutive codes, rearranged so that one shift and mask gives four neighbours as bytes."""
    if bits == 8:
        return words
    result = np.zeros_like(words)
    for index in range(32 // bits):
        result |= (words >> index * bits & (1 << bits) - 1) << index % 4 * 8 + index // 4 * bits
    return result


def _owner(array: Any) -> Any:
    while hasattr(getattr(array, "base", None), "base"):
        array = array.base
    return array


def pad_axis(array: Array, axis: int, multiple: int) -> Array:
    widths = [(0, 0)] * array.ndim
    widths[axis] = (0, -array.shape[axis] % multiple)
    return np.pad(array, widths) if widths[axis][1] else array
