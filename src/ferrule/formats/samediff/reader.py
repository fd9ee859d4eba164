"""From bytes to records, in either layout."""

from __future__ import annotations

import os
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any, TypeAlias

import numpy as np

from ferrule.errors import FerruleError, LimitError, MissingFileError, ModelError, UnsupportedError
from ferrule.formats.flatbuffer import Table, root_table
from ferrule.formats.samediff.arrays import DTYPES, read_array
from ferrule.formats.samediff.records import (
    GRAPH_SLOTS,
    KINDS,
    NODE_SLOTS,
    VARIABLE_SLOTS,
    Arguments,
    FlatGraph,
    FlatNode,
    TensorId,
    Variable,
)
from ferrule.ir import Array

Source: TypeAlias = str | os.PathLike[str] | bytes | bytearray | memoryview

MAX_BYTES = (1 << 31) - 1
# Builders work from the back, so the root table, which is made last, lies near the front.
_FARTHEST_ROOT = 1 << 16
_CONTAINER_MAGIC = b"SDNB"


def _without_prefix(data: Any) -> memoryview:
    """A root offset cannot lead to the last four bytes, so a first word that does is a size."""
    view = memoryview(data).cast("B")
    return view[4:] if len(view) > 4 and int.from_bytes(view[:4], "little") == len(view) - 4 else view


def is_samediff(data: Any) -> bool:
    """Whether the whole content of a file looks like a FlatGraph. The format has no magic number."""
    view = _without_prefix(data)
    if view[:4] == _CONTAINER_MAGIC:
        return True
    try:
        if int.from_bytes(view[:4], "little") >= _FARTHEST_ROOT:
            return False
        root = root_table(view, "")
        return root.table_at(GRAPH_SLOTS["variables" if root.length(GRAPH_SLOTS["variables"]) else "nodes"], 0).has(0)
    except ModelError:
        return False


def _open(source: Source) -> tuple[Table, str]:
    if isinstance(source, str | os.PathLike):
        path, label = Path(source), os.fspath(source)
        if not path.is_file():
            raise MissingFileError(f"there is no file {label}; check the path")
        if path.stat().st_size > MAX_BYTES + 4:
            raise LimitError(f"{label} is larger than 2 GB, where a FlatBuffer ends, so it is not a SameDiff file")
        source = path.read_bytes()
    else:
        label = "the SameDiff buffer"
    view = _without_prefix(source)
    if view[:4] in (_CONTAINER_MAGIC, b"PK\x03\x04"):
        raise UnsupportedError(f"{label} is an .sdnb or ZIP container; save it as .fb, with SameDiff's asFlatFile")
    return root_table(view, label), label


@contextmanager
def _reading(label: str, what: str) -> Iterator[None]:
    try:
        yield
    except FerruleError as error:
        raise (error if label in str(error) else type(error)(f"{label}, {what}: {error}")) from None


def _is_legacy(variable: Table) -> bool:
    if any(map(variable.has, range(len(VARIABLE_SLOTS[True]), len(VARIABLE_SLOTS[False])))):
        return False
    if variable.scalar(VARIABLE_SLOTS[True]["device"], "i") < 0:
        return True
    try:  # The device is not "any", so only the place of the array can tell.
        return _array(variable, VARIABLE_SLOTS[True]["ndarray"]) is not None
    except FerruleError:
        return False


def _array(table: Table, slot: int) -> Array | None:
    return None if (found := table.table(slot)) is None else read_array(found)


def _pair(table: Table | None) -> TensorId:
    return (0, 0) if table is None else (table.scalar(0, "i"), table.scalar(1, "i"))


def _numbers(table: Table, slot: int | None, dtype: Any) -> tuple[Any, ...]:
    return () if slot is None else tuple(table.array(slot, dtype).tolist())


def _strings(table: Table, slot: int | None) -> tuple[str, ...]:
    return () if slot is None else tuple(table.strings(slot))


