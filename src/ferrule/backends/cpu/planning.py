"""From a graph to the CPU's steps. A start from the cache never imports this, nor the passes and kernels under it."""

from __future__ import annotations

from typing import Any

from ferrule.backends.cpu.kernels.gemm.types import has_byte_quads
from ferrule.backends.cpu.kernels.pointwise.concat import fuse_concats
from ferrule.backends.cpu.kernels.pointwise.multi_output import fuse_multi_output
from ferrule.backends.cpu.rules import group_norm
from ferrule.backends.cpu.rules.conv import suits_winograd
from ferrule.backends.cpu.rules.table import RULES, has_rule
from ferrule.ir import Graph
from ferrule.lower.lowering import lower
from ferrule.lower.steps import Plan
from ferrule.passes import decompose, optimize
from ferrule.passes.folding import folding, is_dequantized
from ferrule.passes.integer_gemm import integer_product, quantized_product
from ferrule.passes.requantize import requantize_in_one_step
from ferrule.rewrite import rewrite


def plan(graph: Graph, device: Any) -> Plan:
    optimize(graph)
    # Winograd's quarter of the multiplications beats pairs of 16-bit numbers, but not fours of bytes.
    in_float = (lambda _: False) if has_byte_quads(device.target) or not device.winograd else suits_winograd
    quantized = [integer_product, quantized_product(in_float), folding(is_dequantized), requantize_in_one_step]
    rewrite(graph, [*quantized, *group_norm.RULES])
    decompose(graph, keep=has_rule)
    return fuse_multi_output(fuse_concats(lower(graph, RULES, device)))
