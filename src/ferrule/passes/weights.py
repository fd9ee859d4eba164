"""Moving constant scales, batch norm's among them, into the weights and bias of the product before them."""

from __future__ import annotations

import numpy as np

from ferrule.ir import Array, Output
from ferrule.ir.types import FLOAT32, FLOAT64
from ferrule.ops.products import MatMul
from ferrule.ops.sources import Constant
from ferrule.ops.windows import Conv, ConvTranspose
from ferrule.passes.queries import function_of, is_moderate, stored, tolerates_rounding, used_once
from ferrule.rewrite import Declined, anything, constant, either, of, rule

# Copying more weights than this costs more than one multiplication in the product's epilogue.
_FEW_WEIGHTS = 1 << 16

_PRODUCT = (
    either(*(of(kind, anything("x"), constant("weights")) for kind in (Conv, ConvTranspose, MatMul)))
    .named("product")
    .where(lambda value: value.dtype in (FLOAT32, FLOAT64) and used_once(value))
)
_BIASED = (_PRODUCT + constant("bias")).where(used_once)
_SCALED = either(_PRODUCT, _BIASED)


def _per_channel(values: Output, product: Output) -> Array | None:
    """A constant as a vector with one entry, or one for each channel, if it varies in no other way."""
    axis = product.rank - 1 if isinstance(product.op, MatMul) else 1
    shape = (1,) * (product.rank - values.rank) + values.shape
    if len(shape) > product.rank or shape[axis] not in (1, product.shape[axis]):
        return None
    return stored(values).ravel() if all(size == 1 for other, size in enumerate(shape) if other != axis) else None


def _may_regroup(root: Output, weights: Output) -> bool:
    """Sums of round numbers are exact, and a model may count on that. Trained weights promise no such thing."""
    return bool(np.mod(stored(weights).flat[:256], 2.0**-8).any()) or tolerates_rounding(root)


def _along_output_channels(factors: Array, product: Output, weights: Array) -> Array:
    op = product.op
    if isinstance(op, MatMul) or factors.size == 1:
        return factors
    window = (1,) * (weights.ndim - 2)
    if isinstance(op, ConvTranspose):
        return np.repeat(factors.reshape(op.groups, -1), len(weights) // op.groups, 0).reshape(
            -1, weights.shape[1], *window
        )
    return factors.reshape(-1, 1, *window)


@rule(either(_SCALED * constant("scale"), _SCALED / constant("scale")))
def fold_scale_into_weights(
    root: Output, product: Output, x: Output, weights: Output, scale: Output, bias: Output | None = None
) -> Output | Declined:
    old, factors = stored(weights), _per_channel(scale, product)
    if factors is None or not old.size or (bias is not None and _per_channel(bias, product) is None):
        return Declined("the scale or the bias varies along an axis other than channels")
    if isinstance(product.op, MatMul) and factors.size == 1 and old.size > _FEW_WEIGHTS:
        return Declined("one factor is not worth a copy of the weights")
    with np.errstate(all="ignore"):
        factors = 1 / factors if function_of(root) == "divide" else factors
        spread = _along_output_channels(factors, product, old)
        new = old * spread
        if not is_moderate(factors, zero=True) or not np.isfinite(new).all():
            return Declined("the scaled weights would be extreme")
        if np.count_nonzero(new) != np.count_nonzero(old) and ((new == 0) & (old != 0) & (spread != 0)).any():
            return Declined("some scaled weights would vanish")
        if not _may_regroup(root, weights):
            return Declined("the sums may be exact, and a later op may round them")
    result = product.op(x, Constant(new)())
    return result if bias is None else result + root.op(bias, scale)


@rule(_BIASED + constant("shift"))
def merge_biases(root: Output, product: Output, weights: Output, bias: Output, shift: Output) -> Output | Declined:
    if _per_channel(bias, product) is None or _per_channel(shift, product) is None:
        return Declined("a bias varies along an axis other than channels")
    if not (is_moderate(stored(bias), zero=True) and is_moderate(stored(shift), zero=True)):
        return Declined("a bias is extreme")
    return product + (bias + shift) if _may_regroup(root, weights) else Declined("a later op may round the sums")


RULES = (fold_scale_into_weights, merge_biases)
