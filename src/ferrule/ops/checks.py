"""Checks that type rules share."""

from __future__ import annotations

from collections.abc import Iterable, Sequence

from ferrule.errors import ShapeError
from ferrule.ir import DType, Shape, Size, TensorType
from ferrule.ir.conditions import any_of, at_least, equal_sizes
from ferrule.ir.conditions import require as require
from ferrule.ir.sizes import broadcast_size, known_facts
from ferrule.ir.types import is_float


def require_float(x: TensorType) -> None:
    if not is_float(x.dtype):
        raise ShapeError(f"it needs floating-point numbers, not {x.dtype.name}; cast the input first")


def require_natural(sizes: Iterable[Size], what: str) -> None:
    for size in sizes:
        if size.__class__ is not int or size < 0:
            require(at_least(size), what, " would have the negative size ", size)


def require_axes(axes: Sequence[int], x: TensorType) -> None:
    if list(axes) != sorted(set(axes)) or not all(0 <= axis < x.rank for axis in axes):
        raise ShapeError(f"axes {list(axes)} must be distinct, ascending and below the rank {x.rank}")


def common_dtype(*types: TensorType) -> DType:
    for other in types[1:]:
        if other.dtype != types[0].dtype:
            raise ShapeError(f"element types {types[0].dtype.name} and {other.dtype.name} differ; cast one of them")
    return types[0].dtype


def common_size(a: Size, b: Size, what: str) -> Size:
    """One of two sizes that must be equal: the integer, if either is."""
    require(equal_sizes(a, b), what, ": ", a, " against ", b)
    return b if isinstance(b, int) else a


def broadcast_shapes(*shapes: Shape) -> Shape:
    result: list[Size] = [1] * max(map(len, shapes), default=0)
    for shape in shapes:
        for axis, size in enumerate(shape, len(result) - len(shape)):
            result[axis] = broadcast_size(result[axis], size)
    return tuple(result)


def require_broadcasts_to(shape: Shape, target: Shape) -> None:
    message = "the shape ", tuple(shape), " does not broadcast to ", tuple(target)
    require(len(shape) <= len(target), *message)
    for a, b in zip(shape[::-1], target[::-1], strict=False):
        if a != 1 and a != b:
            require(any_of(equal_sizes(a, b), equal_sizes(a, 1)), *message)
            known_facts().stretch(a, b)


def show(shape: Iterable[Size]) -> str:
    return f"[{', '.join(map(str, shape))}]"


def normalize_axis(axis: int, rank: int) -> int:
    """Count a negative axis from the end."""
    if not -rank <= axis < rank:
        raise ShapeError(f"there is no axis {axis} in a tensor of rank {rank}")
    return int(axis) % rank


def normalize_axes(axes: int | Iterable[int] | None, rank: int) -> tuple[int, ...]:
    """Ascending and without repeats. None means all."""
    if axes is None:
        return tuple(range(rank))
    return tuple(sorted({normalize_axis(axis, rank) for axis in (axes if isinstance(axes, Iterable) else [axes])}))
