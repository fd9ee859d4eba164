"""What is known of a value before any run: its elements, as numbers or as symbolic sizes."""

from __future__ import annotations

import math
import operator
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any

import numpy as np

from ferrule.errors import FerruleError
from ferrule.ir import Array, Node, Output, Size, TensorType, Undecided
from ferrule.ir.sizes import Expression, fixed, if_zero, larger, product, same, smaller
from ferrule.ir.types import BOOL, INT32, INT64, STRING
from ferrule.ops.elementwise import Cast, Elementwise
from ferrule.ops.indexing import Gather, Scatter
from ferrule.ops.movement import Broadcast, Concat, Reshape, Slice, Transpose
from ferrule.ops.opaque import Host
from ferrule.ops.reduction import Reduce
from ferrule.ops.sources import Constant, ShapeOf, Sizes, size_tensor

# Tensors up to this many elements may be shapes, axes or pads, so they are worked out as graphs are built.
SMALL = 64


class UnknownValue(Undecided):
    """The elements of `value` are needed, and only a run can tell them."""

    def __init__(self, value: Output) -> None:
        super().__init__(f"the elements of {value!r} are not known yet")
        self.value = value


def _divide(a: Size, b: Size) -> Size:
    """Toward zero, as integer tensors divide."""
    return a // b if (a >= 0) == (b >= 0) else -(-a // b)


_ON_SIZES: dict[str, Callable[..., Any]] = {
    "add": operator.add,
    "subtract": operator.sub,
    "multiply": operator.mul,
    "negative": operator.neg,
    "absolute": lambda a: larger(a, -a),
    "divide": _divide,
    "modulo": operator.mod,
    "remainder": lambda a, b: a - _divide(a, b) * b,
    "maximum": larger,
    "minimum": smaller,
    "equal": same,
    "less": operator.lt,
    "less_equal": operator.le,
    "where": lambda condition, a, b: a if condition else b,
}


def _either(test: Size, then: Size, otherwise: Size) -> Size:
    return if_zero(test, otherwise, then)


