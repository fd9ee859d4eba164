"""From a file or bytes to records. The field numbers are those of onnx.proto."""

from __future__ import annotations

import io
import os
from collections.abc import Iterable
from pathlib import Path
from typing import Any

from ferrule.errors import LimitError, MissingFileError, ModelError, UnsupportedError
from ferrule.forking import no_fork
from ferrule.formats.detection import is_ort_format
from ferrule.formats.onnx.element_types import NAMES, dtype_of
from ferrule.formats.onnx.hub_cache import blob_folders
from ferrule.formats.onnx.records import (
    Declared,
    FunctionRecord,
    GraphRecord,
    ModelRecord,
    NodeRecord,
    Reference,
    check_nesting,
    domain_named,
    node_label,
    without_trailing_blanks,
)
from ferrule.formats.onnx.tensors import LFS_ADVICE, LFS_POINTER, Supplied, TensorReader
from ferrule.formats.onnx.wire import Blob, DamagedError, Message, Span
from ferrule.ir import Array

# AttributeProto's field for each of its types, for old files that do not state the type.
_ATTRIBUTE_FIELDS = {2: 3, 3: 4, 4: 5, 5: 6, 6: 7, 7: 8, 8: 9}


def tensor_reader(source: Any, supplied: Supplied) -> TensorReader:
    """One that finds this model's external data."""
    if supplied.folder is not None:
        return TensorReader([supplied.folder, *blob_folders(supplied.folder)], supplied)
    return TensorReader(data_folders(Path(source)) if isinstance(source, str | os.PathLike) else (), supplied)


def read_model(source: Any, supplied: Supplied) -> ModelRecord:
    if isinstance(source, str | os.PathLike):
        path = Path(source)
        if not os.path.exists(path):
            raise MissingFileError(f"there is no model at {path}; check the path")
        if not path.is_file():
            raise ModelError(f"{path} is not a file; name the .onnx file itself")
        try:
            with path.open("rb") as file:
                return _read(file, str(path), tensor_reader(path, supplied))
        except OSError as error:
            if isinstance(error, ModelError):
                raise
            raise ModelError(f"{path} cannot be read: {error}") from None
    if hasattr(source, "SerializeToString"):
        source = _serialized(source)
    if not isinstance(source, bytes | bytearray | memoryview):
        raise ModelError(f"a model is a path, bytes or an onnx.ModelProto, not {type(source).__name__}")
    return _read(io.BytesIO(source), "the buffer", tensor_reader(source, supplied))


def data_folders(path: Path) -> list[Path]:
    """Where external data may lie. A model that is a link may have its data linked into the same other folder."""
    return [path.parent, path.resolve().parent, *blob_folders(path)]


def read_tensor(path: Path) -> tuple[str, Array]:
    """The name and the elements of a file that holds one TensorProto."""
    with path.open("rb") as file:
        message = Message(Span(file, 0, file.seek(0, os.SEEK_END)))
        return message.text(8), TensorReader([path.parent]).dense(message)


def _serialized(message: Any) -> bytes:
    try:
        return message.SerializeToString()
    except Exception as error:  # Each of protobuf's implementations has its own class for this.
        raise LimitError(
            f"the model cannot be serialised ({error}); if it is over 2 GB, save it with external data and load that"
        ) from None


def _read(file: io.BufferedIOBase, where: str, tensors: TensorReader) -> ModelRecord:
    start = file.read(len(LFS_POINTER))
    if not start:
        raise ModelError(f"{where} is empty; download or export the model again")
    if start == LFS_POINTER:
        raise ModelError(f"{where} {LFS_ADVICE}")
    if is_ort_format(start):
        with no_fork():
            from ferrule.formats.onnx.ort_format import read_ort_format
        return read_ort_format(start + file.read(), where, tensors)
    try:
        message = Message(Span(file, 0, file.seek(0, os.SEEK_END)))
        if not message.has(7):
            raise DamagedError("it holds no graph")
        return Reader(tensors).model(message)
    except DamagedError as error:
        # Writers put the IR version first.
        verdict = "is truncated or damaged" if start[0] == 8 else "is not an ONNX model"
        raise ModelError(f"{where} {verdict}: {error}; download or export the model again") from None


def _opsets(message: Message, number: int) -> dict[str, int]:
    return {domain_named(opset.text(1)): opset.integer(2) for opset in message.children(number)}


def _size(dimension: Message) -> int | str | None:
    return dimension.integer(1) if dimension.has(1) and dimension.integer(1) >= 0 else dimension.text(2) or None


