"""Stored tensors as arrays: inline, external or sparse. The field numbers are those of onnx.proto."""

from __future__ import annotations

import math
import os
from collections.abc import Sequence
from pathlib import Path, PureWindowsPath

import ml_dtypes
import numpy as np

from ferrule.errors import FerruleError, MissingFileError, ModelError, UnsupportedError
from ferrule.formats.onnx.element_types import dtype_of
from ferrule.formats.onnx.wire import Message, Span, as_array
from ferrule.ir import Array, DType, TensorType
from ferrule.ir.types import BOOL, STRING, is_float

LFS_POINTER = b"version https://git-lfs"
LFS_ADVICE = "is a Git LFS pointer and not the file that it points to; fetch that with `git lfs pull`"

_DIMS, _TYPE, _SEGMENT, _FLOATS, _INT32S, _STRINGS, _INT64S, _NAME, _RAW, _DOUBLES, _UINT64S = range(1, 12)
_EXTERNAL, _LOCATION = 13, 14


def _bits(dtype: DType) -> int:
    if dtype.kind != "V":
        return dtype.itemsize * 8
    return ml_dtypes.finfo(dtype).bits if is_float(dtype) else ml_dtypes.iinfo(dtype).bits


def _unpack(data: Array, bits: int, count: int) -> Array:
    """One byte for each element of a stream that is packed from the low bit up."""
    group = math.lcm(bits, 8) // 8
    if group > 1:
        triples = np.pad(data, (0, -data.size % group)).reshape(-1, group).astype(np.uint32)
        data = (triples << np.arange(0, 8 * group, 8, dtype=np.uint32)).sum(1, np.uint32)
    fields = data[:, None] >> np.arange(0, 8 * group, bits, dtype=data.dtype)
    fields &= (1 << bits) - 1
    return fields.astype(np.uint8, copy=False).reshape(-1)[:count]


def _shape(message: Message, number: int, dtype: DType) -> tuple[int, ...]:
    shape = message.integer_tuple(number)
    if min(shape, default=0) < 0:
        raise ModelError(f"its shape {list(shape)} has a negative size")
    TensorType(dtype, shape)  # Refuses an absurd rank or size.
    return shape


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

    def __init__(self, folders: Sequence[Path] = ()) -> None:
        self.folders = folders
        self.files: dict[Path, Path] = {}
        self.located: dict[str, Path] = {}
        self.shared: dict[tuple[Path, int, int], Array] = {}

    def dense(self, message: Message) -> Array:
        try:
            array = self._dense(message)
        except FerruleError as error:
            raise type(error)(f'tensor "{message.text(_NAME)}": {error}') from None
        array.flags.writeable = False
        return array

    def sparse(self, message: Message) -> Array:
        values, indices = self.dense(message.child(1)), self.dense(message.child(2))
        shape = _shape(message, 3, values.dtype)
        limits = shape if indices.ndim == 2 else (math.prod(shape),)
        fits = values.ndim == 1 and indices.shape in ((values.size,), (values.size, len(shape)))
        if not fits or indices.dtype.kind != "i" or ((indices < 0) | (indices >= limits)).any():
            raise ModelError(
                f'sparse tensor "{message.child(1).text(_NAME)}": its indices do not fit its {values.size} values '
                f"and its shape {list(shape)}; export the model again"
            )
        array = np.full(limits, "", STRING) if values.dtype == STRING else np.zeros(limits, values.dtype)
        array[tuple(indices.T) if indices.ndim == 2 else indices] = values
        return array.reshape(shape)

    def _dense(self, message: Message) -> Array:
        if message.has(_SEGMENT):
            raise UnsupportedError("it is stored in segments; save the model with external data instead")
        dtype = dtype_of(message.integer(_TYPE))
        shape = _shape(message, _DIMS, dtype)
        count, bits = math.prod(shape), _bits(dtype)
        wanted, unit = -(-count * bits // 8), "bytes"
        if dtype == STRING:
            data, wanted, unit = np.array(message.texts(_STRINGS), STRING), count, "strings"
        elif message.integer(_LOCATION) == 1:
            data = self._external(message.pairs(_EXTERNAL), wanted)
        elif raw := message.blobs(_RAW):
            data = as_array(raw[-1])
        elif bits == 6:  # A list holds these one to an entry.
            data, wanted, bits = _listed(message, dtype) & 63, count, 8
        else:
            data = _listed(message, dtype)
        if data.size != wanted:
            raise ModelError(
                f"its type {TensorType(dtype, shape)} needs {wanted:,} {unit}, but it holds {data.size:,}; "
                "export or download the model again"
            )
        if bits < 8:
            data = _unpack(data, bits, count)
        return (data if dtype == STRING else data != 0 if dtype == BOOL else data.view(dtype)).reshape(shape)

    def _external(self, keys: dict[str, str], wanted: int) -> Array:
        if (location := keys.get("location", "")) not in self.located:
            self.located[location] = self._locate(location)
        path = self.located[location]
        try:
            offset, length = int(keys.get("offset") or 0), int(keys.get("length") or 0) or wanted
        except ValueError:
            offset = length = -1
        if offset < 0 or length != wanted:
            raise ModelError(f"its shape needs {wanted:,} bytes, which does not fit its external data {keys}")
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
