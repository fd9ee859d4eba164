"""Inputs from NumPy's and ONNX's files, and results to NumPy's. Nothing is ever pickled or unpickled."""

from __future__ import annotations

import json
import os
import re
import zipfile
import zlib
from collections.abc import Collection, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from ferrule.compiler.feeds import as_argument, unknown_name
from ferrule.errors import FeedError, FerruleError
from ferrule.files import atomic_write
from ferrule.ir import Array, DType, Graph
from ferrule.ir.types import FLOAT32, STRING
from ferrule.tooling.examples import required_inputs

SUFFIXES = (".npy", ".npz")


def read_inputs(graph: Graph, specifications: Sequence[str]) -> dict[str, Any]:
    """Feeds from `FILE`, `FOLDER`, `NAME=FILE` or `NAME=JSON`."""
    feeds: dict[str, Any] = {}
    for specification in specifications:
        for name, value in _entries(specification, graph, feeds):
            if name not in graph.inputs:
                raise unknown_name("input", name, graph.inputs)
            if name in feeds:
                raise FeedError(f"input {name!r} is given twice; leave one out")
            type = graph.inputs[name].type
            if isinstance(value, np.ndarray) and type.dtype is not None and value.dtype == _storable(type.dtype):
                value = value.astype(type.dtype, copy=False)
            feeds[name] = as_argument(name, type, value)
    return feeds


def read_samples(graph: Graph, paths: Sequence[Path]) -> list[dict[str, Any]]:
    """The feeds of many runs. Each path is what `read_inputs` takes for one, or a folder of those."""
    samples = []
    for path in (Path(os.path.expanduser(path)) for path in paths):
        if not path.exists():
            raise FeedError(f"there are no samples at {path}; check the path")
        files = [path]
        if path.is_dir() and not any(path.glob("input_*.pb")):
            shown = (file for file in sorted(path.iterdir()) if not file.name.startswith("."))
            files = [file for file in shown if file.suffix.lower() in SUFFIXES or any(file.glob("input_*.pb"))]
        if not files:
            raise FeedError(f"the folder {path} has no samples; save the inputs of each run there with numpy.savez")
        samples += [read_inputs(graph, [str(file)]) for file in files]
    return samples


def _entries(specification: str, graph: Graph, fed: Collection[str]) -> list[tuple[str, Any]]:
    name, separator, text = specification.partition("=")
    if not separator or os.path.exists(specification):
        name, text = "", specification
    elif not text.lower().endswith((*SUFFIXES, ".pb")):
        try:
            return [(name, json.loads(text))]
        except (ValueError, RecursionError):
            raise FeedError(f"input {name!r} is given as {text!r}; name a .npy or .pb file, or write JSON") from None
    path = Path(os.path.expanduser(text))
    if os.path.isdir(text) and not name:
        if not (files := sorted(path.glob("input_*.pb"))):
            raise FeedError(f"the folder {text} has no input_0.pb; name a file, or a folder such as test_data_set_0")
        return [_stored_tensor(file, "", graph, fed) for file in files]
    if path.suffix.lower() == ".pb":
        return [_stored_tensor(path, name, graph, fed)]
    content = _read(path)
    if isinstance(content, dict):
        if name and name not in content:
            raise FeedError(f"{text} has no array named {name!r}; it has {list(content)}")
        return [(name, content[name])] if name else list(content.items())
    return [(name or _first_unfed(path, graph, fed), content)]


def _first_unfed(path: Path, graph: Graph, fed: Collection[str]) -> str:
    if not (unfed := [name for name in required_inputs(graph) if name not in fed]):
        raise FeedError(f"every input has a value before {path} is reached; write NAME={path}")
    return unfed[0]


def _stored_tensor(path: Path, name: str, graph: Graph, fed: Collection[str]) -> tuple[str, Array]:
    """Test data often has no name, or one that its model has since lost. The file's number then says whose it is."""
    from ferrule.formats.onnx.reader import read_tensor

    try:
        stored, array = read_tensor(path)
    except FerruleError as error:
        raise FeedError(f"{path} is not a whole ONNX tensor (a TensorProto): {error}") from None
    except OSError as error:
        raise FeedError(f"cannot read {path}: {error.strerror or error}") from None
    if name or stored in graph.inputs:
        return name or stored, array
    if not (numbered := re.fullmatch("input_([0-9]+)", path.stem)):
        return _first_unfed(path, graph, fed), array
    unstored = [other for other, value in graph.inputs.items() if getattr(value.op, "default", None) is None]
    if int(numbered[1]) >= len(unstored):
        raise FeedError(f"{path} is numbered beyond the model's inputs, {unstored}; write NAME={path}")
    return unstored[int(numbered[1])], array


def _read(path: Path) -> Array | dict[str, Array]:
    try:
        with path.open("rb") as file:
            content = np.load(file, allow_pickle=False)
            return content if isinstance(content, np.ndarray) else dict(content)
    except OSError as error:
        raise FeedError(f"cannot read {path}: {error.strerror or error}") from None
    except (ValueError, EOFError, zipfile.BadZipFile, zlib.error, MemoryError):
        raise FeedError(
            f"{path} is not a whole .npy or .npz file of numbers or strings; write it with numpy.save, with no objects"
        ) from None


def tensors_in(value: Any, name: str = "") -> Iterator[tuple[str, Array]]:
    """Every array in nested results, named by its path: item 0 of the sequence `boxes` is `boxes/0`."""
    if isinstance(value, Mapping | list):
        for key, item in value.items() if isinstance(value, Mapping) else enumerate(value):
            yield from tensors_in(item, f"{name}/{key}" if name else str(key))
    elif value is not None:
        yield name, np.asarray(value)


def check_destination(path: Path) -> None:
    if path.suffix not in SUFFIXES:
        raise FeedError(f"cannot save results as {path}; end the name with .npz, or .npy for a single output")
    if not path.parent.is_dir():
        raise FeedError(f"cannot save results as {path}; make the folder {path.parent} first")


def save_results(results: Mapping[str, Any], path: Path) -> None:
    check_destination(path)
    arrays = {name: array.astype(_storable(array.dtype), copy=False) for name, array in tensors_in(results)}
    if path.suffix == ".npy" and len(arrays) != 1:
        raise FeedError(f"a .npy file holds one array, but there are {len(arrays)}; save them as .npz")
    with atomic_write(path) as file:
        if path.suffix == ".npy":
            np.save(file, next(iter(arrays.values())), allow_pickle=False)
            return
        # Not numpy.savez, which takes names as keywords and so cannot store one called "file".
        with zipfile.ZipFile(file, "w") as archive:
            for name, array in arrays.items():
                with archive.open(f"{name}.npy", "w", force_zip64=True) as member:
                    np.save(member, array, allow_pickle=False)


def _storable(dtype: DType) -> DType:
    """NumPy's files know neither objects nor bfloat16 and the narrower types, all of which float32 holds exactly."""
    return np.dtype(str) if dtype == STRING else FLOAT32 if dtype.isbuiltin == 2 else dtype
