"""Between the names that sessions give to types, and the types of NumPy, PyTorch and ONNX."""

from __future__ import annotations

from importlib import import_module
from typing import TYPE_CHECKING, Any

import numpy as np

from ferrule.errors import FeedError
from ferrule.formats.onnx.element_types import NAMES, NUMBERS
from ferrule.runtime.values import dtype_named

if TYPE_CHECKING:
    from ferrule.ir import DType
    from ferrule.ort.session import InferenceSession, NodeArg

_DTYPES = {f"tensor({name})": dtype for dtype, name in NAMES.items()}


def _dtype(ort_type: str) -> DType:
    if ort_type not in _DTYPES:
        raise FeedError(f"{ort_type!r} is no tensor type; give one such as 'tensor(float)'")
    return _DTYPES[ort_type]


def _type_among(values: list[NodeArg], name: str) -> str:
    for value in values:
        if value.name == name:
            return value.type
    raise FeedError(f"the name {name!r} is not among {[value.name for value in values]}")


def _types(session: InferenceSession) -> dict[str, str]:
    return {value.name: value.type for value in session.get_inputs() + session.get_outputs()}


class TypeHelper:
    @staticmethod
    def get_input_type(ort_session: InferenceSession, name: str) -> str:
        return _type_among(ort_session.get_inputs(), name)

    @staticmethod
    def get_output_type(ort_session: InferenceSession, name: str) -> str:
        return _type_among(ort_session.get_outputs(), name)

    @staticmethod
    def ort_type_to_numpy_type(ort_type: str) -> type:
        return bool if ort_type == "tensor(bool)" else _dtype(ort_type).type

    @staticmethod
    def ort_type_to_onnx_type(ort_type: str) -> int:
        return NUMBERS[_dtype(ort_type)]

    @staticmethod
    def ort_type_to_torch_type(ort_type: str) -> Any:
        return TypeHelper.numpy_type_to_torch_type(_dtype(ort_type))

    @staticmethod
    def numpy_type_to_torch_type(numpy_type: Any) -> Any:
        torch, name = import_module("torch"), np.dtype(numpy_type).name
        if not isinstance(found := getattr(torch, name, None), torch.dtype):
            raise FeedError(f"PyTorch has no element type {name}; use NumPy arrays")
        return found

    @staticmethod
    def torch_type_to_numpy_type(torch_type: Any) -> type:
        name = str(torch_type).removeprefix("torch.")
        return bool if name == "bool" else dtype_named(name).type

    @staticmethod
    def get_io_numpy_type_map(ort_session: InferenceSession) -> dict[str, type]:
        return {name: TypeHelper.ort_type_to_numpy_type(type) for name, type in _types(ort_session).items()}

    @staticmethod
    def get_io_onnx_type_map(ort_session: InferenceSession) -> dict[str, int]:
        return {name: TypeHelper.ort_type_to_onnx_type(type) for name, type in _types(ort_session).items()}

    @staticmethod
    def get_io_torch_type_map(ort_session: InferenceSession) -> dict[str, Any]:
        return {name: TypeHelper.ort_type_to_torch_type(type) for name, type in _types(ort_session).items()}
