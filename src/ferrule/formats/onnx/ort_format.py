"""From ONNX Runtime's .ort format, a FlatBuffer of an ONNX model, to records. The slots are those of ort.fbs."""

from __future__ import annotations

from typing import Any

import numpy as np

from ferrule.errors import FerruleError, ModelError, UnsupportedError
from ferrule.formats.flatbuffer import Table, root_table
from ferrule.formats.onnx.element_types import NAMES, dtype_of
from ferrule.formats.onnx.records import (
    Declared,
    GraphRecord,
    ModelRecord,
    NodeRecord,
    check_nesting,
    domain_named,
    node_label,
    without_trailing_blanks,
)
from ferrule.formats.onnx.tensors import TensorReader, checked_shape, densified, elements_of
from ferrule.ir import Array
from ferrule.ir.types import STRING

_ADVICE = "load the .onnx file that it was converted from"


def read_ort_format(content: bytes, where: str, tensors: TensorReader) -> ModelRecord:
    model = _required(root_table(content, f"{where}, which is in ORT format,"), 1, "model")
    graph = _graph(_required(model, 7, "graph"), tensors, 0)
    graph.require_closed()
    tensors.require_all_used()
    about = {
        "producer_name": model.string(2),
        "graph_name": "",
        "graph_description": model.string(8),
        "domain": model.string(4),
        "description": model.string(6),
        "version": model.scalar(5, "q"),
        "custom_metadata_map": {pair.string(0): pair.string(1) for pair in model.tables(9)},
    }
    opsets = {domain_named(opset.string(0)): opset.scalar(1, "q") for opset in model.tables(1)}
    return ModelRecord(model.scalar(0, "q"), opsets, graph, {}, about, [])


def _required(table: Table, slot: int, what: str) -> Table:
    if (child := table.table(slot)) is None:
        raise ModelError(f"the model is in ORT format, and lacks a {what}; convert it again, or {_ADVICE}")
    return child


def _graph(table: Table, tensors: TensorReader, depth: int) -> GraphRecord:
    check_nesting(depth)
    types = {value.string(0): value.table(2) for value in table.tables(1)}
    inputs, outputs = ([(name, _declared(types.get(name), 0)) for name in table.strings(slot)] for slot in (5, 6))
    stored = {tensor.string(0): _tensor(tensor) for tensor in table.tables(0)}
    for sparse in table.tables(7):
        values, indices = _required(sparse, 0, "sparse tensor's values"), _required(sparse, 1, "sparse tensor's index")
        name = values.string(0)
        stored[name] = densified(name, _tensor(values), _tensor(indices), _integers(sparse, 2))
    nodes = [_node(node, position, tensors, depth) for position, node in enumerate(table.tables(2))]
    return GraphRecord("", inputs, outputs, {name: tensors.or_supplied(name, x) for name, x in stored.items()}, nodes)


def _node(table: Table, position: int, tensors: TensorReader, depth: int) -> NodeRecord:
    op_type = table.string(5)
    label = node_label(op_type, table.string(0), position)
    if table.scalar(6, "i"):
        raise UnsupportedError(f"{label} was compiled for one provider when it was saved in ORT format; {_ADVICE}")
    inputs, outputs = (without_trailing_blanks(table.strings(slot)) for slot in (8, 9))
    attributes = {attribute.string(0): _attribute(attribute, tensors, depth) for attribute in table.tables(10)}
    return NodeRecord(label, domain_named(table.string(2)), op_type, "", inputs, outputs, attributes)


def _attribute(table: Table, tensors: TensorReader, depth: int) -> Any:
    match table.scalar(2, "i"):
        case 1:
            return table.scalar(3, "f", 0.0)
        case 2:
            return table.scalar(4, "q")
        case 3:
            return table.string(5)
        case 4:
            return _tensor(_required(table, 6, "tensor"))
        case 5:
            return _graph(_required(table, 7, "subgraph"), tensors, depth + 1)
        case 6:
            return tuple(table.array(8, np.float32).tolist())
        case 7:
            return _integers(table, 9)
        case 8:
            return tuple(table.strings(10))
        case 9:
            return tuple(map(_tensor, table.tables(11)))
        case kind:
            raise UnsupportedError(f'attribute "{table.string(0)}" has the type number {kind}, which no op takes')


def _integers(table: Table, slot: int) -> tuple[int, ...]:
    return tuple(table.array(slot, np.int64).tolist())


def _tensor(table: Table) -> Array:
    try:
        dtype = dtype_of(table.scalar(3, "i"))
        # The copy is aligned, and does not hold the whole file in memory.
        data = np.array(table.strings(5), STRING) if dtype == STRING else table.array(4, np.uint8).copy()
        array = elements_of(data, dtype, checked_shape(_integers(table, 2), dtype))
    except FerruleError as error:
        raise type(error)(f'tensor "{table.string(0)}": {error}') from None
    array.flags.writeable = False
    return array


def _size(dimension: Table) -> int | str | None:
    if (value := dimension.table(0)) is None:
        return None
    size = value.scalar(1, "q")
    return size if value.scalar(0, "b") == 1 and size >= 0 else value.string(2) or None


def _declared(table: Table | None, depth: int) -> Declared:
    check_nesting(depth)
    if table is None or (value := table.table(2)) is None:
        return Declared()
    match table.scalar(1, "B"):
        case 1:
            dtype, shape = dtype_of(value.scalar(0, "i")), value.table(1)
            sizes = None if shape is None else tuple(map(_size, shape.tables(0)))
            return Declared("tensor", dtype, sizes, f"tensor({NAMES[dtype]})")
        case 2:
            item = _declared(value.table(0), depth + 1)
            return Declared("sequence", item.dtype if item.kind == "tensor" else None, None, f"seq({item.text})")
        case 3:
            key, item = dtype_of(value.scalar(0, "i")), _declared(value.table(1), depth + 1)
            return Declared("map", item.dtype, None, f"map({NAMES[key]},{item.text})")
    return Declared()
