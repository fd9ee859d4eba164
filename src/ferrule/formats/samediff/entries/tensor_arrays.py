"""Tensor arrays, as lists on the host.

ND4J changes a list in place through its handle, and orders the changes by a dummy value, the flow. Here the flow is the
list itself, with None where nothing has been written, and each change gives a new one. The handle carries nothing.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import numpy as np

from ferrule import ops
from ferrule.errors import FerruleError, IndexRangeError, LimitError, RunError, UnsupportedError
from ferrule.formats.samediff.arrays import DTYPES
from ferrule.formats.samediff.entries.registry import ENTRIES, nd4j_op, stated_type
from ferrule.formats.samediff.records import Arguments
from ferrule.ir import Array, Node, OpaqueType, Output, TensorType, Type
from ferrule.ir.types import BOOL, INT64, type_of
from ferrule.ops.opaque import Host

MAX_ITEMS = 1 << 24
FLOW = OpaqueType("sequence")


def _indices(array: Array) -> list[int]:
    numbers = [int(number) for number in array.flat]
    if max(numbers, default=0) > MAX_ITEMS:
        raise LimitError(f"a tensor array would have {max(numbers):,} items, and the limit is {MAX_ITEMS:,}")
    if min(numbers, default=0) < 0:
        raise IndexRangeError(f"got index {min(numbers)}, but those of a tensor array count from 0")
    return numbers


def _written(items: list[Any], places: Sequence[int], values: Sequence[Array]) -> list[Any]:
    result = [*items, *[None] * (max(places, default=0) + 1 - len(items))] if places else items
    for place, value in zip(places, values, strict=True):
        result[place] = np.asarray(value)
    return result


def _item(items: list[Any], place: int) -> Array:
    if place >= len(items) or items[place] is None:
        raise IndexRangeError(f"item {place} of a tensor array of {len(items)} is read, but was never written")
    return items[place]


def _gathered(number: int, indices: Array, items: list[Any]) -> Array:
    chosen = [_item(items, place) for place in _indices(indices)]
    return np.stack(chosen) if chosen else np.empty(0, DTYPES.get(number, np.float32))


def _split(x: Array, lengths: Array, items: list[Any]) -> list[Any]:
    sizes = _indices(lengths)
    if sum(sizes) != len(x):
        raise RunError(f"the lengths {sizes[:8]} do not make up the {len(x)} rows")
    return _written(items, range(len(sizes)), np.split(x, np.cumsum(sizes)[:-1])[: len(sizes)])


# Each takes the DType number of its result and the inputs after the handle, and has this many inputs.
_FUNCTIONS: dict[str, tuple[Callable[..., Any], int]] = {
    "write_list": (lambda _, index, value, items: _written(items, _indices(index), [value]), 4),
    "scatter_list": (lambda _, indices, x, items: _written(items, _indices(indices), x), 4),
    "split_list": (lambda _, *inputs: _split(*inputs), 4),
    "read_list": (lambda _, index, items: _item(items, *_indices(index)), 3),
    "gather_list": (_gathered, 3),
    "size_list": (lambda _, items: np.array(len(items), np.int64), 2),
}
GIVE_FLOWS = frozenset({"create_list", "write_list", "scatter_list", "split_list"})


def run_list_operation(name: str, number: int, *values: Any) -> tuple[Any, ...]:
    """Saved graphs refer to this function by name."""
    try:
        if name == "create_list":
            return np.array(False), [None] * _indices(values[0])[0]
        if not isinstance(values[-1], list):
            raise RunError("its last input must be the flow of a tensor array")
        return (_FUNCTIONS[name][0](number, *values[1:]),)
    except FerruleError:
        raise
    except (ArithmeticError, AttributeError, LookupError, TypeError, ValueError) as error:
        found = ", ".join(str(type_of(value)) for value in values)
        raise RunError(f"{name} does not apply to its inputs ({found}): {error}") from error


def _on_host(name: str, number: int, inputs: Sequence[Output], *types: Type) -> list[Output]:
    return Node(Host(types, name, partial(run_list_operation, name, number)), inputs).outputs


@nd4j_op("create_list")
def create(arguments: Arguments, size: Output | None = None) -> list[Output]:
    return _on_host("create_list", 0, [ops.constant(0, INT64) if size is None else size], TensorType(BOOL, ()), FLOW)


def _use(name: str, arguments: Arguments, *inputs: Output) -> list[Output]:
    if len(inputs) != _FUNCTIONS[name][1]:
        raise UnsupportedError(
            f"it has {len(inputs)} inputs, and only the form with {_FUNCTIONS[name][1]}, the last a flow, is supported"
        )
    result: Type = FLOW if name in GIVE_FLOWS else OpaqueType("tensor", stated_type(arguments))
    return _on_host(name, arguments.types[0], inputs, TensorType(INT64, ()) if name == "size_list" else result)


ENTRIES.update({name: partial(_use, name) for name in _FUNCTIONS})
