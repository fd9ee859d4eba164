"""Which other files an ONNX model keeps its tensors in."""

from __future__ import annotations

from collections.abc import Iterator
from pathlib import Path
from typing import Any

from ferrule.formats.detection import format_of


def external_files(path: Path) -> set[str]:
    if format_of(path) != "onnx":
        return set()
    import onnx
    from google.protobuf.message import DecodeError

    try:
        return set(_locations(onnx.ModelProto.FromString(path.read_bytes())))
    except (DecodeError, OSError):
        return set()  # The loader says what is wrong with it.


def _locations(message: Any) -> Iterator[str]:
    """Tensors may be anywhere: initialisers, attributes, nested graphs and functions."""
    if message.DESCRIPTOR.name == "TensorProto":
        if message.data_location == message.EXTERNAL:
            yield from (entry.value for entry in message.external_data if entry.key == "location" and entry.value)
        return
    for field, value in message.ListFields():
        if field.message_type is not None:
            for child in [value] if hasattr(value, "ListFields") else value:
                yield from _locations(child)