def _declared(message: Message, depth: int = 0) -> Declared:
    check_nesting(depth)
    if message.has(1) or message.has(8):
        tensor = message.child(1 if message.has(1) else 8)
        dtype = dtype_of(tensor.integer(1)) if tensor.integer(1) else None
        shape = tuple(map(_size, tensor.child(2).children(1))) if tensor.has(2) else None
        return Declared("tensor", dtype, shape, "" if dtype is None else f"tensor({NAMES[dtype]})")
    if message.has(4):
        item = _declared(message.child(4).child(1), depth + 1)
        return Declared("sequence", item.dtype if item.kind == "tensor" else None, None, f"seq({item.text})")
    if message.has(9):
        item = _declared(message.child(9).child(1), depth + 1)
        return Declared("optional", item.dtype, item.shape, f"optional({item.text})")
    if message.has(5):
        key, item = dtype_of(message.child(5).integer(1)), _declared(message.child(5).child(2), depth + 1)
        return Declared("map", item.dtype, None, f"map({NAMES[key]},{item.text})")
    return Declared()


class Reader:
    def __init__(self, tensors: TensorReader | None = None) -> None:
        self.tensors = tensors or TensorReader()
        # Exporters repeat a few attributes thousands of times.
        self.seen: dict[Blob, tuple[str, Any]] = {}

    def model(self, message: Message) -> ModelRecord:
        graph = self.graph(message.child(7), 0)
        graph.require_closed()
        functions = {
            (domain_named(function.text(10)), function.text(1), function.text(13)): self.function(function)
            for function in message.children(25)
        }
        for function in functions.values():
            function.body.require_closed()
        self.tensors.require_all_used()
        about = {
            "producer_name": message.text(2),
            "graph_name": graph.name,
            "graph_description": graph.description,
            "domain": message.text(4),
            "description": message.text(6),
            "version": message.integer(5) if message.has(5) else 2**63 - 1,  # ONNX Runtime's "no version".
            "custom_metadata_map": message.pairs(14),
        }
        return ModelRecord(
            message.integer(1), _opsets(message, 8), graph, functions, about, [*self.tensors.files.items()]
        )

    def function(self, message: Message) -> FunctionRecord:
        inputs, outputs = ([(name, Declared()) for name in message.texts(number)] for number in (4, 5))
        body = GraphRecord(message.text(1), inputs, outputs, {}, self.nodes(message.take_children(7), 0))
        return FunctionRecord(body, dict(self.attribute(blob, 0) for blob in message.blobs(11)), _opsets(message, 9))

    def graph(self, message: Message, depth: int) -> GraphRecord:
        check_nesting(depth)
        inputs, outputs = (
            [(info.text(1), _declared(info.child(2))) for info in message.children(number)] for number in (11, 12)
        )
        initializers = {tensor.text(8): self.tensors.initializer(tensor) for tensor in message.take_children(5)}
        initializers |= {tensor.child(1).text(8): self.tensors.sparse(tensor) for tensor in message.children(15)}
        nodes = self.nodes(message.take_children(1), depth)
        return GraphRecord(message.text(2), inputs, outputs, initializers, nodes, message.text(10))

    def nodes(self, messages: Iterable[Message], depth: int) -> list[NodeRecord]:
        nodes = []
        for position, message in enumerate(messages):
            op_type, name = message.text(4), message.text(3)
            nodes.append(
                NodeRecord(
                    node_label(op_type, name, position),
                    domain_named(message.text(7)),
                    op_type,
                    message.text(8),
                    without_trailing_blanks(message.texts(1)),
                    without_trailing_blanks(message.texts(2)),
                    dict([self.attribute(blob, depth) for blob in message.blobs(5)]),
                )
            )
        return nodes

    def attribute(self, blob: Blob, depth: int) -> tuple[str, Any]:
        if len(blob) < 100 and blob in self.seen:
            return self.seen[blob]
        message = Message(blob)
        pair = message.text(1), self._attribute_value(message, depth)
        if len(blob) < 100:
            self.seen[blob] = pair
        return pair

    def _attribute_value(self, message: Message, depth: int) -> Any:
        if reference := message.text(21):
            return Reference(reference)
        match message.integer(20) or next((kind for kind, n in _ATTRIBUTE_FIELDS.items() if message.has(n)), 0):
            case 1:
                return [0.0, *message.floats(2).tolist()][-1]
            case 2:
                return message.integer(3)
            case 3:
                return message.text(4)
            case 4:
                return self.tensors.dense(message.child(5))
            case 5:
                return self.graph(message.child(6), depth + 1)
            case 6:
                return tuple(message.floats(7).tolist())
            case 7:
                return message.integer_tuple(8)
            case 8:
                return tuple(message.texts(9))
            case 9:
                return tuple(map(self.tensors.dense, message.children(10)))
            case 11:
                return self.tensors.sparse(message.child(22))
            case 13:
                return _declared(message.child(14))
            case kind:
                raise UnsupportedError(f'attribute "{message.text(1)}" has the type number {kind}, which no op takes')
