"""The peak speed of this processor, against which profiles measure each step."""

from __future__ import annotations

import time
from dataclasses import replace

import numpy as np

from ferrule.backends.cpu.kernels.gemm.microkernel import choose_tile, emit_microkernel
from ferrule.backends.cpu.kernels.gemm.types import GemmTypes
from ferrule.ir.types import FLOAT32
from ferrule.llvm import jit
from ferrule.llvm.target import Target


def peak_operations(target: Target) -> float:
    """Float32 operations a second on one core: the register tile on data that stays in the nearest cache."""
    tile, depth, taps = choose_tile(target, GemmTypes.plain(FLOAT32), 1 << 10), 256, 1 << 13
    call = jit.function(emit_microkernel(replace(tile, panel_step=None), tile.width, target), target, 12)
    numbers, results = np.zeros(depth + tile.width, np.float32), np.zeros(tile.rows * tile.width, np.float32)
    rows, start = np.full(tile.rows, numbers.ctypes.data, np.int64), numbers.ctypes.data
    best = np.inf
    for _ in range(5):
        before = time.perf_counter()
        call(rows.ctypes.data, depth, start, results.ctypes.data, tile.width, 0, taps, 0, 0, 0, start, 0)
        best = min(best, time.perf_counter() - before)
    return 2 * tile.rows * tile.width * depth * taps / best