def _variable(table: Table, is_legacy: bool, label: str) -> Variable:
    slots = VARIABLE_SLOTS[is_legacy]
    name = table.string(slots["name"])
    with _reading(label, f'variable "{name}"'):
        array = _array(table, slots["ndarray"])
        # The legacy layout has no kinds, and lets the caller replace any value.
        kind = KINDS.index("placeholder") if is_legacy else table.scalar(slots["variabletype"], "b")
        if not 0 <= kind < len(KINDS):
            raise ModelError(f"its kind is number {kind}, which does not exist")
        return Variable(
            name,
            array,
            _pair(table.table(slots["id"])),
            KINDS[kind],
            array.dtype if array is not None else DTYPES.get(5 if is_legacy else table.scalar(slots["dtype"], "b")),
            _numbers(table, slots["shape"], np.int64) if table.has(slots["shape"]) else None,
            table.scalar(slots["device"], "i"),
            *(_strings(table, slots.get(field)) for field in ("controlDeps", "controlDepForOp", "controlDepsForVar")),
        )


def _node(table: Table, is_legacy: bool, label: str) -> FlatNode:
    slots = NODE_SLOTS[is_legacy]
    name, output_names = table.string(slots["name"]), _strings(table, slots["outputNames"])
    with _reading(label, f'node "{name}"'):
        scalar = (
            np.array(table.scalar(slots["scalar"], "f"), np.float32) if is_legacy else _array(table, slots["scalar"])
        )
    types = _numbers(table, slots.get("outputTypes"), np.int8)
    count = len(output_names)
    arguments = Arguments(
        _numbers(table, slots["extraInteger"], np.int64),
        _numbers(table, slots["extraParams"], np.float64),
        tuple(map(bool, _numbers(table, slots.get("extraBools"), np.uint8))),
        _numbers(table, slots["dimensions"], np.int32),
        types + (0,) * (count - len(types)),
        _numbers(table, slots.get("extraTypes"), np.int8),
    )
    paired = tuple(map(_pair, table.tables(slots["inputPaired"])))
    return FlatNode(
        table.scalar(slots["id"], "i"),
        name,
        table.scalar(slots["opType"], "b"),
        table.scalar(slots["opNum"], "q"),
        table.string(slots["opName"]),
        paired or tuple((source, 0) for source in _numbers(table, slots["input"], np.int32)),
        arguments,
        output_names,
        scalar,
        _strings(table, slots.get("controlDeps")) + _strings(table, slots.get("varControlDeps")),
    )


def read_graph(source: Source) -> FlatGraph:
    root, label = _open(source)
    variables = root.tables(GRAPH_SLOTS["variables"])
    layouts = set(map(_is_legacy, variables))
    if len(layouts) > 1:
        raise ModelError(f"{label} mixes the two layouts of variables: it is damaged, or from a snapshot of late 2018")
    is_legacy = True in layouts
    return FlatGraph(
        [_variable(table, is_legacy, label) for table in variables],
        [_node(table, is_legacy, label) for table in root.tables(GRAPH_SLOTS["nodes"])],
        [_pair(table) for table in root.tables(GRAPH_SLOTS["outputs"])],
        root.strings(GRAPH_SLOTS["placeholders"]),
        root.strings(GRAPH_SLOTS["lossVariables"]),
        root.string(GRAPH_SLOTS["trainingConfig"]),
        is_legacy,
    )


def read_variable(source: Source) -> Variable:
    """A buffer or file whose root is one FlatVariable, in either layout, with or without a size prefix."""
    root, label = _open(source)
    return _variable(root, _is_legacy(root), label)


class _Variables(dict[str, Variable]):
    def __missing__(self, key: str) -> Variable:
        name, _, index = key.rpartition(":")
        if (first := self.get(name)) is not None and index.isdecimal():
            for variable in self.values():
                if variable.id == (first.id[0], int(index)):
                    return variable
        raise KeyError(key)


def read_variables(source: Source) -> dict[str, Variable]:
    """Every variable of a graph file by name, whatever its ops are. Indexing also takes `name:index`."""
    return _Variables((variable.name, variable) for variable in read_graph(source).variables)
