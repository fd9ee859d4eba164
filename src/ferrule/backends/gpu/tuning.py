"""Work-group and tile sizes: the candidates, and the file of those that were measured to be quickest."""

from __future__ import annotations

import json
import math
import os
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Any, TypeAlias

from ferrule.backends.gpu.kernels.gemm import Tile
from ferrule.backends.gpu.target import GpuTarget
from ferrule.cache import cache_folder
from ferrule.errors import UnsupportedError
from ferrule.files import atomic_write
from ferrule.ir import DType, Size
from ferrule.ir.sizes import hint

Choice: TypeAlias = tuple[int, ...]
# By device, then by kernel.
Results: TypeAlias = dict[str, dict[str, Choice]]

FORMAT = 1
MAX_FILE_BYTES = 64 << 20
# Enough groups to keep a large GPU busy.
MANY_GROUPS = 128

# Users' tuning files know these kernels by other words than their labels.
_STORED_NAMES = {
    "Pointwise": "Map",
    "DepthwiseWindow": "Window",
    "RowNormalize": "RowWise",
    "PrefixScan": "RunningTotal",
    "TopK": "Ranking",
    "ScatterKernel": "Merging",
}

_LOCAL_TILES = (
    Tile(8, 8, 16, 16, 8),
    Tile(8, 4, 16, 16, 16),
    Tile(4, 4, 16, 16, 16),
    Tile(4, 4, 16, 8, 16),
    Tile(4, 4, 8, 8, 16),
    Tile(4, 4, 8, 8, 8),
    Tile(4, 2, 8, 8, 16),
    Tile(2, 4, 8, 8, 16),
    Tile(2, 2, 8, 8, 16),
    Tile(2, 2, 4, 4, 8),
    Tile(2, 2, 2, 2, 4),
)


def kernel_key(name: str, dtypes: Iterable[DType], sizes: Iterable[Size]) -> str:
    """An open size is written "?", since its symbol's name says nothing."""
    shape = "x".join(str(size) if isinstance(size, int) else "?" for size in sizes)
    return f"{_STORED_NAMES.get(name, name)} {','.join(dtype.name for dtype in dtypes)} {shape}".rstrip()


def group_sizes(target: GpuTarget) -> list[Choice]:
    """Powers of two. In every list of candidates the first is the default, and the earlier are the likelier."""
    sizes = (1, 4, 16, 64) if target.is_processor else (128, 256, 64, 32, 512, 1024, 16)
    most = 1 << min(target.max_group, max(target.local_bytes // 32, 1)).bit_length() - 1
    return [(size,) for size in sizes if size <= most] or [(most,)]


def local_tiles(target: GpuTarget, dtype: DType, batch: Size, rows: Size, columns: Size) -> list[Choice]:
    def cost(tile: Tile) -> float:
        height, width = tile.rows * tile.down, tile.columns * tile.across
        groups = hint(batch) * math.ceil(hint(rows) / height) * math.ceil(hint(columns) / width)
        # For each term: a group's multiply-adds, its reads of local memory, and its dearer reads of global memory.
        reads = tile.down * tile.across * (tile.rows + tile.columns)
        return max(groups, MANY_GROUPS) * (max(height * width + reads, 640) + 16 * (height + width))

    fitting = [t for t in _LOCAL_TILES if t.down * t.across <= target.max_group]
    return [tuple(t) for t in sorted(fitting, key=cost) if t.local_bytes(dtype) <= target.local_bytes]


def register_tiles(target: GpuTarget, dtype: DType, rows: Size, columns: Size) -> list[Choice]:
    lanes = target.lanes(dtype.itemsize)

    def cost(tile: Tile) -> float:
        vectors = math.ceil(tile.columns / lanes)
        tiles = math.ceil(max(hint(rows), 1) / tile.rows) * math.ceil(max(hint(columns), 1) / tile.columns)
        return tiles * (max(tile.rows * vectors, 8) + 0.3 * tile.rows + vectors)

    heights = [count for count in (8, 7, 6, 4, 2, 1) if not isinstance(rows, int) or count <= max(rows, 1)]
    if not isinstance(rows, int):
        rows = max(hint(rows), 48)  # The example may be far shorter than what comes later.
    shapes = [(r, v) for r in heights for v in (4, 3, 2, 1) if (r + 1) * v < target.registers]
    return [tuple(tile) for tile in sorted((Tile(r, v * lanes) for r, v in shapes), key=cost)]


class Tuning:
    """One device's choices. While `trial` is set, every kernel takes its candidate of that number."""

    def __init__(self, chosen: dict[str, Choice]) -> None:
        self.chosen = chosen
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
