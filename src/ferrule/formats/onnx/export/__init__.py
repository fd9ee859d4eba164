"""Writing ONNX models."""

from __future__ import annotations

from contextlib import suppress
from pathlib import Path

from onnx import ModelProto, TensorProto, numpy_helper, serialization

from ferrule.formats.detection import TEXT_FORMS
from ferrule.formats.onnx.element_types import NUMBERS
from ferrule.formats.onnx.export.model import to_onnx
from ferrule.formats.onnx.export.ranks import with_ranks
from ferrule.formats.onnx.external import external_files
from ferrule.formats.storage import FilePath, bytes_of, saving
from ferrule.ir import Array, Graph

__all__ = ["save_onnx", "write_model"]

# A protobuf ends at 2 GiB. Past this, with some room for names and shapes, the weights go into a second file.
MOST_INLINE_BYTES = 2_000_000_000
# Shape inference reads only inline tensors, so small ones stay.
_LEAST_EXTERNAL_BYTES = 1024
# ONNX asks for multiples of this, so that every system can map the data.
_MAPPED_ALIGNMENT = 1 << 16


def save_onnx(graph: Graph, path: FilePath) -> None:
    write_model(*to_onnx(with_ranks(graph)), Path(path))


def write_model(model: ModelProto, arrays: dict[str, Array], path: Path, external: bool = False) -> None:
    """Add `arrays` to the model as initializers, and save it. They get a file of their own if asked, or if large."""
    replaced = []
    if not external and model.ByteSize() + sum(array.nbytes for array in arrays.values()) <= MOST_INLINE_BYTES:
        for name, array in arrays.items():
            model.graph.initializer.append(numpy_helper.from_array(array, name))
    else:
        # The model that is there now stays whole until the last step, so its data must not be written over.
        names, in_use = [f"{path.name}.data", f"{path.name}.2.data"], external_files(path)
        replaced = [name for name in names if name in in_use][:1]
        _write_external(model, arrays, path.with_name(next(name for name in names if name not in replaced)))
    content = serialization.registry.get(TEXT_FORMS.get(path.suffix.lower(), "protobuf")).serialize_proto(model)
    with saving(path) as file:
        file.write(content)
    for name in replaced:
        with suppress(OSError):
            path.with_name(name).unlink()


def _write_external(model: ModelProto, arrays: dict[str, Array], path: Path) -> None:
    with saving(path) as file:
        for name, array in arrays.items():
            if array.nbytes < _LEAST_EXTERNAL_BYTES or array.dtype.hasobject:
                model.graph.initializer.append(numpy_helper.from_array(array, name))
                continue
            file.write(bytes(-file.tell() % (_MAPPED_ALIGNMENT if array.nbytes >= 1 << 20 else 64)))
            start = file.tell()
            # One tensor may itself be too large for a protobuf, so only those that must be packed go through one.
            is_packed = array.itemsize == 1 and array.dtype.kind == "V"
            file.write(numpy_helper.from_array(array, name).raw_data if is_packed else bytes_of(array))
            tensor = model.graph.initializer.add(name=name, data_type=NUMBERS[array.dtype], dims=array.shape)
            tensor.data_location = TensorProto.EXTERNAL
            for key, value in {"location": path.name, "offset": start, "length": file.tell() - start}.items():
                tensor.external_data.add(key=key, value=str(value))
