"""From a graph, or any other value, to the bytes of a file."""

from __future__ import annotations

import dataclasses
import struct
from collections.abc import Iterator, Sequence
from itertools import chain
from typing import Any

import flatbuffers
import numpy as np
from blake3 import blake3

from ferrule.errors import LimitError, UnsupportedError
from ferrule.formats.cells import cell_graph
from ferrule.formats.detection import FERRULE_IDENTIFIER
from ferrule.formats.native import schema
from ferrule.formats.native.records import as_record, revealed_symbols
from ferrule.formats.native.schema import FileSlot, GraphSlot, Kind, NodeSlot, TensorSlot, ValueSlot
from ferrule.formats.native.vocabulary import FUNCTIONS, word_for
from ferrule.formats.storage import FilePath, bytes_of, saving
from ferrule.ir import Array, DType, Graph, Node, Output, Parameter, Result
from ferrule.ir.sizes import Call, Expression, Symbol
from ferrule.ir.types import STRING
from ferrule.ops.recurrence import GraphCell, Recurrence
from ferrule.version import __version__

_NOTHING = 0


def write_file(content: Any, path: FilePath) -> None:
    pieces = file_pieces(content, path)
    with saving(path) as file:
        file.writelines(pieces)


def file_pieces(content: Any, path: FilePath) -> Iterator[Any]:
    """The buffers that make up a file. `path` is only for errors, which are all raised before the first is given."""
    writer = _Writer()
    try:
        header = writer.finish(writer.value(content))
    except flatbuffers.builder.BuilderSizeError:
        raise LimitError(f"{path} cannot be written: without its weights the graph is still over 2 GB") from None
    except RecursionError:
        raise LimitError(f"{path} cannot be written: its regions or sizes are nested too deeply") from None
    except UnicodeEncodeError as error:
        raise UnsupportedError(f"{path} cannot be written: {error.object[:80]!r} is not valid Unicode") from None
    return chain([header, blake3(header).digest(), schema.padding(len(header) + schema.DIGEST_BYTES)], writer.weights())


