"""The candidates for work-group and tile sizes."""

from __future__ import annotations

import math

from ferrule.backends.gpu.kernels.gemm import Tile
from ferrule.backends.gpu.target import GpuTarget
from ferrule.backends.tuning import Choice
from ferrule.ir import DType, Size
from ferrule.ir.sizes import hint

# Enough groups to keep a large GPU busy.
MANY_GROUPS = 128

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
