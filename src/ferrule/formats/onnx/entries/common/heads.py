"""What every spelling of attention shares. Heads are laid out as [batch, heads, tokens, width]."""

from __future__ import annotations

import functools
import math
from collections.abc import Iterable
from dataclasses import dataclass, replace

from ferrule import ops
from ferrule.errors import ShapeError
from ferrule.ir import DType, Output, Size
from ferrule.ir.sizes import bounds, fixed, may_be_same, product, same
from ferrule.ir.types import FLOAT64, INT64
from ferrule.ops.builders.arguments import require_rank
from ferrule.ops.checks import common_size, require_broadcasts_to
from ferrule.ops.elementwise import at_least_float32, relaxed_cast


def share(total: Size, heads: Size | None) -> Size:
    """What each of `heads` gets of `total`."""
    if not heads or heads < 0 or not may_be_same(total % heads, 0):
        raise ShapeError(f"{total} cannot be shared among {heads or 0} heads; check the numbers of heads")
    return total // heads


def unpack_heads(x: Output, heads: int | None) -> Output:
    """From [batch, tokens, heads * width] to [batch, tokens, heads, width]."""
    require_rank(x, "a tensor of packed heads", 3)
    width = share(x.shape[2], heads)
    return ops.reshape(x, (*x.shape[:2], heads or 0, width))


def split_heads(x: Output, heads: int | None) -> Output:
    return ops.move_axis(unpack_heads(x, heads), 2, 1)


def merge_heads(x: Output) -> Output:
    batch, heads, tokens, width = x.shape
    return ops.reshape(ops.move_axis(x, 1, 2), (batch, tokens, heads * width))


def after_past(past: Output | None, x: Output) -> Output:
    return x if past is None else ops.concat([past, x], 2)


def rotate(x: Output, cosines: Output, sines: Output, interleaved: int) -> Output:
    """Turn pairs of elements by the angles in [batch, tokens, pairs]. Elements beyond the pairs stay as they are."""
    require_rank(cosines, "the table of angles, once positions are looked up,", 3)
    pairs, leading = common_size(cosines.shape[-1], sines.shape[-1], "the two tables differ in width"), x.shape[:-1]
    require_broadcasts_to(cosines.shape[:2], (x.shape[0], x.shape[2]))
    turned, rest = ops.split(x, 3, [2 * pairs, x.shape[3] - 2 * pairs])
    axis = 4 if interleaved else 3
    turned = ops.reshape(at_least_float32(turned), (*leading, pairs, 2) if interleaved else (*leading, 2, pairs))
    first, second = (ops.squeeze(part, axis) for part in ops.split(turned, axis, [1, 1]))
    cosines, sines = (ops.cast(table, turned.dtype)[:, None] for table in (cosines, sines))
    turned = ops.stack([first * cosines - second * sines, first * sines + second * cosines], axis)
    turned = relaxed_cast(ops.reshape(turned, (*leading, 2 * pairs)), x.dtype)
    return turned if rest.shape[3] == 0 else ops.concat([turned, rest], 3)


def band(queries: Size, keys: Size, offset: Size | Output, left: int = -1, right: int = -1) -> Output | None:
    """Which keys lie within `left` and `right` of each query, the first of which is at `offset`. -1 is no bound.

    A tensor of offsets is [batch]. None means all keys.
    """
    if not isinstance(offset, Output) and bounds(offset + right - (keys - 1))[0] >= 0:
        right = -1
    start = per_batch(offset) if isinstance(offset, Output) else offset
    ahead = ops.iota(keys) - (ops.iota(queries)[:, None] + start)
    return all_of(
        [ops.less_equal(-left, ahead) if left >= 0 else None, ops.less_equal(ahead, right) if right >= 0 else None]
    )


def per_batch(vector: Output) -> Output:
    """Integers [batch], ready to compare with positions in [batch, heads, queries, keys]."""
    return ops.cast(ops.reshape(vector, (product(vector.shape), 1, 1, 1)), INT64)


def all_of(conditions: Iterable[Output | None]) -> Output | None:
    present = [condition for condition in conditions if condition is not None]
    return functools.reduce(ops.bitwise_and, present) if present else None


