"""Ops that make a tensor from attributes, sizes or a few numbers."""

from __future__ import annotations

from typing import Any

import numpy as np

from ferrule import ops
from ferrule.errors import ModelError
from ferrule.formats.onnx.element_types import dtype_of
from ferrule.formats.onnx.registry import onnx_op
from ferrule.ir import Array, Output
from ferrule.ir.sizes import product
from ferrule.ir.types import FLOAT32, INT64, STRING
from ferrule.ops.builders.arguments import require_rank, scalar
from ferrule.ops.builders.sources import arange
from ferrule.ops.known import known_sizes
from ferrule.ops.movement import positions
from ferrule.ops.sources import size_tensor


@onnx_op("Constant")
def constant(
    *,
    value: Array | None = None,
    sparse_value: Array | None = None,
    value_float: float | None = None,
    value_floats: tuple[float, ...] | None = None,
    value_int: int | None = None,
    value_ints: tuple[int, ...] | None = None,
    value_string: str | None = None,
    value_strings: tuple[str, ...] | None = None,
) -> Output:
    forms: list[tuple[Any, Any]] = [
        *((content, None) for content in (value, sparse_value)),
        *((content, FLOAT32) for content in (value_float, value_floats)),
        *((content, INT64) for content in (value_int, value_ints)),
        *((content, STRING) for content in (value_string, value_strings)),
    ]
    arrays = [np.asarray(content, dtype) for content, dtype in forms if content is not None]
    if len(arrays) != 1:
        raise ModelError(f"a constant needs exactly one value attribute, but has {len(arrays)}")
    return ops.Constant(arrays[0])()


@onnx_op("Identity", "MemcpyFromHost", "MemcpyToHost")
def identity(x: Output) -> Output:
    return x


@onnx_op("ConstantOfShape")
def constant_of_shape(shape: Output, *, value: Array | None = None) -> Output:
    fill = ops.constant(0, FLOAT32) if value is None else scalar(ops.constant(value), "the value")
    return ops.broadcast_to(fill, known_sizes(shape))


@onnx_op("Shape")
def shape(x: Output, *, start: int = 0, end: int | None = None) -> Output:
    return size_tensor(x.shape[start:end])


@onnx_op("Size")
def size(x: Output) -> Output:
    return size_tensor(product(x.shape))


@onnx_op("EyeLike")
def eye_like(x: Output, *, dtype: int | None = None, k: int = 0) -> Output:
    require_rank(x, "the input", 2)
    diagonal = ops.equal(positions(x.shape, 1) - positions(x.shape, 0), k)
    return ops.cast(diagonal, x.dtype if dtype is None else dtype_of(dtype))


@onnx_op("Range")
def range_(start: Output, limit: Output, delta: Output, *, stash_type: int = 1) -> Output:
    return arange(start, limit, delta)
