"""DLPack capsules, and those in main memory as arrays, with the element types that NumPy's import lacks."""

from __future__ import annotations

import ctypes
from ctypes import c_int32, c_int64, c_uint8, c_uint16, c_uint64, c_void_p
from types import SimpleNamespace
from typing import TYPE_CHECKING, Any

import numpy as np

from ferrule.runtime.values import dtype_named

if TYPE_CHECKING:
    from numpy.typing import NDArray

_UNSIGNED = 1
# By DLPack's code for the type, and its width.
_NARROW_FLOATS = {
    (4, 16): "bfloat16",
    (10, 8): "float8_e4m3fn",
    (11, 8): "float8_e4m3fnuz",
    (12, 8): "float8_e5m2",
    (13, 8): "float8_e5m2fnuz",
    (14, 8): "float8_e8m0fnu",
}
# Where the DLTensor lies in each kind of capsule.
_OFFSETS = {b"dltensor": 0, b"dltensor_versioned": 32}
_is_valid = ctypes.PYFUNCTYPE(ctypes.c_int, ctypes.py_object, ctypes.c_char_p)(("PyCapsule_IsValid", ctypes.pythonapi))
_pointer = ctypes.PYFUNCTYPE(c_void_p, ctypes.py_object, ctypes.c_char_p)(("PyCapsule_GetPointer", ctypes.pythonapi))


class Tensor(ctypes.Structure):
    """DLTensor."""

    _fields_ = (
        ("data", c_void_p),
        ("device_type", c_int32),
        ("device_id", c_int32),
        ("ndim", c_int32),
        ("code", c_uint8),
        ("bits", c_uint8),
        ("lanes", c_uint16),
        ("shape", ctypes.POINTER(c_int64)),
        ("strides", ctypes.POINTER(c_int64)),
        ("byte_offset", c_uint64),
    )


def tensor_in(capsule: Any, kind: bytes = b"dltensor") -> Tensor:
    return Tensor.from_address(_pointer(capsule, kind) + _OFFSETS[kind])


def _head(capsule: Any) -> Tensor:
    """Of either kind of capsule."""
    for kind in _OFFSETS:
        if _is_valid(capsule, kind):
            return tensor_in(capsule, kind)
    raise TypeError(f"a {type(capsule).__name__} is not an unused DLPack capsule; export the tensor again")


class Capsule:
    """A bare capsule behind the protocol that importers ask for."""

    def __init__(self, capsule: Any) -> None:
        head = _head(capsule)
        self.capsule, self.device = capsule, (head.device_type, head.device_id)
        self.is_versioned = bool(_is_valid(capsule, b"dltensor_versioned"))

    def __dlpack__(self, **options: Any) -> Any:
        return self.capsule

    def __dlpack_device__(self) -> tuple[int, int]:
        return self.device


class _AsUnsigned:
    """Exports narrow floats as integers of their width, and remembers what they were."""

    def __init__(self, tensor: Any) -> None:
        self.tensor = tensor
        self.dtype_name: str | None = None

    def __dlpack__(self, **options: Any) -> Any:
        head = _head(capsule := self.tensor.__dlpack__(**options))
        self.dtype_name = _NARROW_FLOATS.get((head.code, head.bits))
        if self.dtype_name:
            head.code = _UNSIGNED
        return capsule


def from_dlpack(tensor: Any) -> NDArray[Any]:
    """An array that shares the tensor's memory."""
    exporter: Any = _AsUnsigned(tensor)
    array = np.from_dlpack(exporter)
    if isinstance(tensor, Capsule) and not tensor.is_versioned:
        # Such a capsule cannot say that it is read-only, so NumPy takes it to be. Its other importers do not.
        layout = array.__array_interface__ | {"data": (array.ctypes.data, False)}
        array = np.asarray(SimpleNamespace(__array_interface__=layout, owner=array))
    return array.view(dtype_named(exporter.dtype_name)) if exporter.dtype_name else array
