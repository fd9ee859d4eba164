"""Growing a tensor that a program keeps between runs."""

from __future__ import annotations

from dataclasses import dataclass

from ferrule.ir import Output, Size, TensorType
from ferrule.ir.types import INT64
from ferrule.ops.checks import common_size, require, require_natural
from ferrule.ops.composite import Composite
from ferrule.ops.elementwise import less, where
from ferrule.ops.indexing import gather
from ferrule.ops.movement import Concat, concat, narrow, with_size
from ferrule.ops.sources import iota


@dataclass(frozen=True)
class Append(Composite):
    """The first `length` entries of `buffer` along `axis`, then `new`.

    The rest of `buffer` belongs to this node, so a device may write `new` there and copy nothing else.
    """

    axis: int
    length: Size

    def infer(self, buffer: TensorType, new: TensorType) -> TensorType:
        return Concat(self.axis).infer(TensorType(buffer.dtype, with_size(buffer.shape, self.axis, self.length)), new)

    def decompose(self, buffer: Output, new: Output) -> Output:
        return concat([narrow(buffer, self.axis, 0, self.length), new], self.axis)


@dataclass(frozen=True)
class UpdateCache(Composite):
    """For each `b`: the first `starts[b]` tokens of `past[b]`, then `new[b]`, then zeros up to `capacity`.

    Both are [batch, heads, tokens, width].
    """

    capacity: Size

    def infer(self, past: TensorType, new: TensorType, starts: TensorType) -> TensorType:
        require(new.rank == 4, "a cache must be [batch, heads, tokens, width]")
        require(starts.rank == 1 and starts.dtype == INT64, "the starts must be a vector of int64")
        require_natural([self.capacity], "the result")
        joined = Concat(2).infer(past, new)
        common_size(joined.shape[0], starts.shape[0], "each sequence needs one start")
        return TensorType(joined.dtype, with_size(joined.shape, 2, self.capacity))

    def decompose(self, past: Output, new: Output, starts: Output) -> Output:
        batch, heads, tokens, _ = new.shape
        stored, starts, places = past.shape[2], starts[:, None, None], iota(self.capacity)
        inside = less(places, starts + tokens)
        # A start beyond what is stored is sent out of range, for the gather to report.
        sources = where(less(places, starts), places, places - starts + stored)
        sources = where(less(stored, starts), starts + tokens, where(inside, sources, 0))
        rows = gather(concat([past, new], 2), [iota(batch)[:, None, None], iota(heads)[:, None], sources])
        return where(inside[..., None], rows, 0)
