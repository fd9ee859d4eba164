"""Stored tensors as arrays: inline, external or sparse. The field numbers are those of onnx.proto."""

from __future__ import annotations

import math
import os
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path, PureWindowsPath

import numpy as np

from ferrule.errors import FerruleError, MissingFileError, ModelError, UnsupportedError
from ferrule.formats.onnx.element_types import dtype_of
from ferrule.formats.onnx.wire import Message, Span, as_array
from ferrule.formats.packing import bits_of, unpack
from ferrule.ir import Array, DType, TensorType
from ferrule.ir.types import BOOL, STRING, type_of

LFS_POINTER = b"version https://git-lfs"
LFS_ADVICE = "is a Git LFS pointer and not the file that it points to; fetch that with `git lfs pull`"

_DIMS, _TYPE, _SEGMENT, _FLOATS, _INT32S, _STRINGS, _INT64S, _NAME, _RAW, _DOUBLES, _UINT64S = range(1, 12)
_EXTERNAL, _LOCATION = 13, 14


@dataclass(frozen=True)
class Supplied:
    """What the caller gives in place of what a model stores or refers to.

    `folder` holds the external data, and `files` the bytes of such files by their names. `initializers` replace those
    of their names, if there are any. `external` ones must each replace one that is stored externally.
    """

    folder: Path | None = None
    files: Mapping[str, Array] = field(default_factory=dict)
    initializers: Mapping[str, Array] = field(default_factory=dict)
    external: Mapping[str, Array] = field(default_factory=dict)

    def __bool__(self) -> bool:
        return bool(self.folder or self.files or self.initializers or self.external)


def checked_shape(shape: tuple[int, ...], dtype: DType) -> tuple[int, ...]:
    if min(shape, default=0) < 0:
        raise ModelError(f"its shape {list(shape)} has a negative size")
    TensorType(dtype, shape)  # Refuses an absurd rank or size.
    return shape


