"""Checks and conversions of attributes and inputs that importers share."""

from __future__ import annotations

import math
import operator
from collections.abc import Iterable, Sequence
from typing import TypeVar

from ferrule import ops
from ferrule.errors import ModelError
from ferrule.ir import Output, Shape
from ferrule.ir.conditions import equal_sizes, insist
from ferrule.ir.sizes import product
from ferrule.ir.types import is_float
from ferrule.ops.checks import normalize_axis, require, require_broadcasts_to
from ferrule.ops.elementwise import at_least_float32

Item = TypeVar("Item")
Ints = tuple[int, ...]


def one_of(attribute: str, value: Item, options: Iterable[Item]) -> Item:
    if value not in (allowed := list(options)):
        raise ModelError(f"the attribute {attribute} is {value!r}; use one of {', '.join(map(repr, allowed))}")
    return value


def counted(what: str, values: Sequence[Item], count: int) -> tuple[Item, ...]:
    require(len(values) == count, f"{what} must have {count} entries, but has {len(values)}")
    return tuple(values)


def distinct_axes(axes: Iterable[int] | None, rank: int) -> Ints:
    """Axes in the order given, counted from the front. None means all."""
    chosen = tuple(range(rank) if axes is None else (normalize_axis(axis, rank) for axis in axes))
    require(len(set(chosen)) == len(chosen), f"axes {list(chosen)} name one axis twice")
    return chosen


def scalar(x: Output, what: str) -> Output:
    require(equal_sizes(product(x.shape), 1), f"{what} must hold one element, but is {x.type}")
    return ops.reshape(x, ())


def require_rank(x: Output, what: str, least: int, most: float | None = None) -> None:
    """`most` is `least` unless it is given."""
    wanted = least if most is None else f"at least {least}" if most == math.inf else f"{least} to {most}"
    require(least <= x.rank <= (least if most is None else most), f"{what} must have {wanted} axes, but is {x.type}")


def shaped(x: Output, shape: Shape, what: str) -> Output:
    """`x`, which must have exactly this shape."""
    message = f"{what} must have the shape ", tuple(shape), ", but is ", x.type
    require(x.rank == len(shape), *message)
    # The reshape checks one open size when it becomes known. Two could make up for each other, so they must wait.
    check = require if sum(map(operator.ne, x.shape, shape)) <= 1 else insist
    for found, wanted in zip(x.shape, shape, strict=True):
        check(equal_sizes(found, wanted), *message)
    return ops.reshape(x, shape)


def within(x: Output, target: Output) -> Output:
    """`x`, which may be broadcast to `target` but must not enlarge it."""
    require_broadcasts_to(x.shape, target.shape)
    return x


def per_channel(vector: Output, x: Output, what: str) -> Output:
    """A vector with an entry for each channel of `x`, in the type of `x` and ready to broadcast."""
    require(x.rank >= 2, f"the input needs a batch and a channel axis, but is {x.type}")
    sizes = (1, x.shape[1], *(1,) * (x.rank - 2))
    return ops.reshape(shaped(ops.cast(vector, x.dtype), x.shape[1:2], what), sizes)


def widen(x: Output) -> Output:
    """Short floats as float32, so that a formula of several steps is rounded only once. Other types stay."""
    return at_least_float32(x) if is_float(x.dtype) else x


def as_real(x: Output) -> Output:
    """A float that holds the values of `x`: float64 for integers."""
    return at_least_float32(x) if is_float(x.dtype) else ops.cast(x, "float64")
