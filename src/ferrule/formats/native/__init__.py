"""The .ferrule file: a graph in a FlatBuffer, then its weights. `ferrule.fbs` is its schema."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

import numpy as np

from ferrule.errors import ModelError
from ferrule.formats.native.reader import File
from ferrule.formats.storage import FilePath, content_of
from ferrule.ir import Array, Graph

__all__ = ["load_arrays", "save_arrays"]


def open_native(source: FilePath | bytes) -> File:
    if isinstance(source, bytes | bytearray | memoryview):
        return File(memoryview(bytes(source)), "the buffer")
    return File(content_of(source), str(source))


def save_native(content: Graph | dict[str, Any], path: FilePath) -> None:
    from ferrule.formats.native.writer import write_file  # Here, since opening a file needs no builder.

    write_file(content, path)


def save_arrays(path: FilePath, arrays: Mapping[str, Array], metadata: Mapping[str, Any] | None = None) -> None:
    """Write a checkpoint: named arrays, and metadata made of numbers, text, arrays, lists, tuples and dicts."""
    arrays = {name: np.asarray(array) for name, array in arrays.items()}
    save_native({"arrays": arrays, "metadata": dict(metadata or {})}, path)


def load_arrays(path: FilePath) -> tuple[dict[str, Array], dict[str, Any]]:
    """The read-only arrays and the metadata of a checkpoint."""
    match open_native(path).read():
        case {"arrays": dict(arrays), "metadata": dict(metadata)} if all(
            isinstance(name, str) and isinstance(array, np.ndarray) for name, array in arrays.items()
        ):
            return arrays, metadata
    raise ModelError(f"{path} is not a checkpoint; open a saved model with ferrule.load")
