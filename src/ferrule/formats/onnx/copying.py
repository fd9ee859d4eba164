"""A copy of an ONNX model, node for node, that no longer needs the original's external data."""

from __future__ import annotations

import os
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from onnx import ModelProto, TensorProto, numpy_helper

from ferrule.errors import UnsupportedError
from ferrule.formats.onnx.export import MOST_INLINE_BYTES
from ferrule.formats.onnx.external import external_files
from ferrule.formats.onnx.reader import tensor_reader
from ferrule.formats.onnx.tensors import Supplied
from ferrule.formats.onnx.wire import Message
from ferrule.formats.packing import bits_of, pack
from ferrule.formats.storage import bytes_of, content_of, saving
from ferrule.ir import Array

# Enough for any element type, and for mapping on Linux.
_ALIGNMENT = 4096


def copy_model(
    source: Any, path: Path, supplied: Supplied, data_name: str | None, least_external_bytes: int = 1024
) -> None:
    """Initializers go into the file `data_name` beside `path`, if it is given or a protobuf cannot hold them."""
    is_path = isinstance(source, str | os.PathLike)
    content = content_of(source) if is_path else source
    model, reader = ModelProto.FromString(bytes(content)), tensor_reader(source, supplied)
    arrays = []
    for tensor, is_initializer in _tensors(model, ""):
        is_external = tensor.data_location == TensorProto.EXTERNAL
        if is_external or (is_initializer and (data_name or tensor.name in supplied.initializers)):
            read = reader.initializer if is_initializer else reader.dense
            arrays.append((tensor, read(Message(tensor.SerializeToString()))))
    if not data_name and len(content) + sum(array.nbytes for _, array in arrays) > MOST_INLINE_BYTES:
        data_name = f"{path.name}.data"
    outside = []
    for tensor, array in arrays:
        if data_name and array.nbytes >= least_external_bytes and not array.dtype.hasobject:
            outside.append((tensor, array))
        else:
            tensor.CopyFrom(numpy_helper.from_array(array, tensor.name))
    if data_name and outside:
        needed = (
            [Path(source), *(Path(source).parent / name for name in external_files(Path(source)))] if is_path else []
        )
        if (place := path.parent / data_name).resolve() in map(Path.resolve, [path, *needed, *reader.files]):
            raise UnsupportedError(f"the weights would overwrite {place}, which is in use; name another file")
        _write_external(outside, place, data_name)
    with saving(path) as file:
        file.write(model.SerializeToString() if arrays else content)


def _tensors(message: Any, field_name: str) -> Iterator[tuple[TensorProto, bool]]:
    """Every tensor in a message, and whether it is an initializer."""
    if isinstance(message, TensorProto):
        yield message, field_name == "initializer"
        return
    for field, value in message.ListFields():
        if field.message_type is not None:
            for child in [value] if hasattr(value, "ListFields") else value:
                yield from _tensors(child, field.name)


def _write_external(arrays: list[tuple[TensorProto, Array]], path: Path, location: str) -> None:
    with saving(path) as file:
        for tensor, array in arrays:
            file.write(bytes(-file.tell() % _ALIGNMENT))
            start, length = file.tell(), file.write(bytes_of(pack(array) if bits_of(array.dtype) < 8 else array))
            tensor.CopyFrom(TensorProto(name=tensor.name, data_type=tensor.data_type, dims=tensor.dims))
            tensor.data_location = TensorProto.EXTERNAL
            for key, value in {"location": location, "offset": start, "length": length}.items():
                tensor.external_data.add(key=key, value=str(value))
