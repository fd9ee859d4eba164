"""Protobuf's wire format, read straight from a file so that weights are never held twice."""

from __future__ import annotations

import mmap
from collections.abc import Iterator
from contextlib import suppress
from io import BufferedIOBase
from typing import TYPE_CHECKING, Any, TypeAlias

import numpy as np

from ferrule.errors import ModelError

if TYPE_CHECKING:
    from ferrule.ir import Array

_VARINT, _FIXED64, _SIZED, _FIXED32 = 0, 1, 2, 5
_FORMS = (_SIZED, _VARINT, _FIXED32, _FIXED64)
_WINDOW = 1 << 16
_LONGEST_HEADER = 20  # A tag, then a length or a number.
_LEAST_MAPPED_BYTES = 1 << 18


class DamagedError(ModelError):
    """The bytes do not follow the wire format."""


class Span:
    """Bytes of an open file that have not been read yet."""

    __slots__ = ("file", "length", "start")

    def __init__(self, file: BufferedIOBase, start: int, length: int) -> None:
        self.file, self.start, self.length = file, start, length

    def __len__(self) -> int:
        return self.length

    def __bytes__(self) -> bytes:
        self.file.seek(self.start)
        data = self.file.read(self.length)
        self._require_whole(len(data))
        return data

    def array(self) -> Array:
        array = _allocate(self.length)
        self.file.seek(self.start)
        self._require_whole(self.file.readinto(array.data))
        return array

    def _require_whole(self, count: int) -> None:
        if count != self.length:
            raise DamagedError("the file shrank while it was read")


Blob: TypeAlias = bytes | Span


def as_array(blob: Blob) -> Array:
    return np.frombuffer(blob, np.uint8) if isinstance(blob, bytes) else blob.array()


def _allocate(length: int) -> Array:
    """Page faults cost more than the reading does, so a large block gets all its pages in one call."""
    if length >= _LEAST_MAPPED_BYTES and (populate := getattr(mmap, "MAP_POPULATE", 0)):
        with suppress(OSError):
            return np.frombuffer(mmap.mmap(-1, length, mmap.MAP_PRIVATE | populate), np.uint8)
    return np.empty(length, np.uint8)


def _varint(data: bytes, at: int) -> tuple[int, int]:
    value = 0
    for shift in range(0, 70, 7):
        byte = data[at]
        at += 1
        value |= (byte & 127) << shift
        if byte < 128:
            return value & (2**64 - 1), at
    raise DamagedError("a number is longer than ten bytes")


def _varints(data: Array) -> Array:
    """A packed run of numbers, as uint64."""
    if data.size == 0:
        return np.zeros(0, np.uint64)
    ends = np.flatnonzero(data < 128) + 1
    lengths = np.diff(ends, prepend=0)
    if data[-1] >= 128 or lengths.max() > 10:
        raise DamagedError("a list of numbers is malformed")
    starts = ends - lengths
    values = np.zeros(ends.size, np.uint64)
    for place in range(lengths.max()):
        longer = lengths > place
        values[longer] |= (data[starts[longer] + place] & 127).astype(np.uint64) << np.uint64(7 * place)
    return values


def _scan(data: bytes, stop: int, fields: dict[int, list[Any]], rest: Span | None = None) -> int:
    """Add the fields that start before `stop`, and return where the last ends. `data` begins `rest`, if given."""
    at, size = 0, len(data)
    value: Any
    while at < stop:
        tag = data[at]
        at += 1
        # Most fields are short names.
        if tag & 135 == _SIZED and tag > 7 and (length := data[at]) < 128 and (end := at + 1 + length) <= size:
            if tag in fields:
                fields[tag].append(data[at + 1 : end])
            else:
                fields[tag] = [data[at + 1 : end]]
            at = end
            continue
        if tag > 127:
            tag, at = _varint(data, at - 1)
        form = tag & 7
        if tag < 8 or form not in _FORMS:
            raise DamagedError("a field has an impossible tag")
        if form & 1:
            value = 4 if form == _FIXED32 else 8
        elif (value := data[at]) < 128:
            at += 1
        else:
            value, at = _varint(data, at)
        if form != _VARINT:
            start, at = at, at + value
            if at <= size:
                value = data[start:at]
            elif rest is not None and at <= rest.length:
                value = Span(rest.file, rest.start + start, value)
            else:
                raise DamagedError(f"it ends {at - (size if rest is None else rest.length):,} bytes early")
        if tag in fields:
            fields[tag].append(value)
        else:
            fields[tag] = [value]
    return at


