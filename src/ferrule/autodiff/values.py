"""Making and adding up gradients, also for values whose sizes or rank are not known yet."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial, reduce

from ferrule import ops
from ferrule.ir import OpaqueType, Output, Shape, Size, Type
from ferrule.ir.sizes import if_zero, larger
from ferrule.ir.types import is_float
from ferrule.ops.dynamic import when_known
from ferrule.ops.movement import slice_axis, with_size


def may_be_float(value: Output) -> bool:
    type = value.type
    is_tensor = not isinstance(type, OpaqueType) or type.kind in ("tensor", "unknown")
    return is_tensor and (type.dtype is None or is_float(type.dtype))


def _listed(function: Callable[..., Output], *inputs: Output) -> list[Output]:
    return [function(*inputs)]


def once_typed(label: str, function: Callable[..., Output], inputs: Sequence[Output], type: Type) -> Output:
    """`function(*inputs)`, now or when their ranks are known. The function must pickle."""
    return when_known(label, partial(_listed, function), inputs, [type], [])[0]


def _filled(number: int, like: Output) -> Output:
    return ops.full(like.shape, number, like.dtype)


def filled_like(value: Output, number: int = 0) -> Output:
    return once_typed("Fill", partial(_filled, number), [value], value.type)


def _add(a: Output, b: Output) -> Output:
    return a + b if is_float(a.dtype) else a  # A value of unknown type may turn out to be an index or a mask.


def add(a: Output, b: Output) -> Output:
    return once_typed("Add", _add, [a, b], a.type)


def shaped_like(gradient: Output, value: Output) -> Output:
    """`gradient` with its sizes written as those of `value`, so that later rules see that they are equal."""
    if isinstance(value.type, OpaqueType):
        return gradient
    return ops.reshape(once_typed("Identity", _ranked, [gradient], value.type), value.shape)


def _ranked(x: Output) -> Output:
    return ops.reshape(x, x.shape)


def sum_to(x: Output, shape: Shape) -> Output:
    """The adjoint of broadcasting from `shape`."""
    extra = x.rank - len(shape)
    sizes, axes = list(x.shape[:extra]), list(range(extra))
    for size, wanted in zip(x.shape[extra:], shape, strict=True):
        # An open size may turn out to be 1, so the axis is cut in two: its repeats, and itself.
        repeats = size if wanted == 1 else 1 if isinstance(wanted, int) else if_zero(size - wanted, 1, size)
        if repeats != 1:
            axes.append(len(sizes))
            sizes.append(repeats)
        if wanted != 1 or repeats == 1:
            sizes.append(wanted)
    return ops.reshape(ops.reduce_sum(ops.reshape(x, sizes), axes, keep=True), shape)


def flip(x: Output, axis: int = 0) -> Output:
    return slice_axis(x, axis, None, None, -1)


@dataclass(frozen=True)
class Piece:
    """A gradient that is zero but for one stretch of an axis. Pieces that lie side by side are joined, not added."""

    axis: int
    start: Size
    value: Output

    @property
    def end(self) -> Size:
        return self.start + self.value.shape[self.axis]


def total(parts: Sequence[Output | Piece], value: Output) -> Output:
    """The sum of all that the readers of `value` contribute to its gradient."""
    runs: list[list[Piece]] = []
    for piece in (part for part in parts if isinstance(part, Piece)):
        left = _taken(runs, [(run[-1].axis, run[-1].end) for run in runs], (piece.axis, piece.start))
        right = _taken(runs, [(run[0].axis, run[0].start) for run in runs], (piece.axis, piece.end))
        runs.append([*left, piece, *right])
    terms = [part for part in parts if isinstance(part, Output)] + [_padded(run, value) for run in runs]
    return reduce(add, [shaped_like(term, value) for term in terms])


def _taken(runs: list[list[Piece]], edges: Sequence[tuple[int, Size]], edge: tuple[int, Size]) -> list[Piece]:
    return runs.pop(edges.index(edge)) if edge in edges else []


def _padded(run: Sequence[Piece], value: Output) -> Output:
    axis = run[0].axis
    joined = ops.concat([piece.value for piece in run], axis)
    count, none = joined.shape[axis], (0,) * value.rank
    start = (
        if_zero(count, 0, run[0].start) if count == 0 or run[0].start != 0 else 0
    )  # An empty slice may start anywhere.
    rest = larger(value.shape[axis] - start - count, 0)
    return ops.pad(joined, with_size(none, axis, start), with_size(none, axis, rest))
