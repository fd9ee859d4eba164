"""Random tensors. They follow the distributions that ONNX names, and not any other engine's sequence of numbers."""

from __future__ import annotations

from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np

from ferrule import ops
from ferrule.formats.onnx.element_types import dtype_of
from ferrule.formats.onnx.registry import onnx_op
from ferrule.ir import DType, OpaqueType, Output, Shape
from ferrule.ir.types import FLOAT32, FLOAT64, INT32
from ferrule.ops.builders.arguments import require_rank
from ferrule.ops.checks import require_natural
from ferrule.ops.dynamic import when_known
from ferrule.ops.elementwise import at_least_float32
from ferrule.ops.random import Seed, normal, random_key, uniform


def _uniform(shape: Shape, dtype: DType, low: float, high: float, seed: Seed) -> Output:
    require_natural(shape, "the result")
    result = ops.cast(uniform(shape, FLOAT64 if dtype == FLOAT64 else FLOAT32, seed) * (high - low) + low, dtype)
    if high <= low:
        return result
    # Rounding could otherwise reach the end that is left out.
    with np.errstate(over="ignore"):
        return ops.minimum(result, np.nextafter(dtype.type(high), dtype.type(low)))


def _normal(shape: Shape, dtype: DType, mean: float, scale: float, seed: Seed) -> Output:
    require_natural(shape, "the result")
    return ops.cast(normal(shape, FLOAT64 if dtype == FLOAT64 else FLOAT32, seed) * scale + mean, dtype)


def _bernoulli(x: Output, key: Output, dtype: int | None) -> Output:
    chance = at_least_float32(x)
    return ops.cast(
        ops.less(uniform(x.shape, chance.dtype, key), chance), x.dtype if dtype is None else dtype_of(dtype)
    )


def _multinomial(x: Output, key: Output, dtype: int, count: int) -> Output:
    require_rank(x, "the input", 2)
    logits = ops.cast(x, FLOAT64)
    totals = ops.cumulative("add", ops.exp(logits - ops.reduce_max(logits, 1, keep=True)), 1)
    points = uniform((x.shape[0], count), FLOAT64, key) * totals[:, -1:]
    passed = ops.less_equal(totals[:, None, :-1], points[:, :, None])
    return ops.cast(ops.reduce_sum(ops.cast(passed, INT32), 2), dtype_of(dtype))


def _like(x: Output, key: Output, draw: Callable[..., Output], dtype: int | None, *parameters: float) -> Output:
    return draw(x.shape, x.dtype if dtype is None else dtype_of(dtype), *parameters, key)


def _expand(draw: Callable[..., Output], options: tuple[Any, ...], x: Output, key: Output) -> list[Output]:
    return [draw(x, key, *options)]


def _drawn_for(x: Output, seed: float | None, draw: Callable[..., Output], *options: Any) -> list[Output]:
    """The key is made now, even if the rest must wait for the type of `x`: each new key restarts a seed's sequence."""
    return when_known("Random", partial(_expand, draw, options), [x, random_key(seed)], [OpaqueType("tensor")], [])


@onnx_op("RandomUniform")
def random_uniform(
    *, shape: tuple[int, ...], dtype: int = 1, low: float = 0.0, high: float = 1.0, seed: float | None = None
) -> Output:
    return _uniform(shape, dtype_of(dtype), low, high, seed)


@onnx_op("RandomUniformLike")
def random_uniform_like(
    x: Output, *, dtype: int | None = None, low: float = 0.0, high: float = 1.0, seed: float | None = None
) -> list[Output]:
    return _drawn_for(x, seed, _like, _uniform, dtype, low, high)


@onnx_op("RandomNormal")
def random_normal(
    *, shape: tuple[int, ...], dtype: int = 1, mean: float = 0.0, scale: float = 1.0, seed: float | None = None
) -> Output:
    return _normal(shape, dtype_of(dtype), mean, scale, seed)


@onnx_op("RandomNormalLike")
def random_normal_like(
    x: Output, *, dtype: int | None = None, mean: float = 0.0, scale: float = 1.0, seed: float | None = None
) -> list[Output]:
    return _drawn_for(x, seed, _like, _normal, dtype, mean, scale)


@onnx_op("Bernoulli", since=15)
def bernoulli(x: Output, *, dtype: int | None = None, seed: float | None = None) -> list[Output]:
    return _drawn_for(x, seed, _bernoulli, dtype)


@onnx_op("Multinomial", since=7)
def multinomial(x: Output, *, dtype: int = 6, sample_size: int = 1, seed: float | None = None) -> list[Output]:
    require_natural([sample_size], "the result")
    return _drawn_for(x, seed, _multinomial, dtype, sample_size)
