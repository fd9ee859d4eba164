"""Which other files an ONNX model keeps its tensors in."""

from __future__ import annotations

import os
from collections.abc import Iterator
from pathlib import Path

from ferrule.formats.detection import format_of
from ferrule.formats.onnx.wire import DamagedError, Message, Span

# The fields of onnx.proto that lead to tensors: each number, what it holds, and whether it is a list.
_FIELDS: dict[str, list[tuple[int, str, bool]]] = {
    "model": [(7, "graph", False), (20, "training", True), (25, "function", True)],
    "training": [(1, "graph", False), (2, "graph", False)],
    "function": [(7, "node", True), (11, "attribute", True)],
    "graph": [(1, "node", True), (5, "tensor", True), (15, "sparse", True)],
    "node": [(5, "attribute", True)],
    "attribute": [
        *[(5, "tensor", False), (6, "graph", False), (22, "sparse", False)],
        *[(10, "tensor", True), (11, "graph", True), (23, "sparse", True)],
    ],
    "sparse": [(1, "tensor", False), (2, "tensor", False)],
}
_EXTERNAL, _LOCATION = 13, 14
# In messages. The loader refuses a model long before this.
_MOST_DEPTH = 200


def external_files(path: Path) -> set[str]:
    """Their names as the model spells them. No weights are read."""
    if format_of(path) != "onnx":
        return set()
    try:
        with path.open("rb") as file:
            return set(_locations(Message(Span(file, 0, file.seek(0, os.SEEK_END))), "model", 0))
    except (DamagedError, OSError):
        return set()  # The loader says what is wrong with it.


def _locations(message: Message, kind: str, depth: int) -> Iterator[str]:
    if kind == "tensor":
        if message.integer(_LOCATION) == 1 and (location := message.pairs(_EXTERNAL).get("location")):
            yield location
    elif depth < _MOST_DEPTH:
        for number, inner, is_list in _FIELDS[kind]:
            blobs = message.blobs(number)
            for parts in zip(blobs) if is_list else [blobs]:
                # Searching for the key is far quicker than decoding.
                if any(isinstance(part, Span) or b"location" in part for part in parts):
                    yield from _locations(Message(*parts), inner, depth + 1)