def elements_of(data: Array, dtype: DType, shape: tuple[int, ...], bits: int | None = None) -> Array:
    """A tensor from its strings, or from its bytes, in which an element takes `bits` bits."""
    count, bits = math.prod(shape), bits or bits_of(dtype)
    wanted, unit = (count, "strings") if dtype == STRING else (-(-count * bits // 8), "bytes")
    if data.size != wanted:
        raise ModelError(
            f"its type {TensorType(dtype, shape)} needs {wanted:,} {unit}, but it holds {data.size:,}; "
            "export or download the model again"
        )
    if bits < 8:
        data = unpack(data, bits, count)
    return (data if dtype == STRING else data != 0 if dtype == BOOL else data.view(dtype)).reshape(shape)


def densified(name: str, values: Array, indices: Array, shape: tuple[int, ...]) -> Array:
    shape = checked_shape(shape, values.dtype)
    limits = shape if indices.ndim == 2 else (math.prod(shape),)
    fits = values.ndim == 1 and indices.shape in ((values.size,), (values.size, len(shape)))
    if not fits or indices.dtype.kind != "i" or ((indices < 0) | (indices >= limits)).any():
        raise ModelError(
            f'sparse tensor "{name}": its indices do not fit its {values.size} values '
            f"and its shape {list(shape)}; export the model again"
        )
    array = np.full(limits, "", STRING) if values.dtype == STRING else np.zeros(limits, values.dtype)
    array[tuple(indices.T) if indices.ndim == 2 else indices] = values
    return array.reshape(shape)


def _replacement(name: str, given: Array, dtype: DType, shape: tuple[int, ...]) -> Array:
    if (given.dtype, given.shape) != (dtype, shape):
        raise ModelError(
            f'initializer "{name}" is {dtype.name}{list(shape)}, but {type_of(given)} is supplied for it; '
            "give the same type and shape"
        )
    array = np.array(given, order="C")  # The caller may change its own.
    array.flags.writeable = False
    return array


def _listed(message: Message, dtype: DType) -> Array:
    """The bytes of a tensor that is stored as a list of numbers."""
    if dtype.name in ("float32", "complex64"):
        return message.floats(_FLOATS).view(np.uint8)
    if dtype.name in ("float64", "complex128"):
        return message.floats(_DOUBLES, 8).view(np.uint8)
    number = {"int64": _INT64S, "uint32": _UINT64S, "uint64": _UINT64S}.get(dtype.name, _INT32S)
    return message.integers(number).astype(f"u{dtype.itemsize}").view(np.uint8)


class TensorReader:
    """External data is looked for in `folders[0]`, and a link there may lead into any of `folders`."""

    def __init__(self, folders: Sequence[Path] = (), supplied: Supplied | None = None) -> None:
        self.folders, self.supplied = folders, supplied or Supplied()
        self.files: dict[Path, Path] = {}
        self.located: dict[str, Path] = {}
        self.shared: dict[tuple[Path, int, int], Array] = {}
        self.unused = set(self.supplied.external)

    def initializer(self, message: Message) -> Array:
        name = message.text(_NAME)
        given = self.supplied.initializers.get(name)
        if name in self.supplied.external and message.integer(_LOCATION) == 1:
            self.unused.discard(name)
            given = self.supplied.external[name] if given is None else given
        if given is None:
            return self.dense(message)
        return _replacement(name, given, dtype_of(message.integer(_TYPE)), message.integer_tuple(_DIMS))

    def dense(self, message: Message) -> Array:
        try:
            array = self._dense(message)
        except FerruleError as error:
            raise type(error)(f'tensor "{message.text(_NAME)}": {error}') from None
        array.flags.writeable = False
        return array

    def sparse(self, message: Message) -> Array:
        values, indices = self.dense(message.child(1)), self.dense(message.child(2))
        name = message.child(1).text(_NAME)
        return self.or_supplied(name, densified(name, values, indices, message.integer_tuple(3)))

    def or_supplied(self, name: str, stored: Array) -> Array:
        given = self.supplied.initializers.get(name)
        return stored if given is None else _replacement(name, given, stored.dtype, stored.shape)

    def require_all_used(self) -> None:
        if self.unused:
            raise ModelError(
                f'a value is supplied for "{min(self.unused)}", but the model has no initializer of that name with '
                "external data; check the name, or replace an inline one with add_initializer"
            )

    def _dense(self, message: Message) -> Array:
        if message.has(_SEGMENT):
            raise UnsupportedError("it is stored in segments; save the model with external data instead")
        dtype = dtype_of(message.integer(_TYPE))
        shape, bits = checked_shape(message.integer_tuple(_DIMS), dtype), bits_of(dtype)
        if dtype == STRING:
            data = np.array(message.texts(_STRINGS), STRING)
        elif message.integer(_LOCATION) == 1:
            data = self._external(message.pairs(_EXTERNAL), -(-math.prod(shape) * bits // 8))
        elif raw := message.blobs(_RAW):
            data = as_array(raw[-1])
        elif bits == 6:  # A list holds these one to an entry.
            data, bits = _listed(message, dtype) & 63, 8
        else:
            data = _listed(message, dtype)
        return elements_of(data, dtype, shape, bits)

    def _external(self, keys: dict[str, str], wanted: int) -> Array:
        location = keys.get("location", "")
        if (content := self.supplied.files.get(os.path.normpath(location))) is None and location not in self.located:
            self.located[location] = self._locate(location)
        try:
            offset, length = int(keys.get("offset") or 0), int(keys.get("length") or 0) or wanted
        except ValueError:
            offset = length = -1
        if offset < 0 or length != wanted:
            raise ModelError(f"its shape needs {wanted:,} bytes, which does not fit its external data {keys}")
        if content is not None:
            return content[offset : offset + length].copy()
        path = self.located[location]
        if (path, offset, length) not in self.shared:
            with path.open("rb") as file:
                size = os.fstat(file.fileno()).st_size
                if size < 1024 and file.read(len(LFS_POINTER)) == LFS_POINTER:
                    raise ModelError(f"its external data {path} {LFS_ADVICE}")
                if offset + length > size:
                    raise ModelError(
                        f"its external data ends at byte {offset + length:,} of {path}, which is too short "
                        f"at {size:,} bytes; download that file again"
                    )
                self.shared[path, offset, length] = as_array(Span(file, offset, length))
        return self.shared[path, offset, length]

    def _locate(self, location: str) -> Path:
        if not self.folders:
            raise ModelError(f"its external data {location!r} cannot be found from bytes; load the model by its path")
        outside = ModelError(f"its external data {location!r} is outside the model's folder; copy it beside the model")
        if (
            "\0" in location
            or PureWindowsPath(location).anchor
            or Path(os.path.normpath(location)).parts[:1] == ("..",)
        ):
            raise outside
        path = Path(os.path.realpath(self.folders[0] / location))
        if not any(path.is_relative_to(os.path.realpath(folder)) for folder in self.folders):
            raise outside
        if not os.path.isfile(path):
            raise MissingFileError(f"its external data {location!r} is missing; put that file in {self.folders[0]}")
        self.files[(self.folders[0] / location).absolute()] = path
        return path
