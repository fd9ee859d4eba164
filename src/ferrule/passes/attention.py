"""Recognising attention, and letting groups of its heads share keys and values in place of repeating them."""

from __future__ import annotations

from dataclasses import dataclass, replace

from ferrule.ir import DType, Output, Shape
from ferrule.ir.types import FLOAT32, is_float
from ferrule.ops.elementwise import Cast, cast, is_nan, relaxed_cast, where
from ferrule.ops.known import constant_scalar
from ferrule.ops.layers import HIDING, Attention, CappedAttention, MaskedAttention, Softmax
from ferrule.ops.movement import Broadcast, Reshape, Transpose, broadcast_to, move_axis, reshape
from ferrule.ops.products import MatMul
from ferrule.ops.reduction import reduce_sum
from ferrule.passes.movement import with_rank
from ferrule.passes.queries import function_of, scalar_factor, source_of, used_once
from ferrule.rewrite import Declined, Pattern, anything, either, of, rule

_LONGEST_CHAIN = 12


def _regrouped(x: Output, old: Shape, new: Shape) -> Output:
    """Matrices that broadcast to the leading axes `old`, made to broadcast to `new`, which has as many places."""
    if old == new:
        return x
    x = with_rank(x, len(old) + 2)
    shared = next((axis for axis, (a, b) in enumerate(zip(old, new, strict=False)) if a != b), min(len(old), len(new)))
    head, middle, matrix = x.shape[:shared], x.shape[shared:-2], x.shape[-2:]
    if all(size == 1 for size in middle):
        return reshape(x, (*head, *(1,) * (len(new) - shared), *matrix))
    return reshape(broadcast_to(x, (*head, *old[shared:], *matrix)), (*head, *new[shared:], *matrix))


def _regroups(value: Output) -> bool:
    """Whether `value` only merges or splits leading axes, such as batch and heads."""
    return isinstance(value.op, Reshape) and value.rank >= 2 and source_of(value).shape[-2:] == value.shape[-2:]


@dataclass(frozen=True)
class _Scores:
    """`scale * queries @ keys' + mask`, where all broadcast to the axes `leading`."""

    queries: Output
    keys: Output
    leading: Shape
    scale: float
    mask: Output | None = None
    # The narrowest type that the scores pass through, in bytes.
    precision: int = 8
    # Whether some of the mask's entries replace their scores.
    selects: bool = False
    # If set, the scaled product is passed through tanh and multiplied by this.
    cap: float | None = None

    def regrouped(self, leading: Shape) -> _Scores:
        queries, keys = (_regrouped(x, self.leading, leading) for x in (self.queries, self.keys))
        mask = None if self.mask is None else _regrouped(self.mask, self.leading, leading)
        return replace(self, queries=queries, keys=keys, mask=mask, leading=leading)

    def mask_as(self, dtype: DType) -> Output | None:
        return None if self.mask is None else cast(self.mask, dtype)


def _unscaled(x: Output, depth: int = 4) -> tuple[Output, float]:
    """`x` without the scalar factors that were applied to it, before or after it was cut into heads."""
    if depth and used_once(x):
        if scaled := scalar_factor(x):
            inner, factor = _unscaled(scaled[0], depth - 1)
            return inner, factor * scaled[1]
        if isinstance(x.op, Reshape | Transpose):
            inner, factor = _unscaled(source_of(x), depth - 1)
            return (x, 1.0) if inner == source_of(x) else (x.op(inner), factor)
    return x, 1.0


def _swapped(x: Output) -> Output:
    """The last two axes exchanged, where that may cancel an earlier exchange."""
    if _regroups(x):
        return reshape(move_axis(source_of(x), -1, -2), (*x.shape[:-2], x.shape[-1], x.shape[-2]))
    return move_axis(x, -1, -2)


def _scores(value: Output, depth: int = _LONGEST_CHAIN) -> _Scores | None:
    """`value` as a product with a scale and a mask, if nothing else reads any step of it."""
    if not depth or not used_once(value) or not is_float(value.dtype):
        return None
    op, sources, function = value.op, value.node.sources, function_of(value)
    if isinstance(op, MatMul):
        (queries, first), (keys, second) = map(_unscaled, sources)
        return _Scores(queries, _swapped(keys), value.shape[:-2], first * second)
    if _regroups(value):
        return _scores(sources[0], depth - 1)
    if isinstance(op, Cast):
        inner = _scores(sources[0], depth - 1)
        return inner and replace(inner, precision=min(inner.precision, value.dtype.itemsize))
    if scaled := scalar_factor(value):
        inner = _scores(scaled[0], depth - 1)
        mask = None if inner is None or inner.mask is None else inner.mask * scaled[1]
        if inner and inner.cap is not None:
            return replace(inner, cap=inner.cap * scaled[1], mask=mask)
        return inner and replace(inner, scale=inner.scale * scaled[1], mask=mask)
    if function == "tanh":
        inner = _scores(sources[0], depth - 1)
        return replace(inner, cap=1.0) if inner and inner.mask is None and inner.cap is None else None
    if function not in ("add", "subtract", "where"):
        return None
    for position in (1, 2) if function == "where" else (0, 1) if function == "add" else (0,):
        if sources[position].shape == value.shape and (inner := _scores(sources[position], depth - 1)):
            inner = inner.regrouped(value.shape[:-2])
            if function == "where":
                return _selected(inner, sources[0] if position == 1 else ~sources[0], sources[3 - position])
            term = sources[1 - position] if function == "add" else -sources[1]
            return replace(inner, mask=term if (mask := inner.mask_as(term.dtype)) is None else mask + term)
    return None


