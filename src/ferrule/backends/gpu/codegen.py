"""From a step to a printed kernel. Steps that differ only in their addresses share one."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from functools import cache
from typing import Any, TypeAlias

from ferrule.backends.cpu.kernels import ordered
from ferrule.backends.cpu.kernels.reduce import Reduction, RowWise
from ferrule.backends.gpu.builder import BUILT_IN, GpuBuilder
from ferrule.backends.gpu.driver import Code
from ferrule.backends.gpu.emitter import GpuEmitter
from ferrule.backends.gpu.kernels import attention, elementwise, product, reduce, window
from ferrule.backends.gpu.target import GpuTarget
from ferrule.backends.gpu.tuning import Tuning, group_sizes, kernel_key
from ferrule.ir import DType, Size
from ferrule.ir.sizes import Expression
from ferrule.lower.formula import Apply, Formula, Site
from ferrule.lower.steps import Kernel, Map, Store, with_leaves
from ferrule.lower.views import Address, Buffer

Template: TypeAlias = Callable[[Any, GpuEmitter], None]

TEMPLATES: dict[type, Template] = {
    Map: elementwise.emit_map,
    product.LocalProduct: product.emit_local_product,
    product.RegisterProduct: product.emit_register_product,
    window.Window: window.emit_window,
    attention.BlockedAttention: attention.emit_attention,
    Reduction: reduce.emit_reduction,
    RowWise: reduce.emit_row_wise,
    ordered.RunningTotal: ordered.emit_running_total,
    ordered.Ranking: ordered.emit_ranking,
    elementwise.Merging: elementwise.emit_merging,
}


@dataclass(frozen=True)
class Launch:
    code: Code
    groups: Size
    arguments: list[Address | Expression]
    # Temporaries among the arguments that only this launch uses.
    scratch: list[Buffer]
    limited: list[Size]
    sites: list[Site]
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
        stand_ins: dict[Address | Site, Any] = {}
        sites: list[Site] = []

        def stand_in(leaf: Address | Site) -> Any:
            if leaf not in stand_ins:
                if isinstance(leaf, Site):
                    stand_ins[leaf] = Site("", len(sites))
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
        k = GpuEmitter(self.builder(self.target), self.target, group)
        self.templates[type(kernel)](kernel if self.target.has_float64 else _without_float64(kernel), k)
        return Launch(Code(k.f.text(), k.f.group), k.groups, k.parameters, k.scratches, list(k.limited), [], key)
