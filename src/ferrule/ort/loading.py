"""Opening a session's model as its options say."""

from __future__ import annotations

from pathlib import Path
from typing import TYPE_CHECKING, Any

from ferrule import api
from ferrule.compiler.source import Source
from ferrule.errors import UnsupportedError
from ferrule.forking import no_fork
from ferrule.formats.detection import format_of
from ferrule.ort.options import SessionOptions

if TYPE_CHECKING:
    from ferrule.formats.onnx.tensors import Supplied

_DATA_FOLDER = "session.model_external_initializers_file_folder_path"


def open_source(model: Any, options: SessionOptions) -> Source:
    if (layout := options._entries.get("session.gqa_value_layout") or "BNSH") != "BNSH":
        raise UnsupportedError(f"session.gqa_value_layout is {layout!r}; leave it out, and feed value caches as BNSH")
    if not (options._initializers or options._external or options._files or options._entries.get(_DATA_FOLDER)):
        source = api.open_model(model)
    else:
        with no_fork():
            from ferrule.formats.onnx import load_onnx
        if (format := format_of(model)) not in ("onnx", "ort"):
            raise UnsupportedError(f"weights cannot be supplied for a {format} file; convert it to .onnx first")
        # The cache knows a model by its files, which these weights are not in.
        source = Source.of(load_onnx(model, supplied=_supplied(options)))
    if "onnx" not in source.interface.metadata:
        raise UnsupportedError("this model did not come from ONNX; run it with ferrule.compile, or convert it")
    if options.optimized_model_filepath:
        _save(model, source, options)
    return source


def _supplied(options: SessionOptions) -> Supplied:
    with no_fork():
        from ferrule.formats.onnx.tensors import Supplied

    folder = options._entries.get(_DATA_FOLDER)
    return Supplied(Path(folder) if folder else None, options._files, options._initializers, options._external)


def _save(model: Any, source: Source, options: SessionOptions) -> None:
    """What ferrule makes of a model goes into its cache, so the file gets the nodes as they are."""
    with no_fork():
        from ferrule.formats.onnx.copying import copy_model
        from ferrule.formats.onnx.export import save_onnx

    path, entries = Path(options.optimized_model_filepath), options._entries
    if entries.get("session.save_model_format", path.suffix[1:]).upper() == "ORT":
        raise UnsupportedError(f"ferrule reads the ORT format but cannot write {path} in it; save a .onnx file")
    if format_of(model) != "onnx":
        save_onnx(source.open(), path)
        return
    least = entries.get("session.optimized_model_external_initializers_min_size_in_bytes", "1024")
    if not least.isdecimal():
        raise UnsupportedError(f"the least size of an external initializer is {least!r}; give a number of bytes")
    data_name = entries.get("session.optimized_model_external_initializers_file_name")
    copy_model(model, path, _supplied(options), data_name, int(least))
