"""Shapes as intervals: what is known of a shape without reference to symbols."""

from __future__ import annotations

import math
from dataclasses import dataclass

from ferrule.errors import ShapeError
from ferrule.ir.sizes import bounds
from ferrule.ir.types import TensorType, Type


@dataclass(frozen=True)
class Dimension:
    """The sizes from `low` to `high`, both included. The default is any size."""

    low: int = 0
    high: float = math.inf

    @property
    def is_static(self) -> bool:
        return self.low == self.high

    def compatible(self, other: Dimension) -> bool:
        return max(self.low, other.low) <= min(self.high, other.high)

    def relaxes(self, other: Dimension) -> bool:
        return self.low <= other.low and other.high <= self.high

    def __str__(self) -> str:
        if self.is_static:
            return str(self.low)
        return "?" if self == Dimension() else f"{self.low}..{'' if self.high == math.inf else int(self.high)}"


@dataclass(frozen=True)
class PartialShape:
    """A dimension for each axis, or None if even the rank is unknown."""

    dimensions: tuple[Dimension, ...] | None

    @staticmethod
    def of(type: Type) -> PartialShape:
        if not isinstance(type, TensorType):
            return PartialShape(None)
        return PartialShape(tuple(Dimension(int(max(low, 0)), high) for low, high in map(bounds, type.shape)))

    @property
    def rank(self) -> int | None:
        return None if self.dimensions is None else len(self.dimensions)

    @property
    def is_static(self) -> bool:
        return self.dimensions is not None and all(dimension.is_static for dimension in self.dimensions)

    def compatible(self, other: PartialShape) -> bool:
        """Whether some shape fits both."""
        if self.dimensions is None or other.dimensions is None:
            return True
        return self.rank == other.rank and all(map(Dimension.compatible, self.dimensions, other.dimensions))

    def relaxes(self, other: PartialShape) -> bool:
        """Whether every shape that fits `other` fits this."""
        if self.dimensions is None or other.dimensions is None:
            return self.dimensions is None
        return self.rank == other.rank and all(map(Dimension.relaxes, self.dimensions, other.dimensions))

    def merge(self, other: PartialShape) -> PartialShape:
        """The shapes that fit both."""
        if not self.compatible(other):
            raise ShapeError(f"no shape fits both {self} and {other}")
        if self.dimensions is None or other.dimensions is None:
            return other if self.dimensions is None else self
        pairs = zip(self.dimensions, other.dimensions, strict=True)
        return PartialShape(tuple(Dimension(max(a.low, b.low), min(a.high, b.high)) for a, b in pairs))

    def to_shape(self) -> tuple[int, ...]:
        if self.dimensions is None or not self.is_static:
            raise ShapeError(f"the shape {self} is not static; use .shape for symbolic sizes")
        return tuple(dimension.low for dimension in self.dimensions)

    def __str__(self) -> str:
        return "?" if self.dimensions is None else "{" + ",".join(map(str, self.dimensions)) + "}"
