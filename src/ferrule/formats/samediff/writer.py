"""From records to bytes, in either layout."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

import flatbuffers
import numpy as np

from ferrule.errors import FerruleError, LimitError, UnsupportedError
from ferrule.formats.samediff.arrays import encoded, number_of
from ferrule.formats.samediff.reader import MAX_BYTES
from ferrule.formats.samediff.records import (
    GRAPH_SLOTS,
    KINDS,
    NODE_SLOTS,
    VARIABLE_SLOTS,
    Encoding,
    FlatGraph,
    FlatNode,
    TensorId,
    Variable,
)
from ferrule.ir import Array

# A field is an offset, or a scalar with the name of its type in `flatbuffers`, or None to leave it out.
Field = int | tuple[str, Any] | None

_ANY_DEVICE = ("Int32", -1)
_PROPERTY_SLOTS = {bool: 5, str: 6}


class _Writer:
    def __init__(self, encoding: Encoding, variables: Sequence[Variable]) -> None:
        width = 4 if encoding.is_legacy else 0
        size = sum(v.array.size * (width or v.array.itemsize) for v in variables if v.array is not None)
        if size > MAX_BYTES:
            raise _too_large()
        self.encoding, self.builder = encoding, flatbuffers.Builder(min(size + 512 * len(variables) + 1024, MAX_BYTES))

    def table(self, fields: Mapping[int, Field]) -> int:
        builder = self.builder
        builder.StartObject(max(fields, default=-1) + 1)
        for slot, field in fields.items():
            if isinstance(field, tuple):
                # Even a zero is stored, since the place of the device tells the layouts apart.
                getattr(builder, f"Prepend{field[0]}")(field[1])
                builder.Slot(slot)
            elif field is not None:
                builder.PrependUOffsetTRelativeSlot(slot, field, 0)
        return builder.EndObject()

    def named(self, slots: Mapping[str, int], **fields: Field) -> int:
        """A table with those of `fields` that the layout has."""
        return self.table({slots[name]: field for name, field in fields.items() if name in slots})

    def numbers(self, values: Any, dtype: Any) -> int:
        return self.builder.CreateNumpyVector(np.asarray(values, dtype))

    def offsets(self, items: Sequence[int]) -> int:
        self.builder.StartVector(4, len(items), 4)
        for item in reversed(items):
            self.builder.PrependUOffsetTRelative(item)
        return self.builder.EndVector()

    def string(self, text: str) -> int:
        return self.builder.CreateString(text.encode(errors="backslashreplace"))

    def strings(self, texts: Sequence[str]) -> int | None:
        return self.offsets([self.string(text) for text in texts]) if texts else None

    def pair(self, id: TensorId) -> int:
        return self.table({0: ("Int32", id[0]), 1: ("Int32", id[1])})

    def array(self, array: Array | None) -> int | None:
        if array is None:
            return None
        info, data, number = encoded(array, self.encoding)
        fields: list[Field] = [self.numbers(info, np.int64), self.numbers(data, np.uint8) if len(data) else None]
        return self.table(dict(enumerate([*fields, ("Int8", number), ("Int8", self.encoding.byte_order == "big")])))

    def variable(self, variable: Variable) -> int:
        try:
            if self.encoding.is_legacy and variable.control_dependencies:
                raise UnsupportedError("the legacy layout has no control dependencies; use the current one")
            if not all(-(1 << 31) <= number < 1 << 31 for number in (*variable.id, variable.device)):
                raise UnsupportedError(f"its id {variable.id} and device {variable.device} must fit 32 bits")
            return self.named(
                VARIABLE_SLOTS[self.encoding.is_legacy],
                id=self.pair(variable.id),
                name=self.string(variable.name),
                dtype=None if variable.dtype is None else ("Int8", number_of(variable.dtype)),
                shape=None if variable.shape is None else self.numbers(variable.shape, np.int64),
                ndarray=self.array(variable.array),
                device=("Int32", variable.device),
                variabletype=("Int8", KINDS.index(variable.kind)),
                controlDeps=self.strings(variable.control_dependencies),
                controlDepForOp=self.strings(variable.waiting_ops),
                controlDepsForVar=self.strings(variable.waiting_variables),
            )
        except FerruleError as error:
            raise type(error)(f'variable "{variable.name}": {error}') from None

    def property(self, name: str, value: str | bool) -> int:
        items = self.strings([value]) if isinstance(value, str) else self.numbers([value], np.bool_)
        return self.table({0: self.string(name), _PROPERTY_SLOTS[type(value)]: items})

    def node(self, node: FlatNode, positions: Mapping[TensorId, int]) -> int:
        arguments, is_legacy = node.arguments, self.encoding.is_legacy
        outputs = [positions.get((node.id, index), 0) for index in range(len(node.output_names))]
        scalar = ("Float32", node.scalar.item()) if is_legacy and node.scalar is not None else self.array(node.scalar)
        return self.named(
            NODE_SLOTS[is_legacy],
            id=("Int32", node.id),
            name=self.string(node.name),
            opType=("Int8", node.op_type),
            opNum=("Int64", node.op_number),
            properties=self.offsets([self.property(*pair) for pair in node.properties]),
            input=self.numbers([], np.int32),
            inputPaired=self.offsets([self.pair(source) for source in node.inputs]),
            output=self.numbers(outputs, np.int32),
            extraParams=self.numbers(arguments.floats, np.float64),
            extraInteger=self.numbers(arguments.integers, np.int64),
            extraBools=self.numbers(arguments.booleans, np.bool_),
            dimensions=self.numbers(arguments.dimensions, np.int32),
            device=_ANY_DEVICE,
            scope_name=self.string(""),
            outputNames=self.strings(node.output_names),
            opName=self.string(node.op_name),
            outputTypes=self.numbers(arguments.types, np.int8),
            scalar=scalar,
            varControlDeps=self.strings(node.control_dependencies),
            extraTypes=self.numbers(arguments.type_arguments, np.int8),
        )

    def graph(self, graph: FlatGraph) -> int:
        variables = [v for v in graph.variables if v.kind != "computed" or not self.encoding.is_legacy]
        positions = {variable.id: position for position, variable in enumerate(variables)}
        return self.named(
            GRAPH_SLOTS,
            variables=self.offsets([self.variable(variable) for variable in variables]),
            nodes=self.offsets([self.node(node, positions) for node in graph.nodes]),
            outputs=self.offsets([self.pair(output) for output in graph.outputs]),
            configuration=self.table({}),
            placeholders=self.strings(graph.placeholders),
            lossVariables=self.strings(graph.loss_variables),
            trainingConfig=self.string(graph.training_config) if graph.training_config else None,
        )


def _too_large() -> LimitError:
    return LimitError("the file would be larger than 2 GB, where a FlatBuffer ends; use .ferrule or .onnx")


def to_bytes(root: FlatGraph | Variable, encoding: Encoding) -> bytes:
    writer = _Writer(encoding, [root] if isinstance(root, Variable) else root.variables)
    try:
        offset = writer.variable(root) if isinstance(root, Variable) else writer.graph(root)
        (writer.builder.FinishSizePrefixed if encoding.size_prefix else writer.builder.Finish)(offset)
    except flatbuffers.builder.BuilderSizeError:
        raise _too_large() from None
    return bytes(writer.builder.Output())
