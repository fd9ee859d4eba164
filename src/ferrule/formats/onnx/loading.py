"""A whole model as a graph."""

from __future__ import annotations

import os
from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any

from ferrule.collector import collector_paused
from ferrule.errors import LimitError, ModelError
from ferrule.formats.onnx.element_types import NAMES
from ferrule.formats.onnx.importer import Context, build_nodes, constants
from ferrule.formats.onnx.precheck import precheck
from ferrule.formats.onnx.reader import read_model
from ferrule.formats.onnx.records import Declared, ModelRecord
from ferrule.formats.onnx.tensors import Supplied
from ferrule.ir import Array, Graph, OpaqueType, Output, Parameter, PartialShape, Size, TensorType, Type
from ferrule.ir.sizes import fresh_symbol
from ferrule.ir.types import open_type, type_of


@collector_paused()
def load_onnx(
    source: Any,
    data_files: list[tuple[Path, Path]] | None = None,
    *,
    data_folder: str | os.PathLike[str] | None = None,
    supplied: Supplied | None = None,
) -> Graph:
    """The graph of an ONNX model, given as a path, as bytes or as an `onnx.ModelProto`.

    External data is read from the model's folder, or from `data_folder` if that is given. Each such file is
    added to `data_files`, as it is named and as that name resolves.
    """
    supplied = supplied or Supplied()
    try:
        model = read_model(source, supplied if data_folder is None else replace(supplied, folder=Path(data_folder)))
    except LimitError:
        raise
    except MemoryError as error:
        raise LimitError(f"the model's weights need more memory than there is: {error}") from None
    if data_files is not None:
        data_files += model.data_files
    precheck(model)
    return _build(model)


def _build(model: ModelRecord) -> Graph:
    record = model.graph
    scope = constants(record)
    inputs = {}
    for name, declared in record.inputs:
        default = record.initializers.get(name)
        # Before version 4 every initializer had to be listed as an input.
        if default is None or model.ir_version >= 4:
            scope[name] = inputs[name] = Parameter(name, _input_type(name, declared, default), default)()
    outputs = build_nodes(record, scope, Context(model.opsets, model.functions))
    for name, value in scope.items():
        if name and value is not None:
            value.named(name)
    listed = [_listed(name, declared, inputs[name], {}) for name, declared in record.inputs if name in inputs]
    axis_names = {
        size: label
        for name, _, labels in listed
        for size, label in zip(getattr(inputs[name].type, "shape", ()), labels, strict=False)
        if isinstance(label, str)
    }
    about = {
        "inputs": [row for row in listed if row[0] not in record.initializers],
        "overridable_initializers": [row for row in listed if row[0] in record.initializers],
        "outputs": [_listed(*pair, value, axis_names) for pair, value in zip(record.outputs, outputs, strict=True)],
        **model.about,
    }
    names = [name for name, _ in record.outputs]
    return Graph(inputs.values(), zip(names, outputs, strict=True), record.name, {"onnx": about})


def _input_type(name: str, declared: Declared, default: Array | None) -> Type:
    """Files reuse one name for unrelated sizes, so every open axis gets a symbol of its own."""
    type: Type = OpaqueType(declared.kind, declared.dtype)
    if declared.kind == "tensor" and declared.dtype is not None and declared.shape is not None:
        sizes = [size if isinstance(size, int) and size else fresh_symbol(str(size or "?")) for size in declared.shape]
        type = TensorType(declared.dtype, tuple(sizes))
    if default is None:
        return type
    if declared.dtype is not None and declared.dtype != default.dtype:
        raise ModelError(f'input "{name}" is declared as {type}, but its initializer is {type_of(default)}')
    fits = PartialShape.of(type).compatible(PartialShape.of(type_of(default)))
    return type if fits and isinstance(type, TensorType) else open_type(default.dtype, default.ndim)


def _listed(
    name: str, declared: Declared, value: Output, axis_names: Mapping[Size, str]
) -> tuple[str, str, list[int | str | None]]:
    """An input or output as ONNX Runtime reports it. A size is fixed, or as declared, or has an input's name."""
    type, shape = value.type, declared.shape
    if not isinstance(type, TensorType):
        return name, declared.text, list(shape or ())
    if shape is None or len(shape) == type.rank:
        shape = tuple(
            size if isinstance(size, int) else axis_names.get(size) if label is None else label
            for size, label in zip(type.shape, shape or [None] * type.rank, strict=True)
        )
    return name, declared.text or f"tensor({NAMES[type.dtype]})", list(shape)
