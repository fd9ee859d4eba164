"""From a step to machine code: the emit function for each kind of kernel."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from ferrule.backends.cpu.emitter import CpuEmitter
from ferrule.backends.cpu.kernels import attention, scatter, segments
from ferrule.backends.cpu.kernels.conv import backward_weights, depthwise, pool_backward, winograd
from ferrule.backends.cpu.kernels.gemm import amx, driver
from ferrule.backends.cpu.kernels.pointwise import concat, multi_output, transpose
from ferrule.codegen import reduce, scan, top_k
from ferrule.codegen.kernel_cache import KernelCache
from ferrule.ir import Size
from ferrule.llvm import jit
from ferrule.llvm.target import Target
from ferrule.lower.formula import ErrorSite
from ferrule.lower.kernels import PrefixScan, Reduction, RowNormalize, TopK
from ferrule.lower.steps import Kernel, Pointwise
from ferrule.lower.views import Address

TEMPLATES: dict[type, Callable[[Any, CpuEmitter], None]] = {
    Pointwise: transpose.emit_any_pointwise,
    driver.Gemm: driver.emit_gemm,
    amx.AmxGemm: amx.emit_amx_gemm,
    depthwise.DepthwiseWindow: depthwise.emit_depthwise_window,
    winograd.Winograd: winograd.emit_winograd,
    attention.BlockedAttention: attention.emit_attention,
    Reduction: reduce.emit_reduction,
    RowNormalize: reduce.emit_row_normalize,
    PrefixScan: scan.emit_prefix_scan,
    TopK: top_k.emit_top_k,
    scatter.ScatterKernel: scatter.emit_scatter,
    concat.ConcatKernel: concat.emit_concat,
    multi_output.MultiOutputPointwise: multi_output.emit_multi_output,
    segments.BuildSegments: segments.emit_build_segments,
    segments.SegmentReduce: segments.emit_segment_reduce,
    backward_weights.ConvBackwardWeights: backward_weights.emit_conv_backward_weights,
    pool_backward.PoolArgmax: pool_backward.emit_pool_argmax,
    pool_backward.PoolBackward: pool_backward.emit_pool_backward,
}


@dataclass(frozen=True)
class Launch:
    """A compiled step. Functions, its own and those among its arguments, are named by their keys."""

    function: str
    arguments: list[Address | Size | str]
    units: Size
    cost: Size
    scratch_bytes: Size
    sites: list[ErrorSite]


class Generator:
    def __init__(self, target: Target) -> None:
        self.target = target
        self.cache = KernelCache[Launch]()

    def launch(self, kernel: Kernel) -> Launch:
        shared, actual, sites = self.cache.lookup(kernel, self._compile)
        arguments = [actual[item] if isinstance(item, Address) else item for item in shared.arguments]
        return Launch(shared.function, arguments, shared.units, shared.cost, shared.scratch_bytes, sites)

    def _compile(self, kernel: Kernel) -> Launch:
        emitter = CpuEmitter(self.target)
        TEMPLATES[type(kernel)](kernel, emitter)
        arguments = [
            jit.load(x, self.target) if isinstance(x, str) else 0 if x is None else x for x in emitter.arguments
        ]
        return Launch(
            jit.load(emitter.builder.text(), self.target),
            arguments,
            emitter.units,
            emitter.cost,
            emitter.scratch_bytes,
            [],
        )