def _divide_any(a: Size, b: Size) -> Size:
    def toward_zero(n: Size, d: Size) -> Size:
        return _either(smaller(n, 0), -(-n // d), n // d)

    return _either(smaller(b, 0), toward_zero(-a, -b), toward_zero(a, b)) if b != 0 else _divide(a, b)


# The same without a question about any size. Truth is 0 or 1. Saved graphs are spared these longer forms.
_ON_ANY_SIZES: dict[str, Callable[..., Any]] = _ON_SIZES | {
    "divide": _divide_any,
    "remainder": lambda a, b: a - _divide_any(a, b) * b,
    "sign": lambda a: larger(smaller(a, 1), -1),
    "equal": lambda a, b: if_zero(a - b, 1, 0),
    "less": lambda a, b: if_zero(larger(b - a, 0), 0, 1),
    "less_equal": lambda a, b: if_zero(larger(a - b, 0), 1, 0),
    "where": _either,
}
_ON_TRUTHS: dict[str, Callable[..., Any]] = {
    "bitwise_not": lambda a: 1 - a,
    "bitwise_and": smaller,
    "bitwise_or": larger,
}

_read: ContextVar[Mapping[Output, Array] | None] = ContextVar("read", default=None)


@contextmanager
def reading(elements: Mapping[Output, Array]) -> Iterator[None]:
    """For the compiler: in this block these integer tensors are known, as the symbols that a run reads from them."""
    token = _read.set(elements)
    try:
        yield
    finally:
        _read.reset(token)


def _functions(node: Node) -> Mapping[str, Callable[..., Any]]:
    if _read.get() is None:
        return _ON_SIZES
    return _ON_ANY_SIZES | _ON_TRUTHS if node.output().dtype == BOOL else _ON_ANY_SIZES


def follows_sizes(node: Node) -> bool:
    """Whether the algebra can follow this node, if it can follow the small integer tensors that it reads."""
    op, values = node.op, (*node.sources, *node.outputs)
    if op.opaque or not all(is_small(value) and value.dtype in (INT32, INT64, BOOL) for value in values):
        return False
    if isinstance(op, Gather | Scatter):
        return all(map(is_settled, node.sources[1 if isinstance(op, Gather) else 2 :])) and (
            getattr(op, "combine", "replace") == "replace"
        )
    if isinstance(op, Elementwise | Reduce):
        return (op.function if isinstance(op, Elementwise) else op.combine) in _functions(node)
    return isinstance(op, Reshape | Transpose | Broadcast | Slice | Concat | Cast) and not op.symbols


def _is_symbolic(value: Output, array: Array) -> bool:
    return array.dtype == object and value.type.dtype != STRING


def _on_sizes(node: Node, arrays: list[Array]) -> Array | None:
    """Apply an op to object arrays of sizes, if the algebra can follow it."""
    op = node.op
    if isinstance(op, Gather | Scatter):
        first = 1 if isinstance(op, Gather) else 2
        if any(array.dtype == object for array in arrays[first:]) or getattr(op, "combine", "replace") != "replace":
            return None
        return op.evaluate(*(array.astype(object) for array in arrays[:first]), *arrays[first:])
    arrays = [(array.astype(INT64) if array.dtype == BOOL else array).astype(object) for array in arrays]
    if isinstance(op, Reshape | Transpose | Broadcast | Slice | Concat):
        return op.evaluate(*arrays)
    if isinstance(op, Cast) and op.dtype in (INT32, INT64):
        return arrays[0]
    if isinstance(op, Cast) and op.dtype == BOOL and _read.get() is not None:
        return np.asarray(np.frompyfunc(lambda size: if_zero(size, 0, 1), 1, 1)(arrays[0]), object)
    if isinstance(op, Elementwise) and (function := _functions(node).get(op.function)):
        return np.asarray(np.frompyfunc(function, len(arrays), 1)(*arrays), object)
    if isinstance(op, Reduce) and op.combine in _ON_SIZES and arrays[0].size:
        for axis in op.axes:
            arrays[0] = np.frompyfunc(_ON_SIZES[op.combine], 2, 1).reduce(arrays[0], axis, keepdims=True)
        return arrays[0]
    return None


def _compute(node: Node, arrays: list[Array]) -> list[Array] | None:
    op = node.op
    if isinstance(op, Sizes):
        result = np.array(op.values, object).reshape(op.layout)
    elif isinstance(op, ShapeOf):
        result = np.array(node.sources[0].shape, object)
    elif any(map(_is_symbolic, node.sources, arrays)):
        try:
            if (followed := _on_sizes(node, arrays)) is None:
                return None
        except (Undecided, ZeroDivisionError):
            return None
        result = followed
    else:
        results = op.evaluate(*arrays)
        plain = list(results) if isinstance(results, tuple) else [results]
        return plain if all(isinstance(array, np.ndarray) for array in plain) else None
    return [result if any(isinstance(size, Expression) for size in result.flat) else result.astype(node.output().dtype)]


def _can_compute(node: Node) -> bool:
    op = node.op
    return op.pure and (not op.opaque or isinstance(op, Host)) and (isinstance(op, Sizes) or not op.symbols)


def known(value: Output) -> Array | None:
    """The elements of `value` if no run is needed to tell them. An object array may hold symbolic sizes."""
    if isinstance(value.op, Constant):
        return value.op.value
    if value in (read := _read.get() or {}):
        return read[value]
    found: dict[Node, list[Array]] = {}
    stack = [value.node]
    while stack:
        node = stack[-1]
        if not _can_compute(node):
            return None
        sources = [] if isinstance(node.op, ShapeOf) else node.sources
        if waiting := [source.node for source in sources if source.node not in found and source not in read]:
            stack += waiting
            continue
        if stack.pop() in found:
            continue
        try:
            results = _compute(node, [read[s] if s in read else found[s.node][s.index] for s in sources])
        except FerruleError as error:
            raise type(error)(f"{node}: {error}") from None
        if results is None:
            return None
        found[node] = results
    return found[value.node][value.index]


def known_sizes(value: Output) -> list[Size]:
    """The elements of an integer tensor as sizes, flattened. Raises `UnknownValue` if only a run can tell."""
    array = known(value)
    if array is None:
        raise UnknownValue(value)
    return [size if isinstance(size, Expression) else int(size) for size in array.flat]


def known_ints(value: Output) -> list[int]:
    """For elements that must be plain numbers, such as axes. Each new value costs a compilation."""
    return [fixed(size) for size in known_sizes(value)]


def known_array(value: Output) -> Array:
    """The elements as plain numbers of any type. Each new value costs a compilation."""
    array = known(value)
    if array is None:
        raise UnknownValue(value)
    if _is_symbolic(value, array):
        return np.array([fixed(size) for size in array.flat], value.dtype).reshape(array.shape)
    return array


def is_small(value: Output) -> bool:
    type = value.type
    return (
        isinstance(type, TensorType)
        and not any(isinstance(size, Expression) for size in type.shape)
        and (product(type.shape) <= SMALL)
    )


def from_elements(array: Array, like: Output) -> Output:
    """A source node for what `known(like)` returned."""
    if not _is_symbolic(like, array):
        return Constant(array)()
    sizes = size_tensor(array)
    return sizes if like.dtype == INT64 else Cast(like.dtype)(sizes)


def is_settled(value: Output) -> bool:
    """Whether `value` is a constant or a tensor of sizes, as `settle` leaves them."""
    op = value.op
    return isinstance(op, Constant | Sizes) or (isinstance(op, Cast) and isinstance(value.node.sources[0].op, Sizes))


def settle(value: Output) -> Output:
    """A small tensor as a constant or as sizes if it is known, else `value` itself."""
    if isinstance(value.op, Constant | Sizes) or not is_small(value) or (array := known(value)) is None:
        return value
    return from_elements(array, value)


def constant_scalar(value: Output) -> float | None:
    """The number in a constant of one element."""
    if isinstance(value.op, Constant) and math.prod(value.op.value.shape) == 1 and value.dtype != STRING:
        return value.op.value.item()
    return None
