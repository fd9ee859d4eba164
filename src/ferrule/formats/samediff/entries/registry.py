"""The table of ND4J's ops, and what many entries share.

An entry takes the node's `Arguments` and then its inputs, and returns one value or several. Like an ONNX entry it asks
for the ranks and elements that it needs, and is called again later if the answer is `Undecided`.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import TypeVar

from ferrule.formats.samediff.arrays import DTYPES
from ferrule.formats.samediff.records import Arguments
from ferrule.ir import DType, Output, Size, TensorType
from ferrule.ir.conditions import assumed, at_least
from ferrule.ir.node import ancestors
from ferrule.ir.sizes import fixed, product
from ferrule.ops.checks import require
from ferrule.ops.known import UnknownValue, known_sizes
from ferrule.ops.sources import Constant

Entry = Callable[..., Output | Sequence[Output]]
AnyEntry = TypeVar("AnyEntry", bound=Entry)

ENTRIES: dict[str, Entry] = {}
MAX_SETTINGS = 4096
# Opening a file computes no tensor larger than this, whatever a shape or an axis is made from.
_MOST_WORK = 1 << 20


def nd4j_op(*names: str) -> Callable[[AnyEntry], AnyEntry]:
    def register(entry: AnyEntry) -> AnyEntry:
        ENTRIES.update(dict.fromkeys(names, entry))
        return entry

    return register


def stated_type(arguments: Arguments, index: int = 0) -> DType | None:
    return DTYPES.get(arguments.types[index]) if index < len(arguments.types) else None


def require_cheap(*values: Output) -> None:
    """For an entry that is about to work out the elements of `values`."""
    for node in ancestors(value.node for value in values):
        type = node.tensors[0].type
        if isinstance(type, TensorType) and not isinstance(node.op, Constant):
            count = product(type.shape)
            if isinstance(count, int) and count > _MOST_WORK:
                raise UnknownValue(values[0])


def sizes_in(value: Output) -> list[Size]:
    """The elements of a shape or another setting, which legacy files store as floats."""
    count = fixed(product(value.shape))
    require(count <= MAX_SETTINGS, f"{value.type} is too large to be a shape or a setting")
    require_cheap(value)
    # A negative number may have a meaning of its own, such as "the rest".
    return [size if assumed(at_least(size), "a setting is negative") else fixed(size) for size in known_sizes(value)]


def ints_in(value: Output) -> list[int]:
    return [fixed(size) for size in sizes_in(value)]


def int_in(value: Output) -> int:
    numbers = ints_in(value)
    require(len(numbers) == 1, f"one number is expected, not {value.type}")
    return numbers[0]