def hide(bias: Output | None, visible: Output | None, dtype: DType) -> Output | None:
    """`bias`, with minus infinity wherever a key is not `visible`."""
    if visible is None:
        return bias
    return ops.where(visible, ops.constant(0, dtype) if bias is None else bias, -math.inf)


@dataclass(frozen=True)
class Attending:
    """Attention in which several query heads may share a key head. `bias` broadcasts to the scores.

    `sinks` holds a score for each head that takes its share of the softmax and has no value. With `blind_rows`, a
    query that sees no key gives zeros.
    """

    queries: Output
    keys: Output
    values: Output
    scale: float | None = None
    bias: Output | None = None
    softcap: float = 0.0
    sinks: Output | None = None
    blind_rows: bool = False
    in_float64: bool = False

    def __post_init__(self) -> None:
        for role in ("queries", "keys", "values"):
            require_rank(getattr(self, role), f"the {role}", 4)
        for other in (self.keys, self.values):
            common_size(self.queries.shape[0], other.shape[0], "queries, keys and values differ in batch size")
        common_size(self.keys.shape[1], self.values.shape[1], "keys and values differ in heads")
        if self.bias is not None:
            require_broadcasts_to(self.bias.shape, (*self.queries.shape[:3], self.keys.shape[2]))

    @property
    def factor(self) -> float:
        return 1 / math.sqrt(max(fixed(self.queries.shape[3]), 1)) if self.scale is None else self.scale

    def grouped(self, x: Output) -> Output:
        """Give the query heads that share a key head an axis of their own, along which keys and values broadcast."""
        x = ops.reshape(x, (*[1] * (4 - x.rank), *x.shape))
        key_heads = self.keys.shape[1]
        if share(self.queries.shape[1], key_heads) == 1:
            return x
        outer = 1 if same(x.shape[1], 1) else key_heads
        return ops.reshape(x, (x.shape[0], outer, x.shape[1] // outer, *x.shape[2:]))

    def ungrouped(self, x: Output) -> Output:
        return ops.reshape(x, (*self.queries.shape[:3], x.shape[-1]))

    def sighted(self, rows: Output) -> Output:
        if self.bias is None or not self.blind_rows:
            return rows
        return ops.where(ops.equal(ops.reduce_max(self.bias, -1, keep=True), -math.inf), 0, rows)

    def stages(self) -> list[Output]:
        """The scores as they are multiplied, capped, biased and made into weights."""
        queries, keys = (self.grouped(at_least_float32(x)) for x in (self.queries, self.keys))
        raw = self.ungrouped(queries @ ops.move_axis(keys, -1, -2)) * self.factor
        capped = ops.tanh(raw / self.softcap) * self.softcap if self.softcap > 0 else raw
        biased = capped if self.bias is None else capped + ops.cast(self.bias, raw.dtype)
        scores = ops.cast(biased, FLOAT64) if self.in_float64 else biased
        if self.sinks is not None:
            column = ops.broadcast_to(ops.cast(self.sinks, scores.dtype)[:, None, None], (*scores.shape[:3], 1))
            scores = ops.concat([scores, column], 3)
        weights = ops.narrow(ops.softmax(scores), 3, 0, raw.shape[3])
        return [raw, capped, biased, self.sighted(relaxed_cast(weights, raw.dtype))]

    def result(self) -> Output:
        dtype = self.queries.dtype
        if self.softcap > 0 or self.sinks is not None or self.in_float64 or self.values.dtype != dtype:
            # Blind rows are cleared last, so that passes see an attention.
            weights = self.grouped(replace(self, blind_rows=False).stages()[-1])
            mixed = self.ungrouped(weights @ self.grouped(ops.cast(self.values, weights.dtype)))
            return relaxed_cast(self.sighted(mixed), dtype)
        queries, keys, values = map(self.grouped, (self.queries, self.keys, self.values))
        mask = None if self.bias is None else self.grouped(ops.cast(self.bias, dtype))
        return self.sighted(self.ungrouped(ops.attention(queries, keys, values, self.factor, mask)))