class _Writer:
    def __init__(self) -> None:
        self.builder = flatbuffers.Builder()
        self.tables: list[int] = []
        # How deeply each value nests others.
        self.depths: list[int] = []
        self.by_content: dict[tuple[Any, ...], int] = {}
        # Each object is kept beside its position, so that its id is not reused.
        self.by_identity: dict[int, tuple[int, Any]] = {}
        self.sizes: dict[Any, int] = {}
        self.arrays: list[Array] = []
        self.weights_size = 0
        self.depth = 0
        self.value(None)

    def weights(self) -> Iterator[Any]:
        for array in self.arrays:
            yield from (bytes_of(array), schema.padding(array.nbytes))

    def finish(self, content: int) -> bytearray:
        digest = blake3()
        for piece in self.weights():
            digest.update(piece)
        builder = self.builder
        offsets = {
            FileSlot.PRODUCER: builder.CreateString(f"ferrule {__version__}"),
            FileSlot.VALUES: self._offsets(self.tables),
            FileSlot.WEIGHTS_DIGEST: builder.CreateByteVector(digest.digest()),
        }
        self._start(offsets, {FileSlot.VERSION: schema.VERSION, FileSlot.CONTENT: content})
        builder.PrependUint64Slot(FileSlot.WEIGHTS_SIZE, self.weights_size, 0)
        builder.FinishSizePrefixed(builder.EndObject(), FERRULE_IDENTIFIER)
        return builder.Output()

    def value(self, item: Any) -> int:
        """The position of `item` among the file's values."""
        if isinstance(item, Expression | Symbol | Call):
            if item not in self.sizes:
                self.sizes[item] = self._size(item)
            return self.sizes[item]
        if id(item) not in self.by_identity:
            self.depth += 1
            _check_depth(self.depth)
            self.by_identity[id(item)] = self._new_value(item), item
            self.depth -= 1
        return self.by_identity[id(item)][0]

    def _new_value(self, item: Any) -> int:
        match item:
            case None:
                return self._add(Kind.NOTHING)
            case str():
                return self._add(Kind.TEXT, text=str(item))
            case bytes():
                return self._add(Kind.BYTES, text=item.hex())
            case np.ndarray():
                return self._array(item)
            case np.generic():
                return self._add(Kind.SCALAR, items=[np.array(item)])
            case np.dtype():
                return self._add(Kind.DTYPE, text=_name_of(item))
            case bool():
                return self._add(Kind.BOOLEAN, integer=item)
            case int() if -(2**63) <= item < 2**63:
                return self._add(Kind.INTEGER, integer=int(item))
            case int():
                return self._add(Kind.INTEGER, text=hex(item))
            case float():
                return self._add(Kind.REAL, real=item)
            case tuple():
                return self._add(Kind.TUPLE, items=item)
            case frozenset() | set():
                return self._add(Kind.SET, items=sorted(item, key=repr))
            case list():
                return self._add(Kind.LIST, items=item, shared=False)
            case dict():
                return self._add(Kind.MAP, items=[part for pair in item.items() for part in pair], shared=False)
            case Graph():
                return self._graph(item)
        if (word := word_for(item)) in FUNCTIONS:
            return self._add(Kind.FUNCTION, text=word[0], integer=word[1])
        if (record := as_record(item)) is None:
            name = getattr(item, "__qualname__", None) or f"a {type(item).__name__}"
            raise UnsupportedError(
                f"a .ferrule file holds no code and no Python objects, so it cannot hold {name}; use ferrule's own "
                "ops, and only numbers, text, arrays, lists, tuples and dicts in metadata and rt_info"
            )
        (name, version), attributes = record
        kind: Any = type(item)
        shared = kind.__hash__ is not object.__hash__  # What is equal only to itself may have a state of its own.
        return self._add(Kind.RECORD, version, name, [*attributes.values()], [*attributes], shared=shared)

    def _size(self, size: Expression | Symbol | Call) -> int:
        if isinstance(size, Symbol):
            return self._add(Kind.SYMBOL, int(size.serial != 0), size.name, shared=False)
        if isinstance(size, Call):
            return self._add(Kind.CALL, text=size.function, items=size.arguments)
        products = []
        for monomial, coefficient in size.terms:
            atoms = sorted((atom for atom, power in monomial for _ in range(power)), key=self.value)
            products.append(self._add(Kind.PRODUCT, items=[coefficient, *atoms]))
        return self._add(Kind.SUM, positions=sorted(products))

    def _array(self, array: Array) -> int:
        if array.dtype == STRING or array.dtype.kind == "U":
            if not all(isinstance(element, str) for element in array.flat):
                raise UnsupportedError("an array of Python objects can be saved only if all of them are strings")
            return self._add(Kind.STRINGS, keys=[*map(str, array.flat)], shape=array.shape, shared=False)
        offset = self.weights_size
        self.arrays.append(array)
        self.weights_size += array.nbytes + len(schema.padding(array.nbytes))
        return self._add(Kind.ARRAY, offset, _name_of(array.dtype), shape=array.shape)

    def _graph(self, graph: Graph) -> int:
        # A region is closed, and may have been built from the very nodes of another. So it gets symbols of its own.
        outer, self.sizes = (self.sizes, self.by_identity), {}
        self.by_identity = {key: pair for key, pair in outer[1].items() if isinstance(pair[1], np.ndarray)}
        first = len(self.tables)
        numbers: dict[Output, int] = {}
        inner = [node for node in graph.nodes() if not isinstance(node.op, Parameter | Result)]
        groups = [value.node for value in graph.inputs.values()], inner, graph.results
        offsets = {
            slot: self._offsets([self._node(node, numbers) for node in nodes])
            for slot, nodes in zip((GraphSlot.INPUTS, GraphSlot.NODES, GraphSlot.OUTPUTS), groups, strict=True)
        }
        offsets[GraphSlot.NAME] = self.builder.CreateString(graph.name)
        self._start(offsets, {GraphSlot.METADATA: self._notes(graph.metadata)})
        table = self.builder.EndObject()
        outer[1].update({key: pair for key, pair in self.by_identity.items() if isinstance(pair[1], np.ndarray)})
        self.sizes, self.by_identity = outer
        return self._add(Kind.GRAPH, graph=table, shared=False, depth=max(self.depths[first:], default=0))

    def _node(self, node: Node, numbers: dict[Output, int]) -> int:
        op = node.op
        if isinstance(op, Recurrence):
            op = dataclasses.replace(op, cell=GraphCell(cell_graph(node)))
        try:
            positions = {
                NodeSlot.OP: self.value(op),
                NodeSlot.RT_INFO: self._notes(node.rt_info),
                NodeSlot.INPUT_RT_INFO: self._notes({index: info for index, info in node.input_info.items() if info}),
            }
            notes = [self._notes(tensor.rt_info) for tensor in node.tensors]
        except UnsupportedError as error:
            raise UnsupportedError(f"{node}: {error}") from None
        results = []
        if any(notes) or any(tensor.names for tensor in node.tensors):
            for tensor, note in zip(node.tensors, notes, strict=True):
                self._start({TensorSlot.NAMES: self._strings(tensor.names)}, {TensorSlot.RT_INFO: note})
                results.append(self.builder.EndObject())
        offsets = {
            NodeSlot.SOURCES: self._numbers([numbers[source] for source in node.sources]),
            NodeSlot.ORIGINS: self._strings(node.origins),
            NodeSlot.RESULTS: self._offsets(results),
            NodeSlot.REVEALS: self._numbers([self.value(symbol) for symbol in revealed_symbols(node)]),
        }
        for output in node.outputs:
            numbers[output] = len(numbers)
        self._start(offsets, positions)
        return self.builder.EndObject()

    def _notes(self, notes: dict[Any, Any]) -> int:
        return self.value(notes) if notes else _NOTHING

    def _add(
        self,
        kind: Kind,
        integer: int = 0,
        text: str = "",
        items: Sequence[Any] = (),
        keys: Sequence[str] = (),
        *,
        positions: Sequence[int] = (),
        real: float = 0.0,
        shape: tuple[int, ...] = (),
        graph: int = 0,
        shared: bool = True,
        depth: int = 0,
    ) -> int:
        """A new value, or the position of an equal one if it may be `shared`."""
        positions = positions or [self.value(item) for item in items]
        key = kind, integer, text, tuple(positions), tuple(keys), struct.pack("d", real), shape
        if shared and self.by_content.setdefault(key, len(self.tables)) != len(self.tables):
            return self.by_content[key]
        if kind not in (Kind.SUM, Kind.PRODUCT, Kind.CALL):
            depth = 1 + max([depth, *(self.depths[position] for position in positions)])
            _check_depth(depth)
        builder = self.builder
        offsets = {
            ValueSlot.TEXT: builder.CreateString(text) if text else 0,
            ValueSlot.ITEMS: self._numbers(positions),
            ValueSlot.KEYS: self._strings(keys),
            ValueSlot.SHAPE: self._numbers(shape, "<u8"),
            ValueSlot.GRAPH: graph,
        }
        self._start(offsets, {})
        builder.PrependInt64Slot(ValueSlot.INTEGER, int(integer), 0)
        if kind == Kind.REAL:  # Always written, since -0.0 equals the default.
            builder.PrependFloat64Slot(ValueSlot.REAL, real, None)
        builder.PrependUint8Slot(ValueSlot.KIND, kind, 0)
        self.tables.append(builder.EndObject())
        self.depths.append(depth)
        return len(self.tables) - 1

    def _start(self, offsets: dict[int, int], numbers: dict[int, int]) -> None:
        """Begin a table with these fields. Zero stands for an absent one."""
        self.builder.StartObject(ValueSlot.GRAPH + 1)
        for slot, offset in offsets.items():
            self.builder.PrependUOffsetTRelativeSlot(slot, offset, 0)
        for slot, number in numbers.items():
            self.builder.PrependUint32Slot(slot, number, 0)

    def _numbers(self, numbers: Sequence[int], dtype: str = "<u4") -> int:
        return self.builder.CreateNumpyVector(np.array(numbers, dtype)) if numbers else 0

    def _strings(self, strings: Sequence[str]) -> int:
        return self._offsets([self.builder.CreateString(string) for string in strings])

    def _offsets(self, offsets: Sequence[int]) -> int:
        if not offsets:
            return 0
        self.builder.StartVector(4, len(offsets), 4)
        for offset in reversed(offsets):
            self.builder.PrependUOffsetTRelative(offset)
        return self.builder.EndVector()


def _name_of(dtype: DType) -> str:
    if dtype.name not in schema.DTYPES:
        raise UnsupportedError(f"elements of type {dtype} cannot be saved; convert them to numbers or strings")
    return dtype.name


def _check_depth(depth: int) -> None:
    if depth > schema.MAX_DEPTH:
        raise LimitError(f"regions or metadata are nested more than {schema.MAX_DEPTH} deep, or contain themselves")