def _text(blob: Blob) -> str:
    return (blob if isinstance(blob, bytes) else bytes(blob)).decode("utf-8", "backslashreplace")


class Message:
    """The fields of one message by number. As in protobuf, a field of an unexpected form is ignored."""

    __slots__ = ("fields",)

    def __init__(self, *blobs: Blob) -> None:
        self.fields: dict[int, list[Any]] = {}
        try:
            for blob in blobs:
                if isinstance(blob, bytes):
                    _scan(blob, len(blob), self.fields)
                else:
                    self._scan_file(blob)
        except IndexError:
            raise DamagedError("it ends in the middle of a field") from None

    def _scan_file(self, rest: Span) -> None:
        while rest.length:
            window = bytes(Span(rest.file, rest.start, min(rest.length, _WINDOW)))
            stop = len(window) if len(window) == rest.length else len(window) - _LONGEST_HEADER
            used = _scan(window, stop, self.fields, rest)
            rest = Span(rest.file, rest.start + used, rest.length - used)

    def has(self, number: int) -> bool:
        return number << 3 | _SIZED in self.fields or number << 3 | _VARINT in self.fields

    def integer(self, number: int) -> int:
        value = self.fields.get(number << 3 | _VARINT, (0,))[-1]
        return value - (value >> 63 << 64)

    def integers(self, number: int) -> Array:
        plain = np.array(self.fields.get(number << 3 | _VARINT, ()), np.uint64)
        if packed := self.blobs(number):
            plain = np.concatenate([plain, *(_varints(as_array(blob)) for blob in packed)])
        return plain.view(np.int64)

    def integer_tuple(self, number: int) -> tuple[int, ...]:
        """For short lists, where NumPy would take longer to start than to work."""
        if number << 3 | _SIZED in self.fields:
            return tuple(self.integers(number).tolist())
        return tuple([value - (value >> 63 << 64) for value in self.fields.get(number << 3 | _VARINT, ())])

    def floats(self, number: int, width: int = 4) -> Array:
        plain = self.fields.get(number << 3 | (_FIXED32 if width == 4 else _FIXED64), [])
        blobs = [*plain, *self.blobs(number)]
        data = as_array(blobs[0] if len(blobs) == 1 else b"".join(map(bytes, blobs)))
        if data.size % width:
            raise DamagedError("a list of numbers is malformed")
        return data.view(f"<f{width}")

    def blobs(self, number: int) -> list[Blob]:
        return self.fields.get(number << 3 | _SIZED, [])

    def texts(self, number: int) -> list[str]:
        return [*map(_text, self.fields.get(number << 3 | _SIZED, ()))]

    def text(self, number: int) -> str:
        blobs = self.fields.get(number << 3 | _SIZED)
        return _text(blobs[-1]) if blobs else ""

    def child(self, number: int) -> Message:
        return Message(*self.blobs(number))

    def children(self, number: int) -> list[Message]:
        return [Message(blob) for blob in self.blobs(number)]

    def take_children(self, number: int) -> Iterator[Message]:
        """Each is removed as it is given out, so that its bytes are not held beside what is made from them."""
        blobs = self.fields.pop(number << 3 | _SIZED, [])
        blobs.reverse()
        while blobs:
            yield Message(blobs.pop())

    def pairs(self, number: int) -> dict[str, str]:
        return {pair.text(1): pair.text(2) for pair in self.children(number)}
