"""The enumerations of `onnxruntime.quantization`. Saved configurations hold their names."""

from __future__ import annotations

from enum import Enum
from typing import Self


class _Named(Enum):
    def __str__(self) -> str:
        return self.name

    @classmethod
    def from_string(cls, name: str) -> Self:
        if name not in cls.__members__:
            raise ValueError(f"there is no {cls.__name__} {name!r}; choose from {', '.join(cls.__members__)}")
        return cls[name]


class QuantizationMode(_Named):
    IntegerOps = 0
    QLinearOps = 1


class QuantFormat(_Named):
    QOperator = 0
    QDQ = 1


class QuantType(_Named):
    QInt8 = 0
    QUInt8 = 1
    QFLOAT8E4M3FN = 2
    QInt16 = 3
    QUInt16 = 4
    QInt4 = 5
    QUInt4 = 6
