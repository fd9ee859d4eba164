"""From the bytes of a file to its values. Nodes are built as any others are, so every type rule is checked again."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any

import numpy as np
from blake3 import blake3

from ferrule.errors import FerruleError, LimitError, ModelError, UnsupportedError
from ferrule.formats.detection import head_of, is_ferrule
from ferrule.formats.flatbuffer import Table, root_table
from ferrule.formats.native import schema
from ferrule.formats.native.records import check_attributes, revealed_symbols
from ferrule.formats.native.schema import FileSlot, GraphSlot, Kind, NodeSlot, TensorSlot, ValueSlot
from ferrule.formats.native.vocabulary import FUNCTIONS, RECORDS, resolve
from ferrule.formats.summary import Summary
from ferrule.ir import Array, Graph, Node, Op, Output, Parameter, Result, Size, TensorType
from ferrule.ir.sizes import Call, Expression, fresh_symbol, from_atom, product, symbol
from ferrule.ir.types import STRING
from ferrule.version import __version__

_POSITIONS = np.dtype("<u4")
_SIZE_KINDS = (Kind.SUM, Kind.PRODUCT, Kind.CALL)
_MAX_FACTORS = 256


class _Malformed(Exception):
    """The digests fit, but what they cover makes no sense."""


class File:
    """A file whose version, length and graph have been checked. Its weights are checked before any is handed out."""

    def __init__(self, content: memoryview, label: str) -> None:
        self.label = label
        if not is_ferrule(head_of(content)):
            raise ModelError(f"{label} is not a .ferrule file, or its start is damaged; copy or save it again")
        end = 4 + int.from_bytes(content[:4], "little")
        if end + schema.DIGEST_BYTES > len(content):
            raise self.damaged(f"it ends at byte {len(content):,}, inside its graph")
        self.header = bytes(content[4:end])
        root = root_table(self.header, label)
        self.digest = blake3(bytes(content[:4]) + self.header).digest()
        start = end + schema.DIGEST_BYTES
        is_whole = content[end:start] == self.digest
        if (version := root.scalar(FileSlot.VERSION, "I")) > schema.VERSION:
            raise UnsupportedError(
                f"{label} is in version {version} of the .ferrule format, from {root.string(FileSlot.PRODUCER):.40}, "
                f"and ferrule {__version__} reads up to version {schema.VERSION}; upgrade ferrule"
                + ("" if is_whole else ", or copy the file again, since it may be damaged")
            )
        gap = schema.padding(start)
        if not is_whole or content[start : start + len(gap)] != gap:
            raise self.damaged("its graph does not match its checksum")
        self.weights = content[start + len(gap) :]
        self.weights_digest = root.array(FileSlot.WEIGHTS_DIGEST, np.uint8).tobytes()
        if len(self.weights) != (size := root.scalar(FileSlot.WEIGHTS_SIZE, "Q")):
            raise self.damaged(f"it has {len(self.weights):,} bytes of weights, and should have {size:,}")

    def damaged(self, found: str) -> ModelError:
        return ModelError(f"{self.label} is damaged or cut short: {found}; copy or save it again")

    def check_weights(self) -> None:
        if blake3(self.weights).digest() != self.weights_digest:
            raise self.damaged("its weights do not match their checksum")

    def read(self) -> Any:
        self.check_weights()
        with self._reading(self.weights) as reader:
            return reader.value(reader.content)

    def graph(self) -> Graph:
        if not isinstance(graph := self.read(), Graph):
            raise self._no_graph()
        return graph

    def summary(self) -> Summary:
        with self._reading(None) as reader:
            if (table := reader.table(reader.content).table(ValueSlot.GRAPH)) is None:
                raise self._no_graph()
            parameters = [reader.op(node, Parameter) for node in table.tables(GraphSlot.INPUTS)]
            names = [reader.op(node, Result).label for node in table.tables(GraphSlot.OUTPUTS)]
            reader.forget(self._checked_weights)
            metadata = reader.notes(table.scalar(GraphSlot.METADATA, "I"))
            return Summary(table.string(GraphSlot.NAME), metadata, parameters, names)

    def _checked_weights(self) -> memoryview:
        self.check_weights()
        return self.weights

    def _no_graph(self) -> ModelError:
        return ModelError(f"{self.label} is a checkpoint, which holds arrays and no graph; load a saved model instead")

    @contextmanager
    def _reading(self, weights: memoryview | Callable[[], memoryview] | None) -> Iterator[_Reader]:
        try:
            yield _Reader(root_table(self.header, self.label), weights)
        except Exception as error:  # Ops and records trust their attributes, so bad ones can raise anything.
            if isinstance(error, FerruleError) and self.label in str(error):
                raise
            if isinstance(error, UnsupportedError | LimitError):
                raise type(error)(f"{self.label}: {error}") from None
            raise ModelError(f"{self.label} holds no valid model: {error!s:.400}; save it again") from error


class _Reader:
    def __init__(self, root: Table, weights: memoryview | Callable[[], memoryview] | None) -> None:
        """With no `weights`, every array is read as an empty one."""
        self.table = partial(root.table_at, FileSlot.VALUES)
        self.content = root.scalar(FileSlot.CONTENT, "I")
        self.producer = root.string(FileSlot.PRODUCER)
        self.weights = weights
        self.values: dict[int, Any] = {}
        # For each value that was read: how deep it is, and how many values it holds if none is counted as shared.
        self.extents: dict[int, tuple[int, int]] = {}
        # The values that are being read, outermost first, each with its extent so far.
        self.open = [[root.length(FileSlot.VALUES), 0, 0]]

    def value(self, position: int) -> Any:
        owner = self.open[-1]
        if position >= owner[0]:
            raise _Malformed(f"value {owner[0]} refers to value {position}, which is not an earlier one")
        if position not in self.values:
            table = self.table(position)
            kind = table.scalar(ValueSlot.KIND, "B")
            self.open.append([position, 0, 0])
            self.values[position] = self._decode(kind, table)
            _, depth, count = self.open.pop()
            self.extents[position] = (0, 1) if kind in _SIZE_KINDS else (depth + 1, count + 1)
        depth, count = self.extents[position]
        owner[1], owner[2] = max(owner[1], depth), owner[2] + count
        if depth > schema.MAX_DEPTH or owner[2] > schema.MAX_EXPANDED_VALUES:
            raise LimitError(
                f"its values nest over {schema.MAX_DEPTH} deep or expand to over {schema.MAX_EXPANDED_VALUES:,}"
            )
        return self.values[position]

    def forget(self, weights: Callable[[], memoryview]) -> None:
        """Read values afresh from here on, with their true arrays."""
        self.weights = weights
        self.values.clear()

    def notes(self, position: int) -> dict[Any, Any]:
        return dict(self.value(position)) if position else {}

    def op(self, node: Table, wanted: type[Op] = Op) -> Any:
        if not isinstance(op := self.value(node.scalar(NodeSlot.OP, "I")), wanted):
            raise _Malformed(f"a node has a {type(op).__name__} in place of a {wanted.__name__}")
        return op

    def _decode(self, kind: int, table: Table) -> Any:
        if kind == Kind.GRAPH:
            return self._graph(table.table(ValueSlot.GRAPH))
        integer, text = table.scalar(ValueSlot.INTEGER, "q"), table.string(ValueSlot.TEXT)
        items = [*map(self.value, _positions(table, ValueSlot.ITEMS))]
        match kind:
            case Kind.RECORD | Kind.FUNCTION:
                if (place := (RECORDS if kind == Kind.RECORD else FUNCTIONS).get((text, integer))) is None:
                    raise UnsupportedError(
                        f"it uses version {integer} of {text[:80]!r}, which ferrule {__version__} does not know; "
                        f"upgrade to {self.producer:.40}, which wrote it"
                    )
                if kind == Kind.FUNCTION:
                    return resolve(place)
                attributes = dict(zip(table.strings(ValueSlot.KEYS), items, strict=True))
                check_attributes(resolve(place), attributes)
                return resolve(place)(**attributes)
            case Kind.TUPLE:
                return tuple(items)
            case Kind.ARRAY | Kind.STRINGS:
                return self._array(kind, table, text, integer)
            case Kind.INTEGER:
                return int(text, 16) if text else integer
            case Kind.TEXT:
                return text
            case Kind.LIST:
                return items
            case Kind.SYMBOL:
                return fresh_symbol(text) if integer else symbol(text)
            case Kind.SUM | Kind.PRODUCT | Kind.CALL:
                return self._size(kind, text, items)
            case Kind.NOTHING:
                return None
            case Kind.BOOLEAN:
                return bool(integer)
            case Kind.REAL:
                return table.scalar(ValueSlot.REAL, "d", 0.0)
            case Kind.BYTES:
                return bytes.fromhex(text)
            case Kind.SET:
                return frozenset(items)
            case Kind.MAP:
                return dict(zip(items[::2], items[1::2], strict=True))
            case Kind.DTYPE:
                return schema.DTYPES[text]
            case Kind.SCALAR:
                return items[0][()]
        raise _Malformed(f"a value is of the unknown kind {kind}")

    def _size(self, kind: int, function: str, items: list[Any]) -> Size:
        if not all(isinstance(item, int | Expression) for item in items):
            raise _Malformed("a size is made of other things than sizes")
        if kind == Kind.SUM:
            return sum(items[1:], items[0])
        if kind == Kind.CALL:
            if function in ("min", "max", "broadcast") and items:
                items.sort(key=hash)  # As the algebra orders them, which differs from process to process.
            elif (function, len(items)) not in (("floor_divide", 2), ("if_zero", 3)):
                raise _Malformed(f"a size is the unknown function {function!r} of {len(items)} others")
            return from_atom(Call(function, tuple(items)))
        if len(items) == 2 and items[0] == 1:
            return items[1]
        terms = math.prod(len(item.terms) for item in items if isinstance(item, Expression))
        if max(len(items), terms) > _MAX_FACTORS:
            raise LimitError(f"a size is a product of over {_MAX_FACTORS} parts")
        return product(items)

    def _array(self, kind: int, table: Table, element: str, offset: int) -> Array:
        dtype = STRING if kind == Kind.STRINGS else schema.DTYPES[element]
        shape = tuple(table.array(ValueSlot.SHAPE, np.uint64).tolist())
        TensorType(dtype, shape)  # Refuses an absurd rank or size.
        if self.weights is None:
            return np.zeros(0)
        if kind == Kind.STRINGS:
            return np.array(table.strings(ValueSlot.KEYS), STRING).reshape(shape)
        if callable(self.weights):
            self.weights = self.weights()
        end = offset + math.prod(shape) * dtype.itemsize
        if dtype == STRING or offset % schema.ALIGNMENT or not 0 <= offset <= end <= len(self.weights):
            raise _Malformed(f"an array of {element} from byte {offset} to {end} does not fit the weights")
        return np.frombuffer(self.weights[offset:end], np.uint8).view(dtype).reshape(shape)

    def _graph(self, table: Table | None) -> Graph:
        if table is None:
            raise _Malformed("a graph is missing")
        results: list[Output] = []
        inputs = [self._node(node, results, Parameter).output() for node in table.tables(GraphSlot.INPUTS)]
        for node in table.tables(GraphSlot.NODES):
            if isinstance(self._node(node, results, Op).op, Parameter | Result):
                raise _Malformed("an input or output is among the other nodes")
        graph = Graph(inputs, {}, table.string(GraphSlot.NAME), self.notes(table.scalar(GraphSlot.METADATA, "I")))
        graph.results = [self._node(node, results, Result) for node in table.tables(GraphSlot.OUTPUTS)]
        return graph

    def _node(self, table: Table, results: list[Output], wanted: type[Op]) -> Node:
        node = Node(self.op(table, wanted), [results[number] for number in _positions(table, NodeSlot.SOURCES)])
        node.origins = tuple(table.strings(NodeSlot.ORIGINS))
        if table.has(NodeSlot.RT_INFO) or table.has(NodeSlot.INPUT_RT_INFO):
            node.rt_info = self.notes(table.scalar(NodeSlot.RT_INFO, "I"))
            infos = self.notes(table.scalar(NodeSlot.INPUT_RT_INFO, "I"))
            node.input_info = {int(index): dict(info) for index, info in infos.items()}
        if stored := table.tables(NodeSlot.RESULTS):
            for tensor, entry in zip(node.tensors, stored, strict=True):
                tensor.names = entry.strings(TensorSlot.NAMES)
                tensor.rt_info = self.notes(entry.scalar(TensorSlot.RT_INFO, "I"))
        if node.op.opaque:
            for position, revealed in zip(_positions(table, NodeSlot.REVEALS), revealed_symbols(node), strict=True):
                if position in self.values:
                    raise _Malformed(f"the size {revealed} is used before {node} reveals it")
                self.values[position], self.extents[position] = from_atom(revealed), (1, 1)
        results += node.outputs
        return node


def _positions(table: Table, slot: int) -> list[int]:
    return table.array(slot, _POSITIONS).tolist() if table.has(slot) else []
