"""Sequences and optionals. A sequence whose items are all in the graph never exists at run time."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np

from ferrule.errors import IndexRangeError, RunError
from ferrule.formats.onnx.element_types import dtype_of
from ferrule.formats.onnx.entries.control import repeat
from ferrule.formats.onnx.importer import Body
from ferrule.formats.onnx.records import Declared
from ferrule.formats.onnx.registry import onnx_op
from ferrule.ir import Array, OpaqueType, Output, Size, TensorType, Undecided
from ferrule.ir.sizes import hint
from ferrule.ir.types import BOOL, INT64
from ferrule.ops.checks import normalize_axis, require
from ferrule.ops.host_ops import on_host
from ferrule.ops.known import known, known_sizes
from ferrule.ops.movement import concat, split, squeeze, stack
from ferrule.ops.opaque import Deferred, Host
from ferrule.ops.sources import constant

# A longer sequence is left to the host, since each item costs nodes of its own.
MAX_ITEMS_IN_GRAPH = 256
SEQUENCE, TENSOR = OpaqueType("sequence"), OpaqueType("tensor")


def _as_list(*items: Array) -> list[Array]:
    require(len({item.dtype for item in items}) < 2, "the items of a sequence must have one element type")
    return list(items)


def _checked(sequence: Any) -> list[Any]:
    require(isinstance(sequence, list), "its input must be a sequence")
    return sequence


def _items(sequence: Output) -> list[Output] | None:
    """The values that the sequence was built from, if the graph shows them."""
    if isinstance(sequence.op, Deferred):
        raise Undecided("the sequence may turn out to be built in the graph")
    require(isinstance(sequence.type, OpaqueType), f"its input must be a sequence, but is {sequence.type}")
    is_built = isinstance(sequence.op, Host) and sequence.op.label == "SequenceConstruct"
    return list(sequence.node.sources) if is_built else None


def _is_fixed(position: Output | None) -> bool:
    return position is None or ((elements := known(position)) is not None and elements.dtype != object)


def _place(position: Any, count: int, spare: int = 0) -> int:
    """A position counted from the front. By default it is the last, of which an insertion has one `spare`."""
    index = count + spare - 1 if position is None else int(position.item())
    if not -count <= index < count + spare:
        raise IndexRangeError(f"got position {index}, but the sequence has {count} items")
    return index + count if index < 0 else index


@onnx_op("SequenceConstruct", since=11)
def sequence_of(*items: Output) -> Output:
    return on_host("SequenceConstruct", _as_list, items, SEQUENCE)[0]


@onnx_op("SequenceEmpty", since=11)
def sequence_empty(*, dtype: int = 1) -> Output:
    dtype_of(dtype)
    return sequence_of()


def _length(sequence: Any) -> Array:
    return np.array(len(_checked(sequence)), np.int64)


@onnx_op("SequenceLength", since=11)
def sequence_length(sequence: Output) -> Output:
    if (items := _items(sequence)) is not None:
        return constant(len(items), INT64)
    return on_host("SequenceLength", _length, [sequence], TensorType(INT64, ()))[0]


def _at(sequence: Any, position: Any) -> Any:
    return _checked(sequence)[_place(position, len(sequence))]


@onnx_op("SequenceAt", since=11)
def sequence_at(sequence: Output, position: Output) -> Output:
    if (items := _items(sequence)) is not None and _is_fixed(position):
        return _at(items, known(position))
    return on_host("SequenceAt", _at, [sequence, position], TENSOR)[0]


def _given(value: Output | None) -> list[Output]:
    return [] if value is None else [value]


def _inserted(sequence: Any, item: Any, position: Any = None) -> list[Any]:
    index = _place(position, len(_checked(sequence)), spare=1)
    require(not sequence or sequence[0].dtype == item.dtype, "the items of a sequence must have one element type")
    return [*sequence[:index], item, *sequence[index:]]


@onnx_op("SequenceInsert", since=11)
def sequence_insert(sequence: Output, item: Output, position: Output | None = None) -> Output:
    if (items := _items(sequence)) is not None and _is_fixed(position) and len(items) < MAX_ITEMS_IN_GRAPH:
        return sequence_of(*_inserted(items, item, None if position is None else known(position)))
    return on_host("SequenceInsert", _inserted, [sequence, item, *_given(position)], SEQUENCE)[0]


def _erased(sequence: Any, position: Any = None) -> list[Any]:
    index = _place(position, len(_checked(sequence)))
    return [*sequence[:index], *sequence[index + 1 :]]


@onnx_op("SequenceErase", since=11)
def sequence_erase(sequence: Output, position: Output | None = None) -> Output:
    if (items := _items(sequence)) is not None and _is_fixed(position):
        return sequence_of(*_erased(items, None if position is None else known(position)))
    return on_host("SequenceErase", _erased, [sequence, *_given(position)], SEQUENCE)[0]


def _concatenated(sequence: Any, *, axis: int, new_axis: bool) -> Array:
    require(len(_checked(sequence)) > 0, "there is nothing to concatenate")
    return np.stack(sequence, axis) if new_axis else np.concatenate(sequence, axis)


@onnx_op("ConcatFromSequence", since=11)
def concat_from_sequence(sequence: Output, *, axis: int, new_axis: int = 0) -> Output:
    if (items := _items(sequence)) is not None:
        return stack(items, axis) if new_axis else concat(items, axis)
    return on_host("ConcatFromSequence", _concatenated, [sequence], TENSOR, axis=axis, new_axis=new_axis)[0]


def _chunks(total: int, size: int) -> list[int]:
    require(size > 0, f"it cannot split into parts of size {size}")
    return [min(size, total - start) for start in range(0, total, size)]


def _split(x: Array, parts: Array | None = None, *, axis: int, keep: bool) -> list[Array]:
    total = x.shape[axis]
    sizes = parts.tolist() if parts is not None and parts.ndim else _chunks(total, 1 if parts is None else int(parts))
    require(min(sizes, default=0) >= 0 and sum(sizes) == total, f"the parts {sizes} do not make up an axis of {total}")
    pieces = np.split(x, np.cumsum(sizes)[:-1], axis) if sizes else []
    return pieces if keep else [piece.squeeze(axis) for piece in pieces]


def _part_sizes(total: Size, parts: Output | None) -> Sequence[Size] | None:
    """None if the number of parts is large, or may change from run to run."""
    if parts is not None and known(parts) is None:
        return None
    sizes = [1] if parts is None else known_sizes(parts)
    if parts is not None and parts.rank:
        return sizes
    hint(total), hint(sizes[0])  # These may still turn into numbers when the model is compiled.
    if isinstance(total, int) and isinstance(sizes[0], int) and total <= MAX_ITEMS_IN_GRAPH * max(sizes[0], 1):
        return _chunks(total, sizes[0])
    return None


@onnx_op("SplitToSequence", since=11)
def split_to_sequence(x: Output, parts: Output | None = None, *, axis: int = 0, keepdims: int = 1) -> Output:
    axis, keep = normalize_axis(axis, x.rank), bool(keepdims) or parts is not None
    if (sizes := _part_sizes(x.shape[axis], parts)) is None:
        return on_host("SplitToSequence", _split, [x, *_given(parts)], SEQUENCE, axis=axis, keep=keep)[0]
    return sequence_of(*(piece if keep else squeeze(piece, axis) for piece in split(x, axis, sizes)))


def _common_length(first: Any, *others: Any) -> Array:
    lengths = {len(_checked(first)), *(len(other) for other in others if isinstance(other, list))}
    require(len(lengths) == 1, f"its sequences differ in length: {sorted(lengths)}")
    return _length(first)


def _item_or_tensor(value: Any, position: Array) -> Any:
    return value[position.item()] if isinstance(value, list) else value


def _map_step(
    body: Body, trip: Output, going: Output, carried: Sequence[Output], given: Sequence[Output]
) -> Sequence[Output]:
    results = body(*(on_host("SequenceAt", _item_or_tensor, [value, trip], TENSOR)[0] for value in given))
    return [going, *map(sequence_insert, carried, results)]


@onnx_op("SequenceMap", since=17)
def sequence_map(sequence: Output, *others: Output, body: Body) -> Sequence[Output]:
    trips = on_host("SequenceMap", _common_length, [sequence, *others], TensorType(INT64, ()))[0]
    return repeat(_map_step, body, trips, [sequence_of() for _ in body.graph.outputs], [sequence, *others])


def _nothing() -> None:
    return None


@onnx_op("Optional", since=15)
def optional(content: Output | None = None, *, type: Declared | None = None) -> Output:
    return on_host("Optional", _nothing, [], OpaqueType("optional"))[0] if content is None else content


def _may_be_empty(value: Output) -> bool:
    return isinstance(value.type, OpaqueType) and value.type.kind in ("optional", "unknown")


def _has_element(value: Any) -> Array:
    return np.array(value is not None)


@onnx_op("OptionalHasElement", since=15)
def optional_has_element(value: Output | None = None) -> Output:
    if value is None or not _may_be_empty(value):
        return constant(value is not None)
    return on_host("OptionalHasElement", _has_element, [value], TensorType(BOOL, ()))[0]


def _element(value: Any) -> Any:
    if value is None:
        raise RunError("the optional is empty; feed a value, or test it with OptionalHasElement first")
    return value


@onnx_op("OptionalGetElement", since=15)
def optional_get_element(value: Output) -> Output:
    return on_host("OptionalGetElement", _element, [value], OpaqueType())[0] if _may_be_empty(value) else value
