"""What each step does and how long it takes, and what this processor can do at best."""

from __future__ import annotations

import time
from dataclasses import replace

import numpy as np

from ferrule.backends.cpu.kernels.attention import BlockedAttention
from ferrule.backends.cpu.kernels.conv.backward_weights import ConvBackwardWeights
from ferrule.backends.cpu.kernels.conv.depthwise import DepthwiseWindow
from ferrule.backends.cpu.kernels.conv.winograd import Winograd
from ferrule.backends.cpu.kernels.gemm.driver import Gemm
from ferrule.backends.cpu.kernels.gemm.microkernel import choose_tile, emit_microkernel
from ferrule.backends.cpu.kernels.gemm.types import GemmTypes
from ferrule.backends.device import StepInfo
from ferrule.ir import Size
from ferrule.ir.sizes import product
from ferrule.ir.types import FLOAT32
from ferrule.llvm import jit
from ferrule.llvm.target import Target
from ferrule.lower.steps import Kernel, Step
from ferrule.lower.views import Address


def step_info(kernel: Kernel, step: Step) -> StepInfo:
    shape, name = kernel.store.view.shape, type(kernel).__name__
    terms: Size = 0
    if isinstance(kernel, Gemm):
        terms = kernel.right.shape[-2] * kernel.tile.arithmetic.group
        bits, dtype = kernel.tile.arithmetic.bits, kernel.right.dtype
        name += f" {bits}-bit" if bits else "" if dtype == FLOAT32 else f" {dtype.name}"
    elif isinstance(kernel, ConvBackwardWeights):
        terms = product(kernel.gradient.shape[1:-1]) // shape[0]
    elif isinstance(kernel, Winograd):
        terms = 9 * kernel.source.shape[-1]
    elif isinstance(kernel, DepthwiseWindow) and kernel.weights is not None:
        terms = kernel.weights.shape[0]
    operations = 2 * terms * product(shape)
    if isinstance(kernel, BlockedAttention):
        operations = 2 * product(shape[:-1]) * kernel.keys.shape[-2] * (kernel.keys.shape[-1] + shape[-1])
    # A table that is only looked up in is not read through.
    loads = [*kernel.store.epilogue.loads, *getattr(getattr(kernel, "source", None), "loads", ())]
    tables = {load.source.buffer for load in loads if load.indexed and isinstance(load.source, Address)}
    traffic = sum(
        (product(shape) if each in tables else each.count) * each.dtype.itemsize for each in set(step.buffers)
    )
    nodes = tuple(origin for origin in step.origins if not origin.startswith(("Constant", "initializer")))
    return StepInfo(name, shape, nodes, operations, traffic)


def peak_operations(target: Target) -> float:
    """Float32 operations a second on one core: the register tile on data that stays in the nearest cache."""
    tile, depth, taps = choose_tile(target, GemmTypes.plain(FLOAT32), 1 << 10), 256, 1 << 13
    call = jit.function(
        jit.address(jit.load(emit_microkernel(replace(tile, panel_step=None), tile.width, target), target)), 12
    )
    numbers, results = np.zeros(depth + tile.width, np.float32), np.zeros(tile.rows * tile.width, np.float32)
    rows, start = np.full(tile.rows, numbers.ctypes.data, np.int64), numbers.ctypes.data
    best = np.inf
    for _ in range(5):
        before = time.perf_counter()
        call(rows.ctypes.data, depth, start, results.ctypes.data, tile.width, 0, taps, 0, 0, 0, start, 0)
        best = min(best, time.perf_counter() - before)
    return 2 * tile.rows * tile.width * depth * taps / best