def _selected(scores: _Scores, visible: Output, fill: Output) -> _Scores | None:
    """`where(visible, scores, fill)` with the choice made by an added mask, if adding gives the same."""
    if (number := constant_scalar(fill)) is None or scores.cap is not None:
        return None
    keys = scores.keys
    if number < HIDING * 2**20:  # With room for a scale that follows.
        scores = replace(scores, selects=True)
    elif visible.rank < 2 or visible.shape[-2] == 1:
        # Each key is hidden from all queries or none, so zeroing it leaves exactly the fill, whatever it held.
        keys = where(move_axis(with_rank(visible, max(visible.rank, 2)), -1, -2), keys, 0)
    else:
        return None  # A score added to this fill would still show.
    mask = scores.mask_as(fill.dtype)
    return replace(scores, keys=keys, mask=where(visible, 0 if mask is None else mask, fill))


def _softmax_before(weights: Output) -> tuple[Output, int, bool] | None:
    """The input of the softmax that gives `weights`, the narrowest type after it, and whether NaN is made zero."""
    precision, clears, readers = weights.dtype.itemsize, False, 1
    for _ in range(_LONGEST_CHAIN):
        if len(weights.consumers) != readers or not is_float(weights.dtype):
            return None
        precision, readers = min(precision, weights.dtype.itemsize), 1
        if isinstance(weights.op, Softmax):
            return (source_of(weights), precision, clears) if weights.op.axis == weights.rank - 1 else None
        if found := next(_NAN_AS_ZERO.matches(weights, {}), None):
            weights, clears, readers = found["x"], True, 3
        elif isinstance(weights.op, Cast) or _regroups(weights):
            weights = source_of(weights)
        else:
            return None
    return None


_NAN_AS_ZERO = of(
    "where",
    of("bitwise_not", of("equal", anything("x"), anything("x")).where(used_once)).where(used_once),
    0,
    anything("x"),
)


def _weighted_by_zero(values: Output) -> Output:
    """Repeated heads are summed before they are repeated, or a whole cache would be copied for this alone."""
    if _regroups(values):
        return reshape(_weighted_by_zero(source_of(values)), (*values.shape[:-2], 1, values.shape[-1]))
    if isinstance(values.op, Broadcast) and source_of(values).shape[-2:] == values.shape[-2:]:
        return broadcast_to(_weighted_by_zero(source_of(values)), (*values.shape[:-2], 1, values.shape[-1]))
    return reduce_sum(values * 0, -2, keep=True)


@rule(of(MatMul, anything("weights"), anything("values")))
def recognize_attention(root: Output, weights: Output, values: Output) -> Output | Declined:
    if (softmax := _softmax_before(weights)) is None:
        return Declined("the left input is not a softmax that only this product reads")
    logits, precision, clears_nan = softmax
    if (scores := _scores(logits)) is None:
        return Declined("the softmax is not of a scaled and masked product that only it reads")
    if min(precision, scores.precision) < min(scores.queries.dtype.itemsize, values.dtype.itemsize):
        return Declined("the scores or weights are rounded to a shorter type than the inputs have")
    if root.shape[:-2] != weights.shape[:-2]:
        return Declined("several sets of values share the weights")
    operands = [scores.queries, scores.keys, _regrouped(values, root.shape[:-2], scores.leading)]
    operands += [] if scores.mask is None else [scores.mask]
    if len(types := {operand.dtype for operand in operands}) > 1:
        widest = max(FLOAT32, *types, key=lambda dtype: dtype.itemsize)
        operands = [cast(operand, widest) for operand in operands]
    kind = MaskedAttention if scores.selects else Attention
    result = (kind(scores.scale) if scores.cap is None else CappedAttention(scores.scale, scores.cap))(*operands)
    if clears_nan:
        # A row of weights is all NaN or has none. Zeros in its place give zero, unless the values are not finite.
        result = where(is_nan(result), _weighted_by_zero(operands[2]), result)
    return relaxed_cast(reshape(result, root.shape), root.dtype)


def _repeated(name: str) -> Pattern:
    return of(Reshape, of(Broadcast, anything(name)).named(f"repeated_{name}")).where(_regroups)


_GROUPED = (anything("queries"), _repeated("keys"), _repeated("values"))


@rule(either(of(Attention, *_GROUPED), of(Attention, *_GROUPED, anything("mask"))))
def share_repeated_heads(
    root: Output,
    queries: Output,
    keys: Output,
    values: Output,
    repeated_keys: Output,
    repeated_values: Output,
    mask: Output | None = None,
) -> Output | Declined:
    assert isinstance(root.op, Attention)
    old, new = root.shape[:-2], repeated_keys.shape[:-2]
    if new != repeated_values.shape[:-2] or any(x.shape[:-2] != old for x in root.node.sources[:3]):
        return Declined("keys and values are repeated in different ways")
    if keys.shape[-2:] != repeated_keys.shape[-2:] or values.shape[-2:] != repeated_values.shape[-2:]:
        return Declined("more than heads is repeated")
    keys, values = (with_rank(x, len(new) + 2) for x in (keys, values))
    result = root.op(
        _regrouped(queries, old, new), keys, values, *([] if mask is None else [_regrouped(mask, old, new)])
    )
    return reshape(result, root.shape)


@rule(of(Attention, anything("queries"), anything("keys"), anything("values"), of(Broadcast, anything("mask"))))
def keep_mask_small(root: Output, queries: Output, keys: Output, values: Output, mask: Output) -> Output:
    return root.op(queries, keys, values, mask)


RULES = (recognize_attention, share_repeated_heads, keep_mask_small)
