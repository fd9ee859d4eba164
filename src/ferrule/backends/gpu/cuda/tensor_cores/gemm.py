"""GEMM, C[M, N] = A[M, K] @ B[K, N], and implicit-GEMM convolution, on tensor cores.

M is `rows`, N is `columns` and K is `terms`. Both operands are 16-bit floats with K contiguous. Sums are float32.

    for each MC x NC block of C (one thread block):
        for each KC of K, in a pipeline of several stages:
            start copying a later stage of A and B to shared memory (cp.async)
            each warp, for each 16 of KC: load fragments (ldmatrix) and multiply (mma)
        epilogue and store, through shared memory
"""

from __future__ import annotations

import math
from dataclasses import dataclass
from typing import Any, NamedTuple

from ferrule.backends.gpu.cuda.tensor_cores.warps import CHUNK, LANES, SIDE, SharedTile, Warps, results_bytes
from ferrule.backends.gpu.emitter import GpuEmitter
from ferrule.backends.gpu.kernels.depthwise import reach
from ferrule.backends.gpu.kernels.gemm import Gemm
from ferrule.ir import Size
from ferrule.ir.sizes import ceil_divide, hint, product
from ferrule.ir.types import INT64, UINT32


class TensorTile(NamedTuple):
    """MC x NC x KC is `height` x `width` x `depth`, shared by `down` x `across` warps, with `stages` in flight."""

    height: int
    width: int
    down: int
    across: int
    depth: int
    stages: int

    @property
    def stage_bytes(self) -> int:
        return 2 * (self.height + self.width) * self.depth

    @property
    def shared_bytes(self) -> int:
        return max(self.stages * self.stage_bytes, results_bytes(self.down * self.across, self.width // self.across))


TILES = (
    TensorTile(128, 128, 2, 2, 32, 3),
    TensorTile(128, 128, 2, 4, 32, 3),
    TensorTile(128, 64, 2, 2, 32, 4),
    TensorTile(64, 128, 2, 2, 32, 4),
    TensorTile(64, 64, 2, 2, 64, 3),
    TensorTile(64, 32, 2, 2, 64, 4),
    TensorTile(32, 64, 2, 2, 64, 4),
    TensorTile(32, 32, 2, 2, 64, 6),
    TensorTile(16, 32, 1, 2, 128, 4),
)


def tensor_tiles(processors: int, batch: Size, rows: Size, columns: Size) -> list[tuple[int, ...]]:
    """The likeliest first."""

    def cost(tile: TensorTile) -> float:
        groups = hint(batch) * math.ceil(hint(rows) / tile.height) * math.ceil(hint(columns) / tile.width)
        # Cycles for each term on the busiest multiprocessor: about 1,024 multiply-adds in one, or 32 bytes fetched.
        return math.ceil(groups / processors) * (tile.height * tile.width / 1024 + (tile.height + tile.width) / 16)

    return [tuple(tile) for tile in sorted(TILES, key=cost)]


@dataclass(frozen=True)
class TensorCoreGemm(Gemm):
    """`right` is (*batch, columns, terms). The last axis of both operands is in whole, aligned 16-byte chunks."""

    label = "TensorCoreGemm"


def emit_tensor_core_gemm(kernel: TensorCoreGemm, emitter: GpuEmitter) -> None:
    builder, tile, shape = emitter.builder, TensorTile(*kernel.tile), kernel.store.view.shape
    terms, columns = emitter.size(kernel.terms), emitter.size(shape[-1])
    grid = (*shape[: kernel.batch], ceil_divide(product(kernel.rows), tile.height), ceil_divide(shape[-1], tile.width))
    *batch, block, panel = emitter.each_group(grid, tile.down * tile.across * LANES)
    warps = Warps(emitter, kernel.left.dtype, tile.shared_bytes)
    top, left = block * tile.height, panel * tile.width

    def tiles(step: Any) -> tuple[SharedTile, SharedTile]:
        lefts = SharedTile(builder.value(step).to(UINT32) % tile.stages * tile.stage_bytes, tile.height, tile.depth)
        return lefts, SharedTile(lefts.end, tile.width, tile.depth)

    # A thread copies the same chunk of several rows. Rows and columns past the end repeat the last.
    chunk, stride = warps.thread % (tile.depth // CHUNK), builder.group // (tile.depth // CHUNK)
    first = warps.thread // (tile.depth // CHUNK)
    my_rows, my_columns = ([first + row for row in range(0, count, stride)] for count in (tile.height, tile.width))
    row_starts = [kernel.row_start(emitter, batch, top + row.to(INT64)) for row in my_rows]
    column_starts = [
        emitter.at(kernel.right, [*batch, builder.least(left + n.to(INT64), columns - 1)]) for n in my_columns
    ]

    def fetch(step: Any) -> None:
        with builder.when(builder.value(step * tile.depth) < terms):
            (lefts, rights), term = tiles(step), chunk.to(INT64) * CHUNK + step * tile.depth
            *taps, channel = emitter.unflatten(term, (*(slide.taps for slide in kernel.slides), kernel.left.shape[-1]))
            exists = term < terms
            for row, (start, place) in zip(my_rows, row_starts, strict=True):
                offset, inside = reach(emitter, kernel.slides, place, taps)
                warps.copy(
                    lefts.place(row, chunk), start, offset + channel, exists if inside is None else exists & inside
                )
            for column, start in zip(my_columns, column_starts, strict=True):
                warps.copy(rights.place(column, chunk), start, term, exists)
        warps.commit()

    height, width = tile.height // tile.down, tile.width // tile.across
    warp_top, warp_left = warps.warp // tile.across * height, warps.warp % tile.across * width
    sums = [warps.zeros(width) for _ in range(height // SIDE)]
    with builder.loop(0, tile.stages - 1) as step:
        fetch(step)
    with builder.loop(0, emitter.size(ceil_divide(kernel.terms, tile.depth))) as step:
        warps.wait(tile.stages - 2)  # After which nobody reads the stage that is filled next.
        fetch(step + tile.stages - 1)
        lefts, rights = tiles(step)
        for term in range(0, tile.depth, SIDE):
            factors = [warps.square(rights, warp_left + column, term) for column in range(0, width, SIDE)]
            for number, blocks in enumerate(sums):
                square = warps.square(lefts, warp_top + number * SIDE, term)
                for index, factor in enumerate(factors):
                    warps.multiply_by_rows(blocks[2 * index :], square, factor)
    warps.finish(kernel.store, batch, sums, top + warp_top.to(INT64), left + warp_left.to(INT64))
