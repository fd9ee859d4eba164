"""Ops that combine the elements along axes."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence

from ferrule import ops
from ferrule.formats.onnx.registry import onnx_op
from ferrule.ir import Output
from ferrule.ir.sizes import larger, product
from ferrule.ir.types import INT64, is_float
from ferrule.ops.builders.arguments import Ints, as_real, widen
from ferrule.ops.builders.reductions import cumulative_product, cumulative_sum
from ferrule.ops.checks import normalize_axes
from ferrule.ops.elementwise import relaxed_cast
from ferrule.ops.known import known_ints

Reduction = Callable[[Output, Ints], Output]


def _sum(x: Output, axes: Ints) -> Output:
    return ops.reduce_sum(x, axes, keep=True)


def _sum_of_squares(x: Output, axes: Ints) -> Output:
    return _sum(x * x, axes)


def _mean(x: Output, axes: Ints) -> Output:
    if is_float(x.dtype):
        return ops.reduce_mean(x, axes, keep=True)
    wide = x if x.dtype.itemsize == 8 else ops.cast(x, INT64)
    return ops.divide(_sum(wide, axes), larger(product(x.shape[axis] for axis in axes), 1))


def _log_sum_exp(x: Output, axes: Ints) -> Output:
    x = as_real(x)
    largest = ops.reduce_max(x, axes, keep=True)
    shift = ops.where(ops.less(abs(largest), math.inf), largest, 0)  # Subtracting an infinity would give NaN.
    return ops.log(_sum(ops.exp(x - shift), axes)) + shift


# Each keeps the reduced axes, and may give a wider type than it was given.
_REDUCTIONS: dict[str, Reduction] = {
    "ReduceSum": _sum,
    "ReduceMean": _mean,
    "ReduceProd": lambda x, axes: ops.reduce_product(x, axes, keep=True),
    "ReduceMax": lambda x, axes: ops.reduce_max(x, axes, keep=True),
    "ReduceMin": lambda x, axes: ops.reduce_min(x, axes, keep=True),
    "ReduceL1": lambda x, axes: _sum(abs(x), axes),
    "ReduceL2": lambda x, axes: ops.sqrt(_sum_of_squares(as_real(x), axes)),
    "ReduceSumSquare": lambda x, axes: _sum_of_squares(widen(x), axes),
    "ReduceLogSum": lambda x, axes: ops.log(_sum(as_real(x), axes)),
    "ReduceLogSumExp": _log_sum_exp,
}


def _register_reduction(name: str, reduction: Reduction) -> None:
    def apply(x: Output, axes: Sequence[int] | None, keep: int) -> Output:
        chosen = normalize_axes(axes, x.rank)
        result = relaxed_cast(reduction(x, chosen), x.dtype)
        return result if keep else ops.squeeze(result, chosen)

    @onnx_op(name)
    def over_attribute(x: Output, *, axes: Ints = (), keepdims: int = 1) -> Output:
        return apply(x, axes or None, keepdims)

    @onnx_op(name, since=13 if name == "ReduceSum" else 18)
    def over_input(
        x: Output, axes: Output | None = None, *, keepdims: int = 1, noop_with_empty_axes: int = 0
    ) -> Output:
        chosen = [] if axes is None or axes.shape == (0,) else known_ints(axes)
        return apply(x, chosen if chosen or noop_with_empty_axes else None, keepdims)


for _name in _REDUCTIONS:
    _register_reduction(_name, _REDUCTIONS[_name])


@onnx_op("ArgMax")
def arg_max(x: Output, *, axis: int = 0, keepdims: int = 1, select_last_index: int = 0) -> Output:
    return ops.arg_max(x, axis, bool(keepdims), bool(select_last_index))


@onnx_op("ArgMin")
def arg_min(x: Output, *, axis: int = 0, keepdims: int = 1, select_last_index: int = 0) -> Output:
    return ops.arg_min(x, axis, bool(keepdims), bool(select_last_index))


onnx_op("CumSum")(cumulative_sum)
onnx_op("CumProd")(cumulative_product)
