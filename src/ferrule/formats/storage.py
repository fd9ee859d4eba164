"""Getting at the bytes of a user's file, and putting new ones in its place."""

from __future__ import annotations

import os
import shutil
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import TYPE_CHECKING, BinaryIO

import numpy as np

from ferrule.errors import FerruleError, MissingFileError, ModelError
from ferrule.files import atomic_write

if TYPE_CHECKING:
    from ferrule.ir import Array

FilePath = str | os.PathLike[str]


def content_of(path: FilePath) -> memoryview:
    """The bytes of a file, read-only. They are read and not mapped, since a mapping would show later changes."""
    if not os.path.exists(path):
        raise MissingFileError(f"there is no file at {path}; check the path")
    if not os.path.isfile(path):
        raise ModelError(f"{path} is not a file; name the file itself")
    try:
        return np.fromfile(path, np.uint8).data.toreadonly()
    except OSError as error:
        raise ModelError(f"{path} cannot be read: {error}") from None


def bytes_of(array: Array) -> memoryview:
    """The elements in row-major order and little-endian, copied only if they are not so already."""
    if array.dtype.byteorder == ">":
        array = array.astype(array.dtype.newbyteorder("<"))
    return np.ascontiguousarray(array).reshape(-1).view(np.uint8).data


@contextmanager
def saving(path: FilePath) -> Iterator[BinaryIO]:
    """A file that replaces `path`, and takes over its permissions, once all of it is on the disk."""
    try:
        if os.path.exists(path) and not os.path.isfile(path):
            raise OSError("something that is not a file has that name")
        with atomic_write(Path(path)) as file:
            with suppress(OSError):
                shutil.copymode(path, file.name)
            yield file
            file.flush()
            os.fsync(file.fileno())
    except OSError as error:
        if isinstance(error, FerruleError):
            raise
        raise FerruleError(
            f"{path} cannot be written: {error.strerror or error}; check its folder, the permissions and the free space"
        ) from None
