"""Questions that several passes ask of a graph."""

from __future__ import annotations

from weakref import WeakSet

import ml_dtypes
import numpy as np

from ferrule.ir import Array, DType, Node, Output
from ferrule.ir.types import is_float
from ferrule.ops.elementwise import Cast, Elementwise
from ferrule.ops.indexing import Gather
from ferrule.ops.known import constant_scalar
from ferrule.ops.layers import Attention, Gelu, Normalize, Softmax
from ferrule.ops.movement import Broadcast, Concat, Reshape, Slice, Transpose
from ferrule.ops.products import MatMul
from ferrule.ops.reduction import Reduce
from ferrule.ops.sources import Constant, Iota
from ferrule.ops.windows import Conv, ConvTranspose, Pool

VIEWS = (Reshape, Transpose, Slice, Broadcast)
_LONGEST_COUNT = 1 << 20


def function_of(value: Output) -> str | None:
    """The name of the elementwise function that gives `value`, if one does."""
    op = value.node.op
    return op.function if isinstance(op, Elementwise) else None


def source_of(value: Output) -> Output:
    return value.node.sources[0]


def used_once(value: Output) -> bool:
    return len(value.consumers) == 1


def stored(value: Output) -> Array:
    """The array of a value that is known to be a constant."""
    assert isinstance(value.op, Constant)
    return value.op.value


def compact(value: Output) -> Array | None:
    """The elements of a constant, or of a fixed count or a broadcast, which stay unfolded. Nothing is repeated."""
    op = value.node.op
    if isinstance(op, Constant):
        return op.value
    if isinstance(op, Iota):
        return op.evaluate() if isinstance(op.count, int) and op.count <= _LONGEST_COUNT else None
    if isinstance(op, Broadcast) or (isinstance(op, Reshape) and isinstance(source_of(value).op, Iota)):
        array = None if op.symbols else compact(source_of(value))
        return array if array is None or isinstance(op, Broadcast) else op.evaluate(array)
    return None


def uniform(value: Output) -> float | None:
    """The number that fills a constant."""
    if not isinstance(value.op, Constant) or not (array := value.op.value).size or array.dtype == object:
        return None
    first = array.flat[0]
    return np.asarray(first).item() if array.size == 1 or (first == array.flat[-1] and (array == first).all()) else None


def is_moderate(numbers: Array | float, zero: bool = False) -> bool:
    """Whether these are far enough from zero and infinity that regrouping them keeps ordinary numbers in range."""
    sizes = np.abs(np.asarray(numbers, np.float64))
    return bool(((sizes <= 2.0**20) & (zero | (sizes >= 2.0**-40))).all())


def is_close(found: float, wanted: float, dtype: DType, tolerance: float) -> bool:
    """Whether a constant is `wanted`, to within `tolerance` or as nearly as a short float can be."""
    return abs(found - wanted) <= abs(wanted) * max(tolerance, float(ml_dtypes.finfo(dtype).eps))


def scalar_factor(value: Output) -> tuple[Output, float] | None:
    """`x` and `c`, if `value` is `x * c` or `x / (1 / c)` for a moderate number and has the shape of `x`."""
    function = function_of(value)
    if function not in ("multiply", "divide") or not is_float(value.dtype):
        return None
    left, right = value.node.sources
    for x, other in [(left, right), (right, left)][: 1 + (function == "multiply")]:
        if (number := constant_scalar(other)) is not None and is_moderate(number) and x.shape == value.shape:
            return x, number if function == "multiply" else 1 / number
    return None


_ROUNDING_ALREADY = (MatMul, Conv, ConvTranspose, Softmax, Normalize, Attention, Gelu)
_SMOOTH = {"exp", "tanh", "sigmoid", "erf"}
_CONTINUOUS = {"add", "subtract", "multiply", "negative", "absolute", "maximum", "minimum", "where"}
_FARTHEST = 500
# Nodes near the start of a search that gave up. Theirs would too, and a long chain would pay for one at each link.
_hopeless: WeakSet[Node] = WeakSet()


def tolerates_rounding(value: Output) -> bool:
    """Whether the last bit of `value` cannot matter: every path from it ends in an op that is inexact anyway.

    Rounding, comparing, casting to integers and functions with an edge or a pole all turn a last bit into a large
    error. So might whoever reads an output of the graph.
    """
    if value.node in _hopeless:
        return False
    seen: dict[Node, None] = {}
    stack = value.consumers
    while stack:
        reader = stack.pop()
        op = reader.node.op
        function = op.function if isinstance(op, Elementwise) else None
        if isinstance(op, _ROUNDING_ALREADY) or function in _SMOOTH:
            continue
        passes_on = (
            function in _CONTINUOUS
            or (function == "divide" and reader.index == 0)
            or isinstance(op, (*VIEWS, Concat, Gather, Reduce, Pool))
            or (isinstance(op, Cast) and is_float(op.dtype) and op.dtype.itemsize >= 4)
        )
        if not passes_on:
            return False
        if len(seen) > _FARTHEST:
            _hopeless.update(list(seen)[: _FARTHEST // 2])
            return False
        if reader.node not in seen:
            seen[reader.node] = None
            stack += reader.node.output().consumers
    return True
