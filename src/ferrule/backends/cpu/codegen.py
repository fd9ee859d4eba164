"""From a step to machine code. Steps that differ only in their addresses share one kernel."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from functools import cache
from typing import Any

from ferrule.backends.cpu.emitter import Emitter
from ferrule.backends.cpu.kernels import attention, ordered, reduce
from ferrule.backends.cpu.kernels import segments as grouped
from ferrule.backends.cpu.kernels.conv import backward_weights as correlation
from ferrule.backends.cpu.kernels.conv import depthwise as window
from ferrule.backends.cpu.kernels.conv import pool_backward as unpool
from ferrule.backends.cpu.kernels.conv import winograd
from ferrule.backends.cpu.kernels.gemm import amx as matrix_unit
from ferrule.backends.cpu.kernels.gemm import driver as product
from ferrule.backends.cpu.kernels.pointwise import concat as interleave
from ferrule.backends.cpu.kernels.pointwise import multi_output as together
from ferrule.backends.cpu.kernels.pointwise import transpose as turning
from ferrule.ir import DType, Size
from ferrule.llvm import jit
from ferrule.llvm.target import Target
from ferrule.lower.formula import ErrorSite
from ferrule.lower.steps import Kernel, Pointwise, with_leaves
from ferrule.lower.views import Address, Buffer

TEMPLATES: dict[type, Callable[[Any, Emitter], None]] = {
    Pointwise: turning.emit_any_pointwise,
    product.Gemm: product.emit_gemm,
    matrix_unit.AmxGemm: matrix_unit.emit_amx_gemm,
    window.DepthwiseWindow: window.emit_depthwise_window,
    winograd.Winograd: winograd.emit_winograd,
    attention.BlockedAttention: attention.emit_attention,
    reduce.Reduction: reduce.emit_reduction,
    reduce.RowNormalize: reduce.emit_row_normalize,
    ordered.PrefixScan: ordered.emit_prefix_scan,
    ordered.TopK: ordered.emit_top_k,
    ordered.ScatterKernel: ordered.emit_scatter,
    interleave.ConcatKernel: interleave.emit_concat,
    together.MultiOutputPointwise: together.emit_multi_output,
    grouped.BuildSegments: grouped.emit_build_segments,
    grouped.SegmentReduce: grouped.emit_segment_reduce,
    correlation.ConvBackwardWeights: correlation.emit_conv_backward_weights,
    unpool.PoolArgmax: unpool.emit_pool_argmax,
    unpool.PoolBackward: unpool.emit_pool_backward,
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


@cache
def _placeholder(number: int, dtype: DType) -> Address:
    return Address(Buffer(dtype, number))


class Generator:
    def __init__(self, target: Target) -> None:
        self.target = target
        self.compiled: dict[Kernel, Launch] = {}

    def launch(self, kernel: Kernel) -> Launch:
        addresses: dict[Address, Address] = {}
        sites: dict[ErrorSite, ErrorSite] = {}

        def anonymous(leaf: Address | ErrorSite) -> Address | ErrorSite:
            if isinstance(leaf, ErrorSite):
                return sites.setdefault(leaf, ErrorSite("", len(sites)))
            return addresses.setdefault(leaf, _placeholder(len(addresses), leaf.dtype))

        general = with_leaves(kernel, anonymous)
        shared = self.compiled.get(general) or self.compiled.setdefault(general, self._compile(general))
        actual = {placeholder: address for address, placeholder in addresses.items()}
        arguments = [actual[item] if isinstance(item, Address) else item for item in shared.arguments]
        return Launch(shared.function, arguments, shared.units, shared.cost, shared.scratch_bytes, list(sites))

    def _compile(self, kernel: Kernel) -> Launch:
        emitter = Emitter(self.target)
        TEMPLATES[type(kernel)](kernel, emitter)
        arguments = [
            jit.load(x, self.target) if isinstance(x, str) else 0 if x is None else x for x in emitter.arguments
        ]
        return Launch(
            jit.load(emitter.f.text(), self.target), arguments, emitter.units, emitter.cost, emitter.scratch_bytes, []
        )
