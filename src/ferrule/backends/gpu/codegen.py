"""From a step to a printed kernel. Steps that differ only in their addresses share one."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from functools import cache
from typing import Any, TypeAlias

from ferrule.backends.cpu.kernels import ordered
from ferrule.backends.cpu.kernels.reduce import Reduction, RowNormalize
from ferrule.backends.gpu.builder import BUILT_IN, GpuBuilder
from ferrule.backends.gpu.driver import Code
from ferrule.backends.gpu.emitter import GpuEmitter
from ferrule.backends.gpu.kernels import attention, elementwise, reduce
from ferrule.backends.gpu.kernels import depthwise as window
from ferrule.backends.gpu.kernels import gemm as product
from ferrule.backends.gpu.target import GpuTarget
from ferrule.backends.gpu.tuning import Tuning, group_sizes, kernel_key
from ferrule.ir import DType, Size
from ferrule.ir.sizes import Expression
from ferrule.lower.formula import Apply, ErrorSite, Formula
from ferrule.lower.steps import Kernel, Pointwise, Store, with_leaves
from ferrule.lower.views import Address, Buffer

Template: TypeAlias = Callable[[Any, GpuEmitter], None]

TEMPLATES: dict[type, Template] = {
    Pointwise: elementwise.emit_pointwise,
    product.SharedMemoryGemm: product.emit_shared_memory_gemm,
    product.RegisterGemm: product.emit_register_gemm,
    window.DepthwiseWindow: window.emit_depthwise_window,
    attention.BlockedAttention: attention.emit_attention,
    Reduction: reduce.emit_reduction,
    RowNormalize: reduce.emit_row_normalize,
    ordered.PrefixScan: ordered.emit_prefix_scan,
    ordered.TopK: ordered.emit_top_k,
    elementwise.ScatterKernel: elementwise.emit_scatter,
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


@cache
def _placeholder(number: int, dtype: DType) -> Address:
    return Address(Buffer(dtype, number))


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
        self.printed: dict[Kernel, Launch] = {}

    def launch(self, kernel: Kernel) -> Launch:
        stand_ins: dict[Address | ErrorSite, Any] = {}
        sites: list[ErrorSite] = []

        def stand_in(leaf: Address | ErrorSite) -> Any:
            if leaf not in stand_ins:
                if isinstance(leaf, ErrorSite):
                    stand_ins[leaf] = ErrorSite("", len(sites))
                    sites.append(leaf)
                else:
                    stand_ins[leaf] = _placeholder(len(stand_ins), leaf.dtype)
            return stand_ins[leaf]

        general = with_leaves(kernel, stand_in)
        shared = self.printed.get(general) or self.printed.setdefault(general, self._print(general))
        items = shared.groups * shared.code.group
        scratch = {Address(each): Address(Buffer(each.dtype, each.count * items)) for each in shared.scratch}
        actual = {new: old for old, new in stand_ins.items()} | scratch
        return replace(
            shared,
            arguments=[actual.get(argument, argument) for argument in shared.arguments],  # type: ignore[misc]
            scratch=[address.buffer for address in scratch.values()],
            sites=sites,
        )

    def _print(self, kernel: Kernel) -> Launch:
        groups = group_sizes(self.target)
        # A kernel with a key of its own was given its tile by its rule.
        if key := getattr(kernel, "key", ""):
            (group,) = groups[0]
        else:
            view = kernel.store.view
            key = kernel_key(type(kernel).__name__, [view.dtype], getattr(kernel, "source", view).shape)
            (group,) = self.tuning.choose(key, groups)
        emitter = GpuEmitter(self.builder(self.target), self.target, group)
        self.templates[type(kernel)](kernel if self.target.has_float64 else _without_float64(kernel), emitter)
        return Launch(
            Code(emitter.f.text(), emitter.f.group),
            emitter.groups,
            emitter.parameters,
            emitter.scratches,
            list(emitter.limited),
            [],
            key,
        )
