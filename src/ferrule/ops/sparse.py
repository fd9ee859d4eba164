"""The product of a sparse matrix and a dense one, which is a round of message passing."""

from __future__ import annotations

from dataclasses import dataclass

from ferrule.ir import Output, Size, TensorType
from ferrule.ir.types import is_integer
from ferrule.ops.checks import common_dtype, common_size, require, require_float, require_natural
from ferrule.ops.composite import Composite
from ferrule.ops.elementwise import at_least_float32, cast
from ferrule.ops.indexing import scatter, take
from ferrule.ops.movement import full


@dataclass(frozen=True)
class Propagate(Composite):
    """`count` rows of zeros, to whose row `targets[e]` each edge `e` adds `x[sources[e]] * weights[e]`.

    Edges may come in any order, and the weights are optional.
    """

    count: Size

    def infer(self, x: TensorType, sources: TensorType, targets: TensorType, *weights: TensorType) -> TensorType:
        require_float(x)
        require_natural([self.count], "the result")
        require(x.rank == 2, "the features must be [vertices, width]")
        require(is_integer(sources.dtype) and is_integer(targets.dtype), "sources and targets must be integers")
        require(len(weights) <= 1, "it takes at most one vector of weights")
        for edges in (sources, targets, *weights):
            require(edges.rank == 1, "sources, targets and weights must be vectors")
            common_size(sources.shape[0], edges.shape[0], "sources, targets and weights differ in length")
        return TensorType(common_dtype(x, *weights), (self.count, x.shape[1]))

    def decompose(self, x: Output, sources: Output, targets: Output, weights: Output | None = None) -> Output:
        messages = at_least_float32(take(x, sources))
        if weights is not None:
            messages = messages * at_least_float32(weights)[:, None]
        return cast(scatter(full((self.count, x.shape[1]), 0, messages.dtype), [targets], messages, "add"), x.dtype)


def propagate(
    x: Output, sources: Output, targets: Output, weights: Output | None = None, count: Size | None = None
) -> Output:
    """The weighted sum of the rows of `x` that edges bring to each of `count` rows, by default as many as `x` has."""
    return Propagate(x.shape[0] if count is None else count)(
        x, sources, targets, *([] if weights is None else [weights])
    )
