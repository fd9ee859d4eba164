"""`OrtValue`: a value that is passed to and from sessions without being copied."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

import numpy as np

from ferrule.errors import RunError
from ferrule.forking import no_fork
from ferrule.ort.providers import gpu_memory, is_cuda
from ferrule.ort.translation import translated
from ferrule.runtime.dlpack import Capsule, from_dlpack

if TYPE_CHECKING:
    from ferrule.ir import Array, DType

_DLPACK_CUDA = 2


def _element_types() -> Any:
    """The module, which loads ml_dtypes. Running a session has no need of it."""
    with no_fork():
        from ferrule.formats.onnx import element_types

    return element_types


def element_dtype(element_type: Any) -> DType:
    """A NumPy type, or ONNX's number for one."""
    return _element_types().dtype_of(element_type) if isinstance(element_type, int) else np.dtype(element_type)


def is_on_gpu(value: Any) -> bool:
    if isinstance(value, np.ndarray) or not hasattr(value, "__dlpack_device__"):
        return False
    return value.__dlpack_device__()[0] == _DLPACK_CUDA


class OrtValue:
    """A tensor, sequence, map or empty optional. A tensor shares its memory with the array that it was made from."""

    __slots__ = ("_value",)

    def __init__(self, value: Any, numpy_obj: Array | None = None) -> None:
        self._value: Any = unwrapped(value)

    def _get_c_value(self) -> OrtValue:
        """ONNX Runtime wraps a native object, which libraries reach for. Here one class is both."""
        return self

    _ortvalue = property(_get_c_value)

    @classmethod
    def ortvalue_from_numpy(
        cls, numpy_obj: Array, device_type: str = "cpu", device_id: int = 0, vendor_id: int = -1
    ) -> OrtValue:
        # `data_ptr` promises dense rows in this machine's byte order.
        array = np.asarray(numpy_obj, order="C")
        array = array if array.dtype.isnative else array.astype(array.dtype.newbyteorder())
        return cls(gpu_memory().placed(array, device_id) if is_cuda(device_type) else array)

    @classmethod
    def ortvalue_from_numpy_with_onnx_type(cls, data: Array, onnx_element_type: int) -> OrtValue:
        """The bits of `data` as elements of another type of the same width, such as bfloat16."""
        dtype = _element_types().dtype_of(onnx_element_type)
        if dtype.itemsize != data.itemsize or dtype.hasobject or data.dtype.hasobject:
            raise translated(RunError(f"{data.dtype} elements cannot be read as {dtype}; give numbers of that width"))
        return cls(cls.ortvalue_from_numpy(data).numpy().view(dtype))

    @classmethod
    def ortvalue_from_shape_and_type(
        cls, shape: Sequence[int], element_type: Any, device_type: str = "cpu", device_id: int = 0, vendor_id: int = -1
    ) -> OrtValue:
        return cls.ortvalue_from_numpy(np.zeros(shape, element_dtype(element_type)), device_type, device_id)

    @classmethod
    def from_dlpack(cls, data: Any, is_bool_tensor: bool = False) -> OrtValue:
        """From a tensor or a capsule. Old exporters spell booleans as bytes, which `is_bool_tensor` undoes."""
        data = data if hasattr(data, "__dlpack__") else Capsule(data)
        if is_on_gpu(data):
            return cls(gpu_memory().shared(data))
        array = from_dlpack(data)
        return cls.ortvalue_from_numpy(array.view(bool) if is_bool_tensor and array.itemsize == 1 else array)

    def to_dlpack(self) -> Any:
        return self.__dlpack__()

    def _tensor(self) -> Any:
        if not self.is_tensor():
            raise translated(RunError(f"this OrtValue holds a {type(self._value).__name__}, not a tensor; use run()"))
        return self._value

    def numpy(self) -> Array:
        return np.asarray(self._tensor())

    def update_inplace(self, data: Array | OrtValue) -> None:
        source, target = data._tensor() if isinstance(data, OrtValue) else np.asarray(data), self._tensor()
        if (source.dtype, math.prod(source.shape)) != (target.dtype, math.prod(target.shape)):
            found, held = (f"{array.dtype}{list(array.shape)}" for array in (source, target))
            raise translated(RunError(f"{found} does not fit an OrtValue of {held}; make a new one"))
        if is_on_gpu(target):
            gpu_memory().overwrite(target, source)
        else:
            target[...] = np.asarray(source).reshape(target.shape)

    def shape(self) -> list[int]:
        return list(self._tensor().shape)

    def data_type(self) -> str:
        return _type_name(self._value)

    def element_type(self) -> int:
        return _element_types().NUMBERS[_dtype(self._tensor())]

    def data_ptr(self) -> int:
        return gpu_memory().address_of(self._value) if is_on_gpu(self._value) else self.numpy().ctypes.data

    def tensor_size_in_bytes(self) -> int:
        return math.prod(self.shape()) * self._value.dtype.itemsize

    def device_name(self) -> str:
        return "cuda" if is_on_gpu(self._value) else "cpu"

    def has_value(self) -> bool:
        return self._value is not None

    def is_tensor(self) -> bool:
        return isinstance(self._value, np.ndarray) or is_on_gpu(self._value)

    def is_tensor_sequence(self) -> bool:
        return isinstance(self._value, list) and all(isinstance(item, np.ndarray) for item in self._value)

    def is_sparse_tensor(self) -> bool:
        return False

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> Array:
        return np.array(self.numpy(), dtype, copy=copy)

    def __dlpack__(self, **options: Any) -> Any:
        return self._tensor().__dlpack__(**options)

    def __dlpack_device__(self) -> Any:
        return self._tensor().__dlpack_device__()


def _dtype(array: Array) -> DType:
    return np.dtype(object) if array.dtype.kind in "US" else array.dtype


def _type_name(value: Any) -> str:
    if isinstance(value, np.ndarray) or is_on_gpu(value):
        return f"tensor({_element_types().NAMES[_dtype(value)]})"
    if isinstance(value, list):
        return f"seq({_type_name(value[0]) if value else ''})"
    return "map" if isinstance(value, dict) else "optional"


def unwrapped(value: Any) -> Any:
    return value._value if isinstance(value, OrtValue) else value
