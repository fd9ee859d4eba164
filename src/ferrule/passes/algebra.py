"""Identities of arithmetic. None turns a NaN or an infinity into a number or back, or drops a cast that rounds."""

from __future__ import annotations

import math

import numpy as np

from ferrule.ir import Array, DType, Output
from ferrule.ir.types import BFLOAT16, BOOL, FLOAT32, FLOAT64, INT64, is_float, is_integer
from ferrule.ops.elementwise import Cast, absolute, cast, clip, equal, sqrt, where
from ferrule.ops.indexing import take
from ferrule.ops.known import constant_scalar
from ferrule.ops.movement import broadcast_to, squeeze
from ferrule.ops.products import MatMul
from ferrule.ops.reduction import neutral
from ferrule.ops.sources import Constant
from ferrule.passes.queries import compact, function_of, is_moderate, stored, tolerates_rounding, uniform, used_once
from ferrule.rewrite import Declined, anything, constant, either, of, rule

X, A, B, C = anything("x"), constant("a"), constant("b"), constant("c")


@rule(either(X + C, X - C, X * C, X / C, X**C, of("maximum", X, C), of("minimum", X, C)))
def drop_neutral_operand(root: Output, x: Output, c: Output) -> Output | Declined:
    function = str(function_of(root))
    wanted = 1 if function in ("divide", "power") else neutral(function, root.dtype)
    if uniform(c) != wanted:
        return root
    if function in ("add", "subtract") and is_float(root.dtype):
        keeps_sign = (np.signbit(stored(c)) == (function == "add")).all()
        if not keeps_sign and not tolerates_rounding(root):
            return Declined("it turns -0 into 0, and a later op may tell them apart")
    return broadcast_to(x, root.shape)


@rule(of("where", C, anything("then"), anything("otherwise")))
def choose_known_branch(root: Output, c: Output, then: Output, otherwise: Output) -> Output:
    choice = uniform(c)
    return root if choice is None else broadcast_to(then if choice else otherwise, root.shape)


def _holds(wide: DType, narrow: DType) -> bool:
    """Whether every value of `narrow` is the same kind of number in `wide`."""
    if narrow == BFLOAT16:
        return wide in (FLOAT32, FLOAT64)
    kinds = {narrow.kind, wide.kind}
    return (kinds == {"f"} or kinds <= set("iu") or (narrow == BOOL and wide.kind in "iuf")) and np.can_cast(
        narrow, wide
    )


@rule(of(Cast, X))
def merge_casts(root: Output, x: Output) -> Output:
    if isinstance(x.op, Cast) and _holds(x.dtype, (first := x.node.sources[0]).dtype):
        return cast(first, root.dtype)
    return x if x.dtype == root.dtype else root


@rule(X**C)
def expand_power(root: Output, x: Output, c: Output) -> Output:
    exponent = constant_scalar(c)
    if exponent in (2, 3):
        return broadcast_to(x * x if exponent == 2 else x * x * x, root.shape)
    if exponent not in (0.5, -0.5, -1) or not is_float(x.dtype):
        return root
    if exponent != -1:
        x = where(equal(x, -math.inf), math.inf, absolute(sqrt(x)))  # A power differs from a root at -inf and -0.
    return broadcast_to(x if exponent == 0.5 else 1 / x, root.shape)


def _computed(array: Array, like: Output) -> Output:
    return Constant(np.asarray(array).astype(like.dtype))()


def _is_wide_float(value: Output) -> bool:
    return value.dtype in (FLOAT32, FLOAT64)


@rule((X - C).where(_is_wide_float))
def subtract_by_adding(x: Output, c: Output) -> Output:
    return x + -c


@rule((X / C).where(_is_wide_float))
def divide_by_multiplying(root: Output, x: Output, c: Output) -> Output | Declined:
    divisor = stored(c)
    if not is_moderate(divisor):
        return Declined("the divisor is extreme")
    if (np.abs(np.frexp(divisor)[0]) != 0.5).any() and not tolerates_rounding(root):
        return Declined("the reciprocal is inexact, and a later op may round the quotient")
    return x * _computed(1 / divisor, root)


def _refuse_regrouping(root: Output, inner: Output, first: Output, second: Output) -> Declined | None:
    """Why the constants `first` and `second` may not be combined before they meet the variable."""
    arrays = stored(first), stored(second)
    if not used_once(inner):
        return Declined("the first result is used elsewhere")
    if np.broadcast(*arrays).size > max(array.size for array in arrays):
        return Declined("the constants vary along different axes")
    if is_integer(root.dtype):
        return None
    if not _is_wide_float(root) or not all(is_moderate(array, zero=True) for array in arrays):
        return Declined("the constants are large for the type")
    return None if tolerates_rounding(root) else Declined("a later op may round the result")


def _refuse_rescaling(root: Output, first: Output, second: Output) -> Declined | None:
    a, c = stored(first), stored(second)
    if is_float(root.dtype) and not (is_moderate(a) and is_moderate(c) and not ((abs(a) > 1) & (abs(c) < 1)).any()):
        return Declined("the first product may overflow or vanish where one product would not")
    return None


@rule((X * A).named("inner") * C)
def merge_scales(root: Output, inner: Output, x: Output, a: Output, c: Output) -> Output | Declined:
    return _refuse_regrouping(root, inner, a, c) or _refuse_rescaling(root, a, c) or x * (a * c)


@rule((X + A).named("inner") + C)
def merge_shifts(root: Output, inner: Output, x: Output, a: Output, c: Output) -> Output | Declined:
    return _refuse_regrouping(root, inner, a, c) or x + (a + c)


@rule(((X * A).named("scaled") + B).named("inner") * C)
def merge_scales_across_shift(
    root: Output, inner: Output, scaled: Output, x: Output, a: Output, b: Output, c: Output
) -> Output | Declined:
    refusal = _refuse_regrouping(root, inner, b, c) or _refuse_regrouping(root, scaled, a, c)
    return refusal or _refuse_rescaling(root, a, c) or x * (a * c) + b * c


_HIT = of("equal", X, anything("classes"))


@rule(of(MatMul, either(of(Cast, _HIT), of("where", _HIT, 1, 0)), constant("weights")))
def one_hot_product_as_gather(root: Output, x: Output, classes: Output, weights: Output) -> Output | Declined:
    table = compact(classes)
    if table is None or not is_integer(x.dtype) or x.dtype == np.uint64 or x.shape[-1:] != (1,) or weights.rank != 2:
        return Declined("it is not a column of integers compared with a row of constants")
    count = len(stored(weights))
    if not count or table.size != count or table.shape[-1:] != (count,):
        return Declined("the classes are not one row")
    numbers = table.ravel().astype(np.int64)
    if (np.diff(numbers) != 1).any():
        return Declined("the classes do not count up")
    if not np.isfinite(stored(weights)).all():
        return Declined("a weight is not finite, so its product with zero is not zero")
    first, wide = int(numbers[0]), cast(x, INT64)
    nearest = clip(wide, first, first + count - 1)
    rows = take(weights, squeeze(nearest - first, -1))
    return broadcast_to(where(equal(nearest, wide), rows, 0), root.shape)


# These leave every pattern that the recognisers look for as it is; the others run once those have had their turn.
EARLY_RULES = (drop_neutral_operand, choose_known_branch, merge_casts, one_hot_product_as_gather)
LATE_RULES = (
    expand_power,
    subtract_by_adding,
    divide_by_multiplying,
    merge_scales,
    merge_shifts,
    merge_scales_across_shift,
)
