"""Which format a file is in: by its content when it is read, and by its suffix when it is written."""

from __future__ import annotations

import os
import re
from contextlib import suppress
from pathlib import Path
from typing import Any, Literal

from ferrule.errors import UnsupportedError
from ferrule.forking import no_fork

Format = Literal["ferrule", "onnx", "onnx text", "ort", "samediff", "safetensors"]

# The onnx package's name for the text form that each suffix stands for.
TEXT_FORMS = {
    **dict.fromkeys([".json", ".onnxjson"], "json"),
    **dict.fromkeys([".textproto", ".txtpb", ".prototxt", ".pbtxt"], "textproto"),
    **dict.fromkeys([".onnxtxt", ".onnxtext"], "onnxtxt"),
}
SUFFIXES: dict[str, Format] = {".ferrule": "ferrule", ".onnx": "onnx", ".fb": "samediff", ".safetensors": "safetensors"}
SUFFIXES |= dict.fromkeys(TEXT_FORMS, "onnx text")
FERRULE_IDENTIFIER = b"FRUL"
_HEAD_BYTES = 256


def format_for(path: str | os.PathLike[str]) -> Format:
    if (suffix := Path(path).suffix.lower()) not in SUFFIXES:
        raise UnsupportedError(f"the suffix of {path} names no format; end the name with one of {', '.join(SUFFIXES)}")
    return SUFFIXES[suffix]


def head_of(source: Any) -> bytes:
    """The first bytes of a path or a buffer. Empty if there are none to be had, which its reader will explain."""
    if isinstance(source, bytes | bytearray | memoryview):
        return bytes(source[:_HEAD_BYTES])
    if isinstance(source, str | os.PathLike) and os.path.isfile(source):
        with suppress(OSError), open(source, "rb") as file:
            return file.read(_HEAD_BYTES)
    return b""


def is_ferrule(head: bytes) -> bool:
    return head[8:12] == FERRULE_IDENTIFIER


def is_ort_format(head: bytes) -> bool:
    """An ONNX file may have a name there, but starts with its IR version and a field's tag, which are not zero."""
    return head[4:8] == b"ORTM" and head[2:4] == b"\0\0"


def format_of(source: Any) -> Format:
    """The suffix counts only if the content fits nothing, so that a damaged file is explained by its own reader."""
    head, is_path = head_of(source), isinstance(source, str | os.PathLike)
    if not head or head.startswith(b"version https://git-lfs"):
        return "onnx"
    if is_ferrule(head):
        return "ferrule"
    if is_ort_format(head):
        return "ort"
    size = os.path.getsize(source) if is_path else len(source)
    if head[8:10] == b'{"' and int.from_bytes(head[:8], "little") < size:
        return "safetensors"
    starts_like_onnx = head[0] == 8 and 0 not in head[1:3]  # Writers put the IR version first.
    first = int.from_bytes(head[:4], "little")  # A FlatBuffer starts with its size, or an offset into itself.
    if first == size - 4 or (first < size and not starts_like_onnx):
        with no_fork():
            from ferrule.formats.samediff import is_samediff
            from ferrule.formats.storage import content_of

        if is_samediff(content_of(source) if is_path else source):
            return "samediff"
    if starts_like_onnx:
        return "onnx"
    if _is_text(head):
        return "onnx text"
    named = SUFFIXES.get(Path(source).suffix.lower()) if is_path else None
    return named if named and named != "onnx text" else "onnx"


def _is_text(head: bytes) -> bool:
    with no_fork():
        import json

    text = head.decode(json.detect_encoding(head), "ignore")
    return bool(re.match(r"\s*[!-~]", text, re.ASCII)) and not re.search(r"[\x00-\x08\x0e-\x1f]", text)
