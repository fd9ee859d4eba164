"""Pools over windows and over whole images."""

from __future__ import annotations

import math
from collections.abc import Callable

from ferrule import ops
from ferrule.formats.onnx.entries.common.operands import unwrapped
from ferrule.formats.onnx.registry import onnx_op
from ferrule.ir import Output, Shape
from ferrule.ir.sizes import product
from ferrule.ops.builders.arguments import Ints, counted, require_rank, shaped, widen
from ferrule.ops.builders.convolution import window_geometry
from ferrule.ops.builders.pooling import average_pool, max_pool, pool_geometries, pool_windows
from ferrule.ops.checks import require
from ferrule.ops.elementwise import relaxed_cast
from ferrule.ops.known import known_sizes


def lp_norm(x: Output, p: float, total: Callable[[Output], Output]) -> Output:
    """The p-norm of the elements that `total` sums."""
    require(p > 0, f"p must be positive, but is {p}")
    if p == 2:
        return ops.sqrt(total(x * x))
    return total(abs(x)) if p == 1 else total(abs(x) ** p) ** (1 / p)


@onnx_op("LpPool")
def lp_pool(
    x: Output,
    *,
    kernel_shape: Ints,
    auto_pad: str = "NOTSET",
    ceil_mode: int = 0,
    dilations: Ints = (),
    p: float = 2,
    pads: Ints = (),
    strides: Ints = (),
) -> Output:
    _, geometry = pool_geometries(x, kernel_shape, auto_pad, strides, dilations, pads, ceil_mode)
    return relaxed_cast(lp_norm(widen(x), p, lambda terms: pool_windows("add", terms, geometry)), x.dtype)


def spatial_axes(x: Output) -> range:
    require_rank(x, "the input", 2, math.inf)
    return range(2, x.rank)


@onnx_op("GlobalAveragePool")
def global_average_pool(x: Output) -> Output:
    return ops.reduce_mean(x, spatial_axes(x), keep=True)


@onnx_op("GlobalMaxPool")
def global_max_pool(x: Output) -> Output:
    return ops.reduce_max(x, spatial_axes(x), keep=True)


@onnx_op("GlobalLpPool")
def global_lp_pool(x: Output, *, p: float = 2) -> Output:
    return relaxed_cast(lp_norm(widen(x), p, lambda terms: ops.reduce_sum(terms, spatial_axes(x), keep=True)), x.dtype)


@onnx_op("MaxUnpool")
def max_unpool(
    x: Output,
    indices: Output,
    output_shape: Output | None = None,
    *,
    kernel_shape: Ints,
    pads: Ints = (),
    strides: Ints = (),
) -> Output:
    geometry = window_geometry(x, kernel_shape, "NOTSET", strides, (), pads)
    axes = zip(x.shape[2:], geometry.strides, geometry.window, geometry.before, geometry.after, strict=True)
    shape: Shape = (*x.shape[:2], *((n - 1) * stride + k - low - high for n, stride, k, low, high in axes))
    if output_shape is not None:
        shape = counted("output_shape", known_sizes(output_shape), x.rank)
    places = unwrapped(shaped(indices, x.shape, "the indices"), product(shape))
    flat = ops.scatter(ops.full([product(shape)], 0, x.dtype), [places], x)
    return ops.reshape(flat, shape)


onnx_op("MaxPool")(max_pool)
onnx_op("AveragePool")(average_pool)
