"""Linear maps that follow one another, regrouped where that saves multiplications.

A map of the channels is a 1x1 convolution or a product with a constant matrix. Two in a row become one. One that
follows an enlargement of the image goes ahead of it, where there are fewer pixels, as in the heads that segment images.
"""

from __future__ import annotations

from functools import reduce

import numpy as np

from ferrule import ops
from ferrule.ir import Array, Output
from ferrule.ir.sizes import hint, product
from ferrule.ir.types import FLOAT32
from ferrule.ops.movement import along_axis, with_size
from ferrule.passes.queries import function_of, is_moderate, source_of, stored, used_once
from ferrule.passes.slicing import axes_above
from ferrule.rewrite import Declined, anything, constant, either, of, rule

# Enough ops for cubic resampling along two axes.
_DEEPEST = 10
# With fewer input channels, resampling more output channels may cost more than the product saves.
_LEAST_CHANNELS = 32


def _mixes_only_channels(value: Output) -> bool:
    op, weights = value.op, value.node.sources[1]
    if isinstance(op, ops.MatMul):
        return weights.rank == 2 and value.dtype == FLOAT32
    assert isinstance(op, ops.Conv)
    is_pointwise = {*weights.shape[2:], *op.strides, op.groups} == {1} and {*op.before, *op.after} == {0}
    return is_pointwise and value.dtype == FLOAT32


def _are_trained(weights: Array) -> bool:
    """Sums of round numbers are exact, and a model may count on that."""
    return weights.size > 0 and is_moderate(weights, zero=True) and bool(np.mod(weights.flat[:256], 2.0**-8).any())


def _channel_axis(value: Output) -> int:
    return 1 if isinstance(value.op, ops.Conv) else value.rank - 1


_MAP = either(*(of(kind, anything("x"), constant("weights")) for kind in (ops.Conv, ops.MatMul)))
_MAP = _MAP.where(_mixes_only_channels)


@rule(_MAP)
def merge_linear_maps(root: Output, x: Output, weights: Output) -> Output | Declined:
    axis, moves, bias = _channel_axis(root), list[tuple[Output, int]](), None
    while isinstance(x.op, ops.Reshape | ops.Transpose) and used_once(x) and (above := axes_above(x, axis)):
        moves.append((x, axis))
        x, axis = source_of(x), above[0]
    if function_of(x) == "add" and used_once(x):
        x, bias = sorted(x.node.sources, key=lambda source: isinstance(source.op, ops.Constant))
    if not isinstance(x.op, ops.Conv | ops.MatMul) or not used_once(x) or axis != _channel_axis(x):
        return Declined("no product comes before it")
    source, first = x.node.sources
    is_conv, middle = isinstance(x.op, ops.Conv), x.shape[axis]
    if not isinstance(first.op, ops.Constant) or getattr(x.op, "groups", 1) != 1 or (not is_conv and first.rank != 2):
        return Declined("the first product is not with one constant matrix")
    if bias is not None and (
        not isinstance(bias.op, ops.Constant)
        or bias.shape[axis - x.rank :][:1] != (middle,)
        or product(bias.shape) != middle
        or bias.rank > x.rank
        or bias.rank < x.rank - axis
    ):
        return Declined("what is added between them is not a bias")
    inner = np.moveaxis(stored(first), 0, -1) if is_conv else stored(first)
    outer = stored(weights).reshape(weights.static_shape[:2]).T if isinstance(root.op, ops.Conv) else stored(weights)
    if inner.size // max(len(outer), 1) * outer.shape[1] >= inner.size + outer.size:
        return Declined("one product would take more multiplications than the two")
    if not (_are_trained(inner) and _are_trained(outer) and (bias is None or is_moderate(stored(bias), zero=True))):
        return Declined("the weights are round or extreme")
    merged = (inner.astype(np.float64) @ outer).astype(FLOAT32)
    result = x.op(source, ops.Constant(np.moveaxis(merged, -1, 0) if is_conv else merged)())
    if bias is not None:
        result += along_axis(ops.constant(stored(bias).ravel().astype(np.float64) @ outer, FLOAT32), axis, x.rank)
    for move, own in reversed(moves):
        is_reshape = isinstance(move.op, ops.Reshape)
        result = ops.reshape(result, with_size(move.shape, own, outer.shape[1])) if is_reshape else move.op(result)
    return result


def _resampled_inputs(value: Output) -> list[int] | None:
    """Which inputs are the image, if the op is linear in them and treats every channel alike."""
    sources, function = value.node.sources, function_of(value)
    images = [n for n, source in enumerate(sources) if source.rank == value.rank and source.shape[1] != 1]
    if isinstance(value.op, ops.Gather):
        return [0] if value.op.axis >= 2 and sources[0].rank == value.rank else None
    is_spatial = all(
        n in images or source.rank < value.rank - 1 or source.shape[1 - value.rank] == 1
        for n, source in enumerate(sources)
    )
    return images if is_spatial and (function, len(images)) in (("add", 2), ("multiply", 1)) else None


def _small_image(value: Output, depth: int = _DEEPEST) -> Output | None:
    """The one image that `value` is resampled from, if it is."""
    if not depth or (images := _resampled_inputs(value)) is None:
        return None
    if isinstance(value.op, ops.Gather):
        return earlier if (earlier := _small_image(source_of(value), depth - 1)) is not None else source_of(value)
    found = _small_image(value.node.sources[images[0]], depth - 1)
    return (
        found
        if found is None or all(_small_image(value.node.sources[n], depth - 1) == found for n in images[1:])
        else None
    )


@rule(of(ops.Conv, anything("x"), constant("weights")).where(_mixes_only_channels))
def mix_channels_before_enlarging(root: Output, x: Output, weights: Output) -> Output | Declined:
    if not used_once(x) or not _are_trained(matrix := stored(weights)):
        return Declined("the large image is needed anyway, or the weights are round")
    parts = x.node.sources if isinstance(x.op, ops.Concat) and x.op.axis == 1 else [x]
    start, terms, rest = 0, [], []
    for part in parts:
        own, start = matrix[:, start : start + hint(part.shape[1])], start + hint(part.shape[1])
        small = _small_image(part) if own.shape[1] >= _LEAST_CHANNELS and used_once(part) else None
        if small is None or 2 * hint(product(small.shape)) > hint(product(part.shape)):
            rest.append((part, own))
            continue
        values = {small: root.op(small, ops.Constant(own)())}

        def rebuilt(value: Output, values: dict[Output, Output] = values) -> Output:
            if value not in values:
                images = _resampled_inputs(value) or ()
                values[value] = value.op(*(rebuilt(y) if n in images else y for n, y in enumerate(value.node.sources)))
            return values[value]

        terms.append(rebuilt(part))
    if not terms or not all(isinstance(part.shape[1], int) for part in parts):
        return Declined("no input is an enlarged image")
    if rest:
        joined = np.concatenate([own for _, own in rest], 1)
        terms.insert(0, root.op(ops.concat([part for part, _ in rest], 1), ops.Constant(joined)()))
    return reduce(ops.add, terms)


RULES = (merge_linear_maps, mix_channels_before_enlarging)
