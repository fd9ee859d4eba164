"""Checkpoint files: named arrays and a few facts in the .ferrule format, which is written atomically."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np
from blake3 import blake3

from ferrule.errors import ModelError
from ferrule.formats.native import load_arrays, save_arrays
from ferrule.ir import Array
from ferrule.nn.graphs import GraphBatch

VERSION = 1


def write(path: Path, arrays: Mapping[str, Array], facts: Mapping[str, Any]) -> None:
    save_arrays(path, arrays, {"checkpoint": VERSION, **facts})


def read(path: Path) -> tuple[dict[str, Array], dict[str, Any]]:
    arrays, facts = load_arrays(path)
    if not all(isinstance(facts.get(name), int) for name in ("checkpoint", "count", "epoch", "seed")):
        raise ModelError(f"{path} is not a training checkpoint; choose another path")
    if facts["checkpoint"] > VERSION:
        raise ModelError(f"{path} is a checkpoint of version {facts['checkpoint']}; upgrade ferrule to read it")
    # Copies, since some systems cannot replace a file that is still mapped.
    return {name: np.array(array) for name, array in arrays.items()}, facts


def fingerprint(cutters: Sequence[Callable[[slice], Any]], count: int) -> str:
    """A hash of the data as training sees it. It reads a little at a time, since the data may not fit in memory."""
    digest = blake3()
    for start in range(0, count, 64):
        for part in (cut(slice(start, start + 64)) for cut in cutters):
            arrays = vars(part).values() if isinstance(part, GraphBatch) else part if isinstance(part, list) else [part]
            for array in map(np.asarray, arrays):
                digest.update(repr(array.shape).encode())
                digest.update(np.asarray(array, np.float32 if array.dtype.kind == "f" else None).tobytes())
    return digest.hexdigest()


def require_shapes(arrays: Mapping[str, Array], shapes: Mapping[str, tuple[int, ...]]) -> None:
    for name in {**shapes, **arrays}:
        found, wanted = arrays[name].shape if name in arrays else "nothing", shapes.get(name, "nothing")
        if found != wanted:
            raise ModelError(
                f"the checkpoint holds {found} for {name}, where this training has {wanted}; "
                "use the model and the optimizer that it was made with, or another path"
            )
