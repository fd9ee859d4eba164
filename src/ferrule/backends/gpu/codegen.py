"""From a step to the source of a GPU kernel: the emit function for each kind, and the choice of group size."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from typing import Any, TypeAlias

from ferrule.backends.gpu.builder import BUILT_IN, GpuBuilder
from ferrule.backends.gpu.driver import Code
from ferrule.backends.gpu.emitter import GpuEmitter
from ferrule.backends.gpu.kernels import attention, depthwise, elementwise, gemm, reduce, scatter
from ferrule.backends.gpu.target import GpuTarget
from ferrule.backends.gpu.tuning import group_sizes
from ferrule.backends.tuning import Tuning, kernel_key
from ferrule.codegen import scan, top_k
from ferrule.codegen.kernel_cache import KernelCache
from ferrule.ir import Size
from ferrule.ir.sizes import Expression
from ferrule.lower.formula import Apply, ErrorSite, Formula
from ferrule.lower.kernels import PrefixScan, Reduction, RowNormalize, TopK
from ferrule.lower.steps import Kernel, Pointwise, Store
from ferrule.lower.views import Address, Buffer

Template: TypeAlias = Callable[[Any, GpuEmitter], None]

TEMPLATES: dict[type, Template] = {
    Pointwise: elementwise.emit_pointwise,
    gemm.SharedMemoryGemm: gemm.emit_shared_memory_gemm,
    gemm.RegisterGemm: gemm.emit_register_gemm,
    depthwise.DepthwiseWindow: depthwise.emit_depthwise_window,
    attention.BlockedAttention: attention.emit_attention,
    Reduction: reduce.emit_reduction,
    RowNormalize: reduce.emit_row_normalize,
    PrefixScan: scan.emit_prefix_scan,
    TopK: top_k.emit_top_k,
    scatter.ScatterKernel: scatter.emit_scatter,
}


@dataclass(frozen=True)
class Launch:
    code: Code
    groups: Size
    arguments: list[Address | Expression]
    # Temporaries among the arguments that only this launch uses.
    scratch: list[Buffer]
    limited: list[Size]
    sites: list[ErrorSite]
    key: str


def _without_float64(value: Any) -> Any:
    """A kernel with the device's own sine and cosine, since ours reduce the angle in float64."""
    if isinstance(value, Apply) and value.function in ("sin", "cos"):
        return replace(value, function=BUILT_IN + value.function)
    if isinstance(value, Formula):
        return Formula(value.shape, tuple(map(_without_float64, value.terms)))
    if isinstance(value, Kernel | Store):
        return replace(value, **{name: _without_float64(part) for name, part in vars(value).items()})
    return value


class Generator:
    def __init__(
        self,
        target: GpuTarget,
        builder: Callable[[GpuTarget], GpuBuilder],
        templates: Mapping[type, Template],
        tuning: Tuning,
    ) -> None:
        self.target, self.builder, self.templates, self.tuning = target, builder, templates, tuning
        self.cache = KernelCache[Launch]()

    def launch(self, kernel: Kernel) -> Launch:
        shared, actual, sites = self.cache.lookup(kernel, self._print)
        items = shared.groups * shared.code.group
        scratch = {Address(each): Address(Buffer(each.dtype, each.count * items)) for each in shared.scratch}
        actual |= scratch
        return replace(
            shared,
            arguments=[actual.get(item, item) if isinstance(item, Address) else item for item in shared.arguments],
            scratch=[address.buffer for address in scratch.values()],
            sites=sites,
        )

    def _print(self, kernel: Kernel) -> Launch:
        groups = group_sizes(self.target)
        if isinstance(kernel, gemm.Gemm):  # Its rule has already chosen its tile.
            key, (group,) = kernel.key, groups[0]
        else:
            view = kernel.store.view
            key = kernel_key(kernel.label, [view.dtype], getattr(kernel, "source", view).shape)
            (group,) = self.tuning.choose(key, groups)
        emitter = GpuEmitter(self.builder(self.target), self.target, group)
        self.templates[type(kernel)](kernel if self.target.has_float64 else _without_float64(kernel), emitter)
        return Launch(
            Code(emitter.builder.text(), emitter.builder.group),
            emitter.groups,
            emitter.parameters,
            emitter.scratches,
            list(emitter.limited),
            [],
            key,
        )
