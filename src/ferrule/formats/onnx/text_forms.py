"""ONNX as text: protobuf's JSON and text formats, and ONNX's own syntax. The onnx package parses all three."""

from __future__ import annotations

import json
import os
import re
from itertools import accumulate
from pathlib import Path
from typing import Any

from ferrule.errors import LimitError, ModelError
from ferrule.formats.onnx.loading import load_onnx
from ferrule.formats.storage import content_of
from ferrule.ir import Graph

# The parser of ONNX's syntax recurses in native code. A region takes up to four levels of brackets.
MAX_BRACKET_DEPTH = 160
_QUOTES_AND_COMMENTS = re.compile(r'"[^"\\]*+(?:\\.[^"\\]*+)*+"?|#.*')


def load_onnx_text(source: Any, data_files: list[tuple[Path, Path]] | None = None) -> Graph:
    is_path = isinstance(source, str | os.PathLike)
    model = _parse(bytes(content_of(source) if is_path else source), str(source) if is_path else "the buffer")
    return load_onnx(model, data_files, data_folder=Path(source).parent if is_path else None)


def _parse(content: bytes, where: str) -> Any:
    import onnx
    from google.protobuf import json_format, text_format

    try:
        text = content.decode(json.detect_encoding(content))
    except UnicodeDecodeError as error:
        raise ModelError(f"{where} is not an ONNX model: byte {error.start} is not UTF-8; save it as UTF-8") from None
    text = text.replace("\r\n", "\n").replace("\r", "\n")
    bare = _QUOTES_AND_COMMENTS.sub("", text).lstrip()
    depths = accumulate(1 if bracket in "{[(" else -1 for bracket in re.findall(r"[][{}()]", bare))
    if max(depths, default=0) > MAX_BRACKET_DEPTH:
        raise LimitError(f"{where} nests brackets more than {MAX_BRACKET_DEPTH} deep, which is the limit")
    form = "JSON" if bare.startswith("{") else "ONNX's syntax" if "=>" in bare else "protobuf's text format"
    try:
        if form == "JSON":
            model = json_format.Parse(text, onnx.ModelProto(), max_recursion_depth=MAX_BRACKET_DEPTH)
        elif form == "ONNX's syntax":
            model = onnx.parser.parse_model(text)
        else:
            model = text_format.Parse(text, onnx.ModelProto())
    except Exception as error:  # The three parsers' exceptions share no base.
        reason = " ".join(str(error).split())[:300]
        raise ModelError(f"{where} is not an ONNX model in {form}: {reason}; mend it, or export it again") from None
    if not model.HasField("graph"):
        raise ModelError(f"{where} is not an ONNX model: it holds no graph; export it again")
    return model
