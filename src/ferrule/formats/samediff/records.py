"""What a SameDiff file says, as plain records that are the same for both layouts."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple, TypeAlias

import numpy as np

from ferrule.errors import UnsupportedError
from ferrule.formats.variables import Kind
from ferrule.ir import Array, DType
from ferrule.ir.types import STRING

# The id of a stored value or of a node, and the index of the output.
TensorId: TypeAlias = tuple[int, int]
# In the order of the VarType enum.
KINDS: tuple[Kind, ...] = ("trainable", "constant", "computed", "placeholder")


@dataclass(frozen=True, eq=False)
class Variable:
    """A FlatVariable. `dtype` defaults to the array's. In `shape`, which placeholders have, -1 is any size."""

    name: str
    array: Array | None = None
    id: TensorId = (1, 0)
    kind: Kind = "constant"
    dtype: DType | None = None
    shape: tuple[int, ...] | None = None
    device: int = -1
    # By name: what must have run before this value is available, and the ops and variables that wait for it.
    control_dependencies: tuple[str, ...] = ()
    waiting_ops: tuple[str, ...] = ()
    waiting_variables: tuple[str, ...] = ()

    def __post_init__(self) -> None:
        if self.kind not in KINDS:
            raise UnsupportedError(f"there is no kind of variable {self.kind!r}; choose from {', '.join(KINDS)}")
        if self.array is not None:
            array = np.asarray(self.array)
            native = STRING if array.dtype.kind == "U" else array.dtype
            array = array.astype(native if native.isnative else native.newbyteorder("="), copy=False)
            object.__setattr__(self, "array", array)
        dtype = self.dtype if self.dtype is not None or self.array is None else self.array.dtype
        object.__setattr__(self, "dtype", None if dtype is None else np.dtype(dtype))


class Arguments(NamedTuple):
    """A node's settings. `types` has the DType number of each output, with 0 where it is not stated."""

    integers: tuple[int, ...] = ()
    floats: tuple[float, ...] = ()
    booleans: tuple[bool, ...] = ()
    dimensions: tuple[int, ...] = ()
    types: tuple[int, ...] = ()
    type_arguments: tuple[int, ...] = ()

    def integer(self, index: int, default: int = 0) -> int:
        return self.integers[index] if index < len(self.integers) else default

    def real(self, index: int, default: float) -> float:
        return self.floats[index] if index < len(self.floats) else default

    def flag(self, index: int, default: bool = False) -> bool:
        return self.booleans[index] if index < len(self.booleans) else default


@dataclass(frozen=True, eq=False)
class FlatNode:
    id: int
    name: str
    op_type: int
    op_number: int
    op_name: str
    inputs: tuple[TensorId, ...]
    arguments: Arguments
    output_names: tuple[str, ...] = ()
    scalar: Array | None = None
    control_dependencies: tuple[str, ...] = ()
    # Copies of the Java op's fields. They are written for the JVM, and not read, since they can be stale.
    properties: tuple[tuple[str, str | bool], ...] = ()


@dataclass(frozen=True, eq=False)
class FlatGraph:
    variables: Sequence[Variable]
    nodes: Sequence[FlatNode]
    outputs: Sequence[TensorId] = ()
    placeholders: Sequence[str] = ()
    loss_variables: Sequence[str] = ()
    training_config: str = ""
    is_legacy: bool = False


@dataclass(frozen=True)
class Encoding:
    """How records become bytes. The defaults are what ND4J writes."""

    layout: str = "current"
    size_prefix: bool = False
    byte_order: str = "big"
    array_order: str = "C"

    def __post_init__(self) -> None:
        choices = {"layout": ("current", "legacy"), "byte_order": ("big", "little"), "array_order": ("C", "F")}
        for option, allowed in choices.items():
            if (value := getattr(self, option)) not in allowed:
                raise UnsupportedError(f"there is no {option} {value!r}; choose {allowed[0]!r} or {allowed[1]!r}")

    @property
    def is_legacy(self) -> bool:
        return self.layout == "legacy"


def _slots(names: str) -> dict[str, int]:
    return {name: slot for slot, name in enumerate(names.split())}


# Fields were inserted in the middle of these two tables, so each has a list of slots for either layout.
_NODE_START = "id name opType opNum properties input inputPaired"
VARIABLE_SLOTS = {
    False: _slots("id name dtype shape ndarray device variabletype controlDeps controlDepForOp controlDepsForVar"),
    True: _slots("id name shape ndarray device"),
}
NODE_SLOTS = {
    False: _slots(
        f"""{_NODE_START} output extraParams extraInteger extraBools dimensions device scope_id scope_name outputNames
        opName outputTypes scalar controlDeps varControlDeps controlDepFor extraTypes"""
    ),
    True: _slots(
        f"""{_NODE_START} dataType output extraParams extraInteger dimensions device scalar scope_id scope_name
        outputNames opName"""
    ),
}
GRAPH_SLOTS = _slots("id variables nodes outputs configuration placeholders lossVariables trainingConfig")
