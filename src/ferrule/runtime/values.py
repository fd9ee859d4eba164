"""The values of a run: arrays in main memory or on a device, lists, dicts and None."""

from __future__ import annotations

import copy
import sys
from abc import ABC, abstractmethod
from collections.abc import Sequence
from functools import cache
from typing import TYPE_CHECKING, Any

import numpy as np

from ferrule.cache import digest

if TYPE_CHECKING:
    from numpy.typing import NDArray


class DeviceArray(ABC):
    """A row-major tensor in a device's own memory. The work that fills it may still be waiting in a queue."""

    shape: tuple[int, ...]
    dtype: np.dtype[Any]

    @abstractmethod
    def check(self) -> None:
        """Raise the error, if any, of the work that made it. Waits only for work that can fail."""

    @abstractmethod
    def numpy(self) -> NDArray[Any]:
        """Wait, check, and copy it to main memory."""

    @abstractmethod
    def write_part(self, axis: int, start: int, part: NDArray[Any] | DeviceArray) -> None:
        """Overwrite the entries from `start` on along one axis."""


# Asking whether these are of an abstract class is slow.
_CONTAINERS = (list, dict, np.ndarray)


def is_array(value: Any) -> bool:
    return isinstance(value, np.ndarray) or (type(value) not in _CONTAINERS and isinstance(value, DeviceArray))


def on_host(value: Any) -> Any:
    return value.numpy() if isinstance(value, DeviceArray) else value


def row_major(value: Any) -> Any:
    """An array as native code needs it. Anything else stays as it is."""
    if isinstance(value, np.ndarray) and not (value.flags.c_contiguous and value.flags.aligned):
        return np.array(value, order="C")
    return value


def copied(value: Any) -> Any:
    if isinstance(value, list):
        return [copied(item) for item in value]
    return value.copy() if isinstance(value, np.ndarray | dict) else copy.copy(value)


def _references(holder: Sequence[Any], index: int) -> int:
    return sys.getrefcount(holder[index])


_ONLY_HOLDER = _references([object()], 0)


def unshared(holder: Sequence[Any], index: int, fresh: set[int]) -> Any:
    """`holder[index]`, or a copy if anything else can reach it or its memory, as an input or a weight might.

    `fresh` has the identities of arrays that this run has filled and not yet handed over.
    """
    if id(holder[index]) in fresh:
        fresh.remove(id(holder[index]))
        return holder[index]
    if _references(holder, index) > _ONLY_HOLDER or (kind := type(value := holder[index])) not in _CONTAINERS:
        return copied(holder[index])
    if kind is list:
        if value and type(value[0]) is dict and max(map(sys.getrefcount, value)) <= _ONLY_HOLDER:
            return value
        return [unshared(value, number, fresh) for number in range(len(value))]
    return value if kind is dict or ((flags := value.flags).owndata and flags.writeable) else copied(value)


def content_digest(value: Any) -> str:
    array = on_host(value)
    return digest(str(array.shape), repr(array.tolist()) if array.dtype.hasobject else array.tobytes())


@cache
def dtype_named(name: str) -> np.dtype[Any]:
    """The reverse of `dtype.name`."""
    if name in np.sctypeDict:
        return np.dtype(name)
    import ml_dtypes

    return np.dtype(getattr(ml_dtypes, name))
