"""Constants rearranged for the kernel that reads them, once for all variants of a program."""

from __future__ import annotations

import weakref
from collections.abc import Callable, Hashable
from typing import Any

import numpy as np

from ferrule.backends.cpu.kernels.tile import Tile
from ferrule.ir import Array
from ferrule.runtime.arenas import WeightSpace


class Weights:
    def __init__(self) -> None:
        self.space = WeightSpace()
        self.packed: dict[Hashable, tuple[weakref.ref[Any], weakref.ref[Array]]] = {}

    def panels(self, source: Array, tile: Tile, arrange: Callable[[Array], Array], form: Hashable) -> Array:
        """`arrange(source)`, which is (..., depth, columns), as (..., panels, depth / group, width * group).

        What is missing from the last panel or group is zeros. `form` names the arrangement, to find the result again.
        """
        owner: Any = source
        while hasattr(getattr(owner, "base", None), "base"):
            owner = owner.base
        key = (source.ctypes.data, source.shape, source.strides, source.dtype, tile.arithmetic, tile.width, form)
        if key in self.packed and self.packed[key][0]() is owner and (found := self.packed[key][1]()) is not None:
            return found
        group, width = tile.arithmetic.group, tile.width
        matrix = pad_axis(arrange(source), -2, group)
        *batch, depth, columns = matrix.shape
        whole, depth = columns // width, depth // group
        packed = self.space.zeros((*batch, -(-columns // width), depth, width * group), tile.arithmetic.panels)
        # As (..., depth, group, panels, width), which is the matrix's own order.
        target = np.moveaxis(packed.reshape(*packed.shape[:-1], width, group), (-4, -2), (-2, -1))
        matrix = matrix.reshape(*batch, depth, group, columns)
        target[..., :whole, :] = matrix[..., : whole * width].reshape(*batch, depth, group, whole, width)
        if columns % width:
            target[..., whole, : columns % width] = matrix[..., whole * width :]
        self.packed[key] = weakref.ref(owner), weakref.ref(packed)
        return packed


def pad_axis(array: Array, axis: int, multiple: int) -> Array:
    widths = [(0, 0)] * array.ndim
    widths[axis] = (0, -array.shape[axis] % multiple)
    return np.pad(array, widths) if widths[axis][1] else array
