"""Checkpoint files: named arrays and a few facts in the .ferrule format, which is written atomically."""

from __future__ import annotations

from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np

from ferrule.errors import ModelError
from ferrule.formats.native import load_arrays, save_arrays
from ferrule.ir import Array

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


def require_shapes(arrays: Mapping[str, Array], shapes: Mapping[str, tuple[int, ...]]) -> None:
    for name in {**shapes, **arrays}:
        found, wanted = arrays[name].shape if name in arrays else "nothing", shapes.get(name, "nothing")
        if found != wanted:
            raise ModelError(
                f"the checkpoint holds {found} for {name}, where this training has {wanted}; "
                "use the model and the optimizer that it was made with, or another path"
            )
