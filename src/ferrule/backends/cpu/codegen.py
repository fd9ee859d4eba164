"""From a step to machine code. Steps that differ only in their addresses share one kernel."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from functools import cache
from typing import Any

from ferrule.backends.cpu.emitter import Emitter
from ferrule.backends.cpu.kernels import (
    attention,
    correlation,
    grouped,
    interleave,
    matrix_unit,
    ordered,
    product,
    reduce,
    together,
    turning,
    unpool,
    window,
    winograd,
)
from ferrule.ir import DType, Size
from ferrule.llvm import jit
from ferrule.llvm.target import Target
from ferrule.lower.formula import Site
from ferrule.lower.steps import Kernel, Map, with_leaves
from ferrule.lower.views import Address, Buffer

TEMPLATES: dict[type, Callable[[Any, Emitter], None]] = {
    Map: turning.emit_any_map,
    product.Product: product.emit_product,
    matrix_unit.MatrixProduct: matrix_unit.emit_matrix_product,
    window.Window: window.emit_window,
    winograd.Winograd: winograd.emit_winograd,
    attention.BlockedAttention: attention.emit_attention,
    reduce.Reduction: reduce.emit_reduction,
    reduce.RowWise: reduce.emit_row_wise,
    ordered.RunningTotal: ordered.emit_running_total,
    ordered.Ranking: ordered.emit_ranking,
    ordered.Scattering: ordered.emit_scattering,
    interleave.Interleaving: interleave.emit_interleaving,
    together.MapsTogether: together.emit_maps_together,
    grouped.Grouping: grouped.emit_grouping,
    grouped.Collecting: grouped.emit_collecting,
    correlation.Correlation: correlation.emit_correlation,
    unpool.Winners: unpool.emit_winners,
    unpool.Unpooling: unpool.emit_unpooling,
}


@dataclass(frozen=True)
class Launch:
    """A compiled step. Functions, its own and those among its arguments, are named by their keys."""

    function: str
    arguments: list[Address | Size | str]
    units: Size
    cost: Size
    scratch_bytes: Size
    sites: list[Site]


@cache
def _placeholder(number: int, dtype: DType) -> Address:
    return Address(Buffer(dtype, number))


class Generator:
    def __init__(self, target: Target) -> None:
        self.target = target
        self.compiled: dict[Kernel, Launch] = {}

    def launch(self, kernel: Kernel) -> Launch:
        addresses: dict[Address, Address] = {}
        sites: dict[Site, Site] = {}

        def anonymous(leaf: Address | Site) -> Address | Site:
            if isinstance(leaf, Site):
                return sites.setdefault(leaf, Site("", len(sites)))
            return addresses.setdefault(leaf, _placeholder(len(addresses), leaf.dtype))

        general = with_leaves(kernel, anonymous)
        shared = self.compiled.get(general) or self.compiled.setdefault(general, self._compile(general))
        actual = {placeholder: address for address, placeholder in addresses.items()}
        arguments = [actual[item] if isinstance(item, Address) else item for item in shared.arguments]
        return Launch(shared.function, arguments, shared.units, shared.cost, shared.scratch_bytes, list(sites))

    def _compile(self, kernel: Kernel) -> Launch:
        k = Emitter(self.target)
        TEMPLATES[type(kernel)](kernel, k)
        arguments = [jit.load(x, self.target) if isinstance(x, str) else 0 if x is None else x for x in k.arguments]
        return Launch(jit.load(k.f.text(), self.target), arguments, k.units, k.cost, k.scratch_bytes, [])
