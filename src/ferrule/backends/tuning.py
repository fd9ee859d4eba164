"""Choosing among a kernel's candidate sizes, and the file of those that were measured to be quickest."""

from __future__ import annotations

import json
import os
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any, TypeAlias

from ferrule.cache import cache_folder
from ferrule.errors import UnsupportedError
from ferrule.files import atomic_write

if TYPE_CHECKING:
    from ferrule.ir import DType, Size

Choice: TypeAlias = tuple[int, ...]
# By device, then by kernel.
Results: TypeAlias = dict[str, dict[str, Choice]]

FORMAT = 1
MAX_FILE_BYTES = 64 << 20

# Users' tuning files know these kernels by other words than their labels.
_STORED_NAMES = {
    "Pointwise": "Map",
    "DepthwiseWindow": "Window",
    "RowNormalize": "RowWise",
    "PrefixScan": "RunningTotal",
    "TopK": "Ranking",
    "ScatterKernel": "Merging",
}


def kernel_key(name: str, dtypes: Iterable[DType], sizes: Iterable[Size]) -> str:
    """An open size is written "?", since its symbol's name says nothing."""
    shape = "x".join(str(size) if isinstance(size, int) else "?" for size in sizes)
    return f"{_STORED_NAMES.get(name, name)} {','.join(dtype.name for dtype in dtypes)} {shape}".rstrip()


class Tuning:
    """One device's choices. While `trial` is set, every kernel takes its candidate of that number."""

    def __init__(self, device: str) -> None:
        self.device, self.chosen = device, usual_results().get(device, {})
        self.trial: int | None = None
        # What each kernel was last given, and the most candidates that any had.
        self.given: dict[str, Choice] = {}
        self.most_candidates = 0

    def choose(self, key: str, candidates: Sequence[Choice]) -> Choice:
        """A result that is no candidate, as after a change of driver or a wrong edit, is never used."""
        self.most_candidates = max(self.most_candidates, len(candidates))
        if self.trial is not None:
            choice = candidates[self.trial % len(candidates)]
        else:
            choice = self.chosen[key] if self.chosen.get(key) in candidates else candidates[0]
        self.given[key] = choice
        return choice


def results_file() -> Path | None:
    if chosen := os.environ.get("FERRULE_TUNING"):
        return Path(chosen)
    return None if (folder := cache_folder()) is None else folder / "tuning.json"


def usual_results() -> Results:
    """A file that the user named must be good. The one in the cache may be missing or damaged, like all else there."""
    if (path := results_file()) is None:
        return {}
    try:
        return read_results(path)
    except UnsupportedError:
        if os.environ.get("FERRULE_TUNING"):
            raise
        return {}


def read_results(path: Path) -> Results:
    def refuse(found: str) -> UnsupportedError:
        return UnsupportedError(f"the tuning file {path} {found}; make a new one with `ferrule tune`")

    try:
        if not path.is_file() or path.stat().st_size > MAX_FILE_BYTES:
            raise refuse(f"is not a file of at most {MAX_FILE_BYTES >> 20} MB" if path.exists() else "is not there")
        content: Any = json.loads(path.read_bytes())
    except (OSError, ValueError, RecursionError) as error:
        raise refuse(f"cannot be read ({error})") from None
    if not isinstance(content, dict) or content.get("format") != FORMAT or not isinstance(content.get("devices"), dict):
        raise refuse(f"is not of format {FORMAT}")
    for device, kernels in content["devices"].items():
        rows = kernels.values() if isinstance(kernels, dict) else [None]
        if not all(isinstance(row, list) and all(type(number) is int for number in row) for row in rows):
            raise refuse(f"has something other than lists of whole numbers under {device!r}")
    return {device: {key: tuple(row) for key, row in rows.items()} for device, rows in content["devices"].items()}


def write_results(path: Path, results: Results) -> None:
    try:
        path.parent.mkdir(0o700, parents=True, exist_ok=True)
        with atomic_write(path) as file:
            file.write(json.dumps({"format": FORMAT, "devices": results}, indent=1, sort_keys=True).encode() + b"\n")
    except OSError as error:
        raise UnsupportedError(f"the tuning file {path} cannot be written ({error}); choose another place") from None
