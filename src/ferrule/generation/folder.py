"""The files of a text model, in a folder or in a repository on the hub."""

from __future__ import annotations

import json
import os
import posixpath
import re
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

from ferrule.errors import MissingFileError, ModelError
from ferrule.tooling import hub

_DECODERS = ("model.onnx", "decoder_model_merged.onnx", "decoder_with_past_model.onnx", "model.ferrule")
_DECODER_STEM = re.compile(r"decoder_(model_merged|with_past_model|model)")


@dataclass(frozen=True)
class Folder:
    """`path` is inside the `repository`, if there is one."""

    path: str
    repository: str | None = None

    def __str__(self) -> str:
        return f"{self.repository}/{self.path}".rstrip("/") if self.repository else self.path

    def find(self, name: str) -> Path | None:
        if self.repository:
            return hub.optional_file(self.repository, posixpath.join(self.path, name))
        return path if (path := Path(self.path, name)).is_file() else None

    def model(self, name: str) -> Path:
        """With its external data."""
        if self.repository:
            return hub.locate(f"{hub.PREFIX}{self.repository}/{posixpath.join(self.path, name)}")
        return Path(self.path, name)

    def text(self, name: str) -> str | None:
        """Of a file here, or else in the folder above if this one is `onnx`, as on the hub."""
        above, last = (posixpath if self.repository else os.path).split(self.path)
        if (path := self.find(name)) is None:
            return Folder(above, self.repository).text(name) if last == "onnx" else None
        try:
            return path.read_text(encoding="utf-8-sig")
        except UnicodeDecodeError as error:
            raise ModelError(f"{path} is not UTF-8 text ({error}); fetch it again") from None

    def json(self, name: str) -> dict[str, Any]:
        try:
            content = json.loads(self.text(name) or "{}")
        except (json.JSONDecodeError, RecursionError) as error:
            raise ModelError(f"{name} in {self} is not valid JSON ({error}); mend it or fetch it again") from None
        if not isinstance(content, dict):
            raise ModelError(f"{name} in {self} holds a {type(content).__name__}, and must hold an object")
        return content


class ModelFiles(NamedTuple):
    folder: Folder
    decoder: str

    def sibling(self, stem: str) -> Path:
        """`encoder_model` or `decoder_model`, with the decoder's suffix, such as `_quantized`."""
        name = _DECODER_STEM.sub(stem, self.decoder, count=1)
        if name == self.decoder or self.folder.find(name) is None:
            wanted = f"{stem}.onnx" if name == self.decoder else name
            raise MissingFileError(
                f"{self.decoder} in {self.folder} needs {wanted} beside it; keep the files as Optimum names them"
            )
        return self.folder.model(name)


def split_place(place: str | os.PathLike[str]) -> tuple[Folder, str | None]:
    """The folder of a path, `OWNER/REPO` or `hf:OWNER/REPO/PATH`, and the file's name if it names a file."""
    if not isinstance(place, str | os.PathLike):
        raise ModelError(f"a text model is a path or a name on the hub, not {type(place).__name__}")
    text, path = os.fspath(place), Path(os.path.abspath(os.path.expanduser(place)))
    if os.path.exists(path):
        return (Folder(str(path)), None) if path.is_dir() else (Folder(str(path.parent)), path.name)
    is_file = text.endswith((".onnx", ".ferrule"))
    is_name = isinstance(place, str) and re.fullmatch(r"\w[\w.-]*/\w[\w.-]*", text) and not is_file
    parts = text.removeprefix(hub.PREFIX).split("/")
    if len(parts) < 2 or not (is_name or text.startswith(hub.PREFIX)):
        raise MissingFileError(f"there is nothing at {text}; give a file, a folder, OWNER/REPO or hf:OWNER/REPO/FILE")
    name = parts.pop() if is_file and len(parts) > 2 else None
    return Folder("/".join(parts[2:]), "/".join(parts[:2])), name


def model_files(place: str | os.PathLike[str]) -> ModelFiles:
    folder, name = split_place(place)
    if name is not None:
        return ModelFiles(folder, name)
    for each in (folder, Folder(posixpath.join(folder.path, "onnx"), folder.repository)):
        for name in _DECODERS:
            if each.find(name):
                return ModelFiles(each, name)
    raise MissingFileError(
        f"found none of {', '.join(_DECODERS)} in {folder} or its onnx folder; check the name and the connection, "
        "name the file itself, or export the model with `optimum-cli export onnx`"
    )
