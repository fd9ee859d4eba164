"""Checks on the arguments of an op in a model file, which the importers of all formats share."""

from __future__ import annotations

import math
from collections.abc import Iterable, Sequence
from typing import TypeVar

from ferrule.ir import Output
from ferrule.ir.sizes import may_be_same, product
from ferrule.ops.checks import normalize_axis, require
from ferrule.ops.movement import reshape

Item = TypeVar("Item")


def counted(what: str, values: Sequence[Item], count: int) -> tuple[Item, ...]:
    require(len(values) == count, f"{what} must have {count} entries, but has {len(values)}")
    return tuple(values)


def distinct_axes(axes: Iterable[int] | None, rank: int) -> tuple[int, ...]:
    """Axes in the order given, counted from the front. None means all."""
    chosen = tuple(range(rank) if axes is None else (normalize_axis(axis, rank) for axis in axes))
    require(len(set(chosen)) == len(chosen), f"axes {list(chosen)} name one axis twice")
    return chosen


def scalar(x: Output, what: str) -> Output:
    require(may_be_same(product(x.shape), 1), f"{what} must hold one element, but is {x.type}")
    return reshape(x, ())


def require_rank(x: Output, what: str, least: int, most: float | None = None) -> None:
    """`most` is `least` unless it is given."""
    wanted = least if most is None else f"at least {least}" if most == math.inf else f"{least} to {most}"
    require(least <= x.rank <= (least if most is None else most), f"{what} must have {wanted} axes, but is {x.type}")
