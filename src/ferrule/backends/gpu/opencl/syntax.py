"""The types and operands of the builder's instructions, spelt in OpenCL C.

LLVM's integers have no sign, so each is held unsigned and wraps alike. A vector of booleans is a vector of ints that
are 0 or -1. A vector of a width that OpenCL lacks is held in the next wider one, whose spare lanes mean nothing.
"""

from __future__ import annotations

import math
import re
import struct
from dataclasses import dataclass
from functools import cache, cached_property

_C_NAMES = {"i1": "int", "i8": "uchar", "i16": "ushort", "i32": "uint", "i64": "ulong", "half": "ushort"}
_BYTES = {"i1": 4, "i8": 1, "i16": 2, "i32": 4, "i64": 8, "half": 2, "float": 4, "double": 8}
_SIGNED = {1: "char", 2: "short", 4: "int", 8: "long"}

TYPE = r"(?:<\d+ x \w+>|\bi\d+|\bhalf|\bfloat|\bdouble|\bptr)"
VALUE = r"(?:splat \([^)]*\)|<[^>]*>|[^\s,)>]+)"
_OPERAND = re.compile(f"({TYPE}) ({VALUE})")


@dataclass(frozen=True)
class Type:
    element: str
    lanes: int = 1

    @cached_property
    def width(self) -> int:
        return 1 << (self.lanes - 1).bit_length()

    @property
    def suffix(self) -> str:
        return "" if self.lanes == 1 else str(self.width)

    @property
    def bytes(self) -> int:
        return _BYTES[self.element]

    @property
    def scalar(self) -> Type:
        return Type(self.element)

    @property
    def is_mask(self) -> bool:
        return self.element == "i1" and self.lanes > 1

    @cached_property
    def name(self) -> str:
        return "bool" if self == Type("i1") else _C_NAMES.get(self.element, self.element) + self.suffix

    @property
    def signed(self) -> str:
        """The signed integer of the same size."""
        return _SIGNED[self.bytes] + self.suffix

    def of_lanes(self, items: list[str]) -> str:
        """From one scalar for each lane, or one for all."""
        if self.lanes == 1:
            return items[0]
        if self.is_mask:
            items = [f"-(int)({item})" for item in items]
        spare = items[:1] * (self.width - len(items)) if len(items) > 1 else []
        return f"(({self.name})({', '.join(items + spare)}))"


@dataclass(frozen=True)
class Operand:
    type: Type
    text: str

    def __str__(self) -> str:
        return self.text

    @property
    def signed(self) -> str:
        return f"as_{self.type.signed}({self.text})"

    def lane(self, index: int) -> Operand:
        if self.type.lanes == 1:
            return self
        text = f"{self.text}.s{index:x}"
        return Operand(self.type.scalar, f"({text} != 0)" if self.type.is_mask else text)


@cache
def parse_type(text: str) -> Type:
    if not text.startswith("<"):
        return Type(text)
    lanes, _, element = text[1:-1].split()
    return Type(element, int(lanes))


def _number(element: str, text: str) -> str:
    if element == "i1":
        return text
    if element not in ("float", "double"):
        type = Type(element)
        return f"(({type.name}){int(text) % (1 << 8 * type.bytes)}{'UL' if type.bytes == 8 else 'U'})"
    (value,) = struct.unpack(">d", bytes.fromhex(text[2:]))
    if not math.isfinite(value):
        return f"(({element}){'NAN' if math.isnan(value) else '-' * (value < 0) + 'INFINITY'})"
    return f"({value.hex()}{'f' * (element == 'float')})"


def operand(type: Type, text: str) -> Operand:
    if text.startswith("%"):
        return Operand(type, text[1:])
    if text in ("poison", "zeroinitializer"):
        return Operand(type, f"(({type.name})(0))")
    if type.lanes == 1:
        return Operand(type, _number(type.element, text))
    return Operand(type, type.of_lanes([item.text for item in operands(text)]))


def operands(text: str) -> list[Operand]:
    """Each value in `text` that follows its type."""
    return [operand(parse_type(type), value) for type, value in _OPERAND.findall(text)]
