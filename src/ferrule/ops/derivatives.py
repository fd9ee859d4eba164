"""Composites that gradients are made of, kept whole so that a device may have kernels for them."""

from __future__ import annotations

from dataclasses import dataclass

from ferrule.ir import Output, Shape, TensorType
from ferrule.ir.sizes import product
from ferrule.ir.types import INT32, highest, lowest
from ferrule.ops.checks import common_dtype, common_size, require
from ferrule.ops.composite import Composite
from ferrule.ops.elementwise import cast, clip, equal, is_nan, where
from ferrule.ops.indexing import gather, indices_along_axis, scatter
from ferrule.ops.movement import along_axis, full, move_axis, narrow, reshape, transpose, unsqueeze
from ferrule.ops.reduction import reduce_max, reduce_min
from ferrule.ops.sources import iota
from ferrule.ops.windows import Conv, Windowed


@dataclass(frozen=True)
class StopGradient(Composite):
    """`x` itself, which differentiation takes for a constant."""

    def infer(self, x: TensorType) -> TensorType:
        return x

    def decompose(self, x: Output) -> Output:
        return x


def _require_results(op: Windowed, x: TensorType, window: Shape, results: TensorType) -> None:
    require(results.rank == x.rank, f"ranks {x.rank} and {results.rank} differ")
    expected = (x.shape[0], results.shape[1], *op.output_space(x, window))
    for size, found in zip(expected, results.shape, strict=True):
        common_size(size, found, "the gradient does not have an entry for each window")


@dataclass(frozen=True)
class ConvWeightGradient(Windowed, Composite):
    """The gradient of a `Conv`'s weights, from its input `x` and the gradient of its result."""

    window: Shape
    groups: int = 1

    def infer(self, x: TensorType, gradient: TensorType) -> TensorType:
        _require_results(self, x, self.window, gradient)
        require(self.groups > 0, "there must be at least one group")
        return TensorType(common_dtype(x, gradient), (gradient.shape[1], x.shape[1] // self.groups, *self.window))

    def decompose(self, x: Output, gradient: Output) -> Output:
        # A convolution in which samples and channels change places, and so do strides and dilations.
        batch, depth, space = x.shape[0], x.shape[1] // self.groups, x.shape[2:]
        if 0 in gradient.shape:
            return full((gradient.shape[1], depth, *self.window), 0, x.dtype)
        x = transpose(reshape(x, (batch, self.groups, depth, *space)), (2, 1, 0, *range(3, x.rank + 1)))
        op = Conv(self.dilations, self.strides, self.before, self.after, self.groups)
        result = op(reshape(x, (depth, self.groups * batch, *space)), move_axis(gradient, 0, 1))
        for axis, size in enumerate(self.window, 2):
            result = narrow(result, axis, 0, size)
        return move_axis(result, 0, 1)


def _window_places(op: Windowed, window: Shape, space: Shape, results: Shape) -> tuple[Output, Output]:
    """As [*results, *window]: the row-major place in `space` that each tap reads, and whether it is not padding."""
    rank = len(space)
    place, inside = full((), 0, INT32), full((), True, bool)
    for axis, size in enumerate(space):
        start = along_axis(iota(results[axis]) * op.strides[axis] - op.before[axis], axis, 2 * rank)
        index = cast(start + along_axis(iota(window[axis]) * op.dilations[axis], rank + axis, 2 * rank), INT32)
        nearest = clip(index, 0, size - 1)
        place, inside = place * size + nearest, inside & equal(index, nearest)
    return place, inside


@dataclass(frozen=True)
class PoolWinners(Windowed, Composite):
    """The row-major place in its image of each window's first largest element, or -1 if it sees only padding."""

    window: tuple[int, ...]

    def infer(self, x: TensorType) -> TensorType:
        return TensorType(INT32, (*x.shape[:2], *self.output_space(x, self.window)))

    def decompose(self, x: Output) -> Output:
        space, taps = x.shape[2:], range(x.rank, 2 * x.rank - 2)
        place, inside = _window_places(self, self.window, space, self.infer(TensorType(x.dtype, x.shape)).shape[2:])
        seen = where(inside, gather(reshape(x, (*x.shape[:2], product(space))), [place], 2), lowest(x.dtype))
        wins = (equal(seen, reduce_max(seen, taps, keep=True)) | is_nan(seen)) & inside
        first = reduce_min(where(wins, place, highest(INT32)), taps)
        return where(equal(first, highest(INT32)), -1, first)


@dataclass(frozen=True)
class Unpool(Windowed, Composite):
    """Images of size `space`, in which each of `values` is added at its one of `winners`, or else all over its window.

    It is the adjoint of a `Pool`. Winners must come from a `PoolWinners` of the same geometry.
    """

    window: tuple[int, ...]
    space: Shape

    def infer(self, values: TensorType, *winners: TensorType) -> TensorType:
        result = TensorType(values.dtype, (*values.shape[:2], *self.space))
        require(len(winners) <= 1 and all(x.dtype == INT32 for x in winners), "it takes one int32 tensor of winners")
        for type in (values, *winners):
            _require_results(self, result, self.window, type)
        return result

    def decompose(self, values: Output, winners: Output | None = None) -> Output:
        images, count = values.shape[:2], product(self.space)
        if winners is None:
            place, inside = _window_places(self, self.window, self.space, values.shape[2:])
            winners = unsqueeze(where(inside, place, -1), (0, 1))
            values = unsqueeze(values, range(values.rank, winners.rank))
        # What belongs to the padding lands in a spare place at the end.
        sums = scatter(
            full((*images, count + 1), 0, values.dtype), [*indices_along_axis(values, 2)[:2], winners], values, "add"
        )
        return reshape(narrow(sums, 2, 0, count), (*images, *self.space))
