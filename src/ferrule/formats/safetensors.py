"""Named arrays as safetensors: the length of a JSON header, the header, then the elements with no gaps."""

from __future__ import annotations

import json
import math
from collections.abc import Mapping
from typing import Any

import ml_dtypes
import numpy as np

from ferrule.errors import GraphError, ModelError, UnsupportedError
from ferrule.formats.packing import bits_of, pack, unpack
from ferrule.formats.storage import FilePath, bytes_of, content_of, saving
from ferrule.formats.variables import stored_array, weights_of
from ferrule.ir import Array, DType, Graph, Parameter, TensorType
from ferrule.ir.types import BOOL, type_of
from ferrule.ops.sources import Constant

__all__ = ["load_weights", "read_safetensors", "write_safetensors"]

# The format's own limit.
MAX_HEADER_BYTES = 100_000_000
_METADATA = "__metadata__"
_TABLE = """BOOL:bool U8:uint8 I8:int8 U16:uint16 I16:int16 U32:uint32 I32:int32 U64:uint64 I64:int64 F16:float16
BF16:bfloat16 F32:float32 F64:float64 C64:complex64 F8_E5M2:float8_e5m2 F8_E4M3:float8_e4m3fn F8_E8M0:float8_e8m0fnu
F8_E4M3FNUZ:float8_e4m3fnuz F8_E5M2FNUZ:float8_e5m2fnuz F4:float4_e2m1fn F6_E2M3:float6_e2m3fn
F6_E3M2:float6_e3m2fn"""
_DTYPES: dict[str, DType] = {
    code: np.dtype(getattr(ml_dtypes, name, name)) for code, name in (row.split(":") for row in _TABLE.split())
}
_CODES = {dtype.name: code for code, dtype in _DTYPES.items()}


def write_safetensors(path: FilePath, arrays: Mapping[str, Array], metadata: Mapping[str, str] | None = None) -> None:
    arrays = {name: np.asarray(array) for name, array in arrays.items()}
    if unfit := [f"{name} ({array.dtype})" for name, array in arrays.items() if array.dtype.name not in _CODES]:
        raise UnsupportedError(f"safetensors has no element type for {', '.join(unfit[:20])}; save as .ferrule")
    if ragged := [name for name, array in arrays.items() if array.size * bits_of(array.dtype) % 8]:
        raise UnsupportedError(f"safetensors holds only whole bytes, which {ragged[0]} does not fill; save as .ferrule")
    texts = [*arrays, *(metadata or {}), *(metadata or {}).values()]
    if _METADATA in arrays or not all(isinstance(text, str) for text in texts):
        raise UnsupportedError(f"in safetensors names and metadata are text, and no array is named {_METADATA}")
    header: dict[str, Any] = {_METADATA: dict(metadata)} if metadata else {}
    order, start = sorted(arrays, key=lambda name: -arrays[name].itemsize), 0  # Widest first, so that all are aligned.
    for name in order:
        array = arrays[name]
        span = [start, start := start + array.size * bits_of(array.dtype) // 8]
        header[name] = {"dtype": _CODES[array.dtype.name], "shape": array.shape, "data_offsets": span}
    text = json.dumps(header, separators=(",", ":")).encode()
    text += b" " * (-len(text) % 8)
    with saving(path) as file:
        file.write(len(text).to_bytes(8, "little") + text)
        file.writelines(bytes_of(pack(a) if bits_of(a.dtype) < 8 else a) for a in map(arrays.__getitem__, order))


def read_safetensors(path: FilePath) -> tuple[dict[str, Array], dict[str, str]]:
    """The read-only arrays of a file, and its metadata."""
    content = content_of(path)
    size = int.from_bytes(content[:8], "little")
    try:
        if size > min(len(content) - 8, MAX_HEADER_BYTES):
            raise ValueError(f"a header of {size:,} bytes does not fit")
        header, data = json.loads(bytes(content[8 : 8 + size])), content[8 + size :]
        metadata = dict(header.pop(_METADATA, None) or {})
        reached = 0
        for start, end in sorted(entry["data_offsets"] for entry in header.values()):
            if start != reached:
                raise ValueError(f"its arrays overlap or leave a gap at byte {reached:,}")
            reached = end
        if reached != len(data):
            raise ValueError(f"its arrays need {reached:,} bytes, and it has {len(data):,}")
        return {name: _array(name, entry, data) for name, entry in header.items()}, metadata
    except (AttributeError, LookupError, RecursionError, TypeError, ValueError) as error:
        raise ModelError(f"{path} is not a whole safetensors file: {error}; copy or save it again") from None


def _array(name: str, entry: dict[str, Any], data: memoryview) -> Array:
    if (dtype := _DTYPES.get(entry["dtype"])) is None:
        raise UnsupportedError(f"{name!r} has the element type {entry['dtype']!r}; use one of {', '.join(_DTYPES)}")
    shape, (start, end) = tuple(entry["shape"]), entry["data_offsets"]
    if not all(type(size) is int and size >= 0 for size in shape):
        raise ValueError(f"the shape of {name!r} is not made of whole numbers")
    bits = bits_of(dtype)
    if math.prod(TensorType(dtype, shape).shape) * bits != 8 * (end - start):
        raise ValueError(f"the shape {list(shape)} of {name!r} does not fit its {end - start:,} bytes")
    raw = np.frombuffer(data[start:end], np.uint8)
    if bits < 8:
        raw = unpack(raw, bits, math.prod(shape))
    array = np.require(raw != 0 if dtype == BOOL else raw.view(dtype), requirements="A").reshape(shape)
    array.flags.writeable = False
    return array


def save_weights(graph: Graph, path: FilePath) -> None:
    arrays = {name: array for name, value in weights_of(graph).items() if (array := stored_array(value)) is not None}
    if not arrays:
        raise GraphError(f"{path} would be empty, since the graph has no named weights; name them with .named()")
    write_safetensors(path, arrays)


def load_weights(graph: Graph, path: FilePath) -> Graph:
    """A copy of `graph` in which each array of a safetensors file replaces the stored value of the same name."""
    graph, arrays = graph.copy(), read_safetensors(path)[0]
    named = graph.values() | weights_of(graph)
    faults = []
    for name, array in arrays.items():
        if name not in named or (old := stored_array(named[name])) is None:
            faults.append(f"  {name}: the model has no weight of this name")
        elif type_of(old) != type_of(array):
            faults.append(f"  {name}: {type_of(array)} in the file, {type_of(old)} in the model")
        else:
            node = named[name].node
            is_input = isinstance(node.op, Parameter)
            node.op = Parameter(name, node.tensors[0].type, array) if is_input else Constant(array)
    if faults:
        more = [f"  and {len(faults) - 20} more"] * (len(faults) > 20)
        advice = "Save the model's own weights as .safetensors to see their names and types."
        raise ModelError("\n".join([f"{path} does not fit the model:", *faults[:20], *more, advice]))
    return graph
