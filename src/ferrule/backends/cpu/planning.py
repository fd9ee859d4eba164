"""From a graph to the CPU's steps."""

from __future__ import annotations

from dataclasses import dataclass, field
from typing import Any

from ferrule.backends.cpu.chains import fuse_chains
from ferrule.backends.cpu.in_place import normalize_in_place
from ferrule.backends.cpu.kernels.gemm.types import has_byte_quads
from ferrule.backends.cpu.kernels.pointwise.concat import fuse_concats
from ferrule.backends.cpu.kernels.pointwise.multi_output import fuse_multi_output
from ferrule.backends.cpu.packing import Weights
from ferrule.backends.cpu.rules import group_norm
from ferrule.backends.cpu.rules.table import RULES, has_rule
from ferrule.backends.cpu.rules.winograd import suits_winograd
from ferrule.backends.tuning import Tuning
from ferrule.ir import Graph
from ferrule.llvm.target import Target
from ferrule.lower.control import Region
from ferrule.lower.regions import lower
from ferrule.lower.steps import Plan
from ferrule.passes import decompose, optimize
from ferrule.passes.block_weights import keep_block_weights_narrow
from ferrule.passes.byte_tables import tabulate_byte_function
from ferrule.passes.folding import folding, is_dequantized
from ferrule.passes.integer_gemm import integer_product, integer_product_of_variables, quantized_product
from ferrule.passes.padding import skip_padding
from ferrule.passes.requantize import requantize_in_one_step
from ferrule.passes.swish import recognize_swish
from ferrule.rewrite import Rule, rewrite


@dataclass(frozen=True)
class Machine:
    """What lowering rules may ask about. The number of threads is no part of it, so that one artifact serves any."""

    target: Target
    half: bool
    winograd: bool
    has_amx: bool
    # What a kernel may keep busy of a core's second-level cache. The rest is for what streams through.
    busy_bytes: int
    tuning: Tuning
    cell_rules: tuple[Rule, ...] = (integer_product,)
    weights: Weights = field(default_factory=Weights)


def run_passes(graph: Graph, device: Any) -> None:
    optimize(graph)
    # Winograd's quarter of the multiplications beats pairs of 16-bit numbers, but not fours of bytes.
    in_float = (lambda _: False) if has_byte_quads(device.target) or not device.winograd else suits_winograd
    quantized = [integer_product, quantized_product(in_float), folding(is_dequantized)]
    quantized += [tabulate_byte_function, requantize_in_one_step]
    rewrite(
        graph, [*quantized, integer_product_of_variables, keep_block_weights_narrow, recognize_swish, *group_norm.RULES]
    )
    decompose(graph, keep=has_rule)
    skip_padding(graph)


def plan(region: Region, device: Any) -> Plan:
    machine = Machine(
        device.target, device.half, device.winograd, device.has_amx, device.cache_bytes // 4, device.tuning
    )
    fused = fuse_chains(fuse_multi_output(fuse_concats(lower(region, RULES, machine))), machine.busy_bytes)
    return normalize_in_place(fused)
