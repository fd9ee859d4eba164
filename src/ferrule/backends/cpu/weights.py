"""Constants rearranged for the kernel that reads them, once for all variants of a program."""

from __future__ import annotations

import weakref
from collections.abc import Callable, Hashable
from typing import Any

import numpy as np

from ferrule.ir import Array, DType
from ferrule.ir.sizes import ceil_divide
from ferrule.runtime.arenas import WeightSpace


class Weights:
    def __init__(self) -> None:
        self.space = WeightSpace()
        self.packed: dict[Hashable, tuple[weakref.ref[Any], weakref.ref[Array]]] = {}

    def panels(
        self, source: Array, dtype: DType, width: int, arrange: Callable[[Array], Array], form: Hashable = None
    ) -> Array:
        """`arrange(source)`, which is (..., depth, columns), as (..., panels, depth, width) with zeros at the end.

        `form` names the arrangement, so that the result can be found again.
        """
        owner: Any = source
        while isinstance(getattr(owner, "base", None), np.ndarray) or hasattr(getattr(owner, "base", None), "base"):
            owner = owner.base
        key = (source.ctypes.data, source.shape, source.strides, source.dtype, dtype, width, form)
        if key in self.packed and self.packed[key][0]() is owner and (found := self.packed[key][1]()) is not None:
            return found
        matrix = arrange(source)
        *batch, depth, columns = matrix.shape
        whole = columns // width
        packed = self.space.zeros((*batch, ceil_divide(columns, width), depth, width), dtype)
        packed[..., :whole, :, :] = matrix[..., : whole * width].reshape(*batch, depth, whole, width).swapaxes(-2, -3)
        if columns % width:
            packed[..., whole, :, : columns % width] = matrix[..., whole * width :]
        self.packed[key] = weakref.ref(owner), weakref.ref(packed)
        return packed
