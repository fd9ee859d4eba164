"""Functions whose result has a size that depends on the values of a tensor."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass

from ferrule.ir import Node, OpaqueType, Output, TensorType, Type, Undecided
from ferrule.ir.sizes import fixed, fresh_symbol, product
from ferrule.ir.types import BOOL, INT64, open_type
from ferrule.ops.checks import require
from ferrule.ops.composite import Composite
from ferrule.ops.elementwise import cast, maximum, where
from ferrule.ops.indexing import scatter
from ferrule.ops.known import known_sizes
from ferrule.ops.movement import full, narrow, reshape, split
from ferrule.ops.opaque import Deferred
from ferrule.ops.reduction import cumulative, reduce_sum
from ferrule.ops.sources import iota


def when_known(
    label: str,
    expand: Callable[..., Sequence[Output]],
    inputs: Sequence[Output],
    types: Sequence[Type],
    deciding: Sequence[int],
) -> list[Output]:
    """`expand(*inputs)` now if it can be decided, else a node that waits for the values of the `deciding` inputs."""
    try:
        return list(expand(*inputs))
    except Undecided:
        return Node(Deferred(tuple(types), label, expand, tuple(deciding)), inputs).outputs


def _count_up(count: Output) -> list[Output]:
    return [iota(known_sizes(count)[0])]


def count_up(count: Output) -> Output:
    """0, 1, ..., count - 1 for an integer scalar. A changing count is a run-time size, and costs no compilation."""
    return when_known("CountUp", _count_up, [maximum(cast(count, INT64), 0)], [open_type(INT64, 1)], [0])[0]


def _reshape_to(x: Output, shape: Output) -> list[Output]:
    return [reshape(x, known_sizes(shape))]


def reshape_to(x: Output, shape: Output) -> Output:
    """Reshape to the sizes in an integer vector."""
    return when_known("Reshape", _reshape_to, [x, shape], [open_type(x.dtype, fixed(shape.shape[0]))], [1])[0]


def _first(x: Output, count: Output) -> list[Output]:
    return [narrow(x, 0, 0, known_sizes(count)[0])]


def first_rows(x: Output, count: Output) -> Output:
    """As many entries of `x` as the one integer in `count` says."""
    return when_known("NonZero", _first, [x, count], [TensorType(x.dtype, (fresh_symbol(), *x.shape[1:]))], [1])[0]


@dataclass(frozen=True)
class TrueFirst(Composite):
    """A vector that starts with the positions at which a vector of booleans is true. The rest of it means nothing."""

    def infer(self, mask: TensorType) -> TensorType:
        require(mask.rank == 1 and mask.dtype == BOOL, "it takes a vector of booleans")
        return TensorType(INT64, mask.shape)

    def decompose(self, mask: Output) -> Output:
        # Every element that is not chosen lands in one spare place at the end.
        (total,) = mask.shape
        places = where(mask, cumulative("add", cast(mask, INT64), 0) - 1, total)
        return narrow(scatter(full([total + 1], 0, INT64), [places], iota(total)), 0, 0, total)


def _split_by(x: Output, counts: Output) -> list[Output]:
    return split(x, 0, known_sizes(counts))


def split_by(x: Output, counts: Output) -> list[Output]:
    """Consecutive parts of `x` along its first axis, whose lengths are in an integer vector."""
    types = [TensorType(x.dtype, (fresh_symbol(), *x.shape[1:]))] * fixed(counts.shape[0])
    parts = when_known("Split", _split_by, [x, counts], types, [1])
    return [reshape(part, (part.shape[0], *x.shape[1:])) for part in parts]


def true_positions(mask: Output) -> Output:
    """The row-major positions of the elements that are not zero, as a vector."""
    chosen = cast(reshape(mask, [product(mask.shape)]), BOOL)
    return first_rows(TrueFirst()(chosen), reduce_sum(cast(chosen, INT64)))


def once_ranked(value: Output) -> list[Output]:
    """What a deferred op expands to that only waits for its input to be a tensor."""
    if isinstance(value.type, OpaqueType):
        raise Undecided("a tensor is expected")
    return [value]
