"""Cache blocking for GEMMs, from a model of the processor's caches or from `ferrule tune`.

`kernels.gemm.driver` defines the words tile, panel, block, chunk and piece.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

from ferrule.backends.cpu.kernels.gemm import amx
from ferrule.backends.cpu.kernels.gemm.driver import UNITS_A_THREAD, USUAL_THREADS, Blocking
from ferrule.backends.cpu.kernels.gemm.microkernel import MicroTile
from ferrule.backends.tuning import kernel_key
from ferrule.ir.sizes import fixed, hint, product
from ferrule.lower.views import View
from ferrule.lower.windows import WindowAxis

TYPICAL_ROWS = 128
# A panel that this many rows use has had time to fetch the next one.
ROWS_TO_REUSE_PANELS = 144


def tuned_blocking(
    machine: Any, left: View, right: View, tile: MicroTile, slides: Sequence[WindowAxis]
) -> tuple[str, Blocking]:
    """The GEMM's name in tuning files, and its blocking. The other candidates are the model's for other caches."""
    usual = choose_blocking(left, right, tile, slides, busy := machine.busy_bytes)
    batch_rank, taps = len(right.shape) - 3, math.prod(slide.taps for slide in slides)
    sizes = product(left.shape[:batch_rank]), product(left.shape[batch_rank:-1]), taps, *right.shape[-3:]
    key = kernel_key("Gemm", (left.dtype, right.dtype), sizes)
    if machine.tuning.trial is None and key not in machine.tuning.chosen:
        return key, usual
    others = [choose_blocking(left, right, tile, slides, size) for size in (2 * busy, busy // 8, busy // 2, 4 * busy)]
    others.insert(1, replace(usual, keeps_panels=not usual.keeps_panels))
    others += [replace(usual, block=block) for block in (2 * usual.block, -(-usual.block // 2))]
    candidates = {(x.block, x.chunk, int(x.keeps_panels), x.taps, x.steps or 0): x for x in (usual, *others)}
    return key, candidates[machine.tuning.choose(key, list(candidates))]


def choose_blocking(left: View, right: View, tile: MicroTile, slides: Sequence[WindowAxis], busy: int) -> Blocking:
    """`busy` is the cache to fill. A piece of a panel takes half, since as much again is being prefetched."""
    piece, kept_rows = busy // 2, 3 * busy // 2
    batch_rank, arithmetic = len(right.shape) - 3, tile.arithmetic
    batch, rows = (max(hint(product(part)), 1) for part in (left.shape[:batch_rank], left.shape[batch_rank:-1]))
    if not isinstance(product(left.shape[batch_rank:-1]), int):
        rows = max(rows, TYPICAL_ROWS)  # The example may be far shorter than what comes later.
    panels, taps = max(hint(right.shape[-3]), 1), math.prod(slide.taps for slide in slides)
    steps = max(hint(right.shape[-2]) // taps, 1)
    step_bytes = tile.width * arithmetic.group * arithmetic.rows.itemsize
    panel_bytes = taps * steps * step_bytes
    row_bytes = max(hint(left.shape[-1]), 1) * left.dtype.itemsize * math.prod(s.stride for s in slides)
    tiles, enough = math.ceil(rows / tile.rows), math.ceil(UNITS_A_THREAD * USUAL_THREADS / batch)

    keeps_panels = arithmetic.is_narrowed or panels * panel_bytes > max(busy, rows * row_bytes // 2)
    chunk = min(max(busy // 4 // panel_bytes, 1), panels, 256 // tile.width or 1)
    if rows >= 2 * ROWS_TO_REUSE_PANELS and rows * row_bytes > kept_rows and panels * panel_bytes > busy:
        # Neither side fits the cache. Panels are fetched ahead of time and rows are not, so it is the rows that stay.
        keeps_panels, block = False, min(max(kept_rows // row_bytes, ROWS_TO_REUSE_PANELS) // tile.rows, 64)
    elif keeps_panels:
        block = min(math.ceil(tiles / math.ceil(enough / math.ceil(panels / chunk))), 64)
    else:
        block = min(max(busy // 2 // (row_bytes * tile.rows), 4), 16, math.ceil(tiles / enough))
        if panels * panel_bytes > busy:
            block = max(block, 4)
    if arithmetic.is_narrowed:  # Each block widens the panels anew.
        block = max(block, min(tiles, 24))
    chunk = math.ceil(panels / max(math.ceil(panels / chunk), min(enough // math.ceil(tiles / block), panels)))
    if not isinstance(product(left.shape[batch_rank:-1]), int):
        block = max(block, 8)
    if tiles == 1 or panel_bytes <= piece:
        return Blocking(block, chunk, keeps_panels, taps, None)
    if steps * step_bytes <= piece:
        return Blocking(block, 1, keeps_panels, _even_share(taps, piece // (steps * step_bytes)), None)
    return Blocking(block, 1, keeps_panels, 1, -(-_even_share(steps, max(piece // step_bytes, 1)) // 4) * 4)


def amx_blocking(tiles: int, right: View, threads: int, busy: int) -> Blocking:
    """Every unit copies its rows and reads its panels, so the larger side is the one that is shared out."""
    panels, steps = map(fixed, right.shape[-3:-1])
    most = max(3 * busy // (4 * steps * amx.SIDE), 1)
    block = min(most, math.ceil(tiles / (2 * threads)), 8) if tiles > panels else min(most, max(tiles, 4), 16)
    chunks = min(math.ceil(2 * threads / math.ceil(tiles / block)), panels)
    return Blocking(block, math.ceil(panels / chunks), keeps_panels=False, taps=0, steps=None)


def _even_share(count: int, most: int) -> int:
    return math.ceil(count / math.ceil(count / most))
