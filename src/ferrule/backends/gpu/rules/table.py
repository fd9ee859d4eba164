"""The GPU's lowering rule for each op that does not become a formula."""

from __future__ import annotations

from ferrule import ops
from ferrule.backends.gpu.rules import matmul
from ferrule.backends.gpu.rules.attention import lower_attention
from ferrule.backends.gpu.rules.scatter import lower_scatter
from ferrule.ir import Node
from ferrule.lower.formula import Formula
from ferrule.lower.lowering import Lowering, LoweringRule
from ferrule.lower.rules import COMMON_RULES
from ferrule.ops.integer import IntegerGemm
from ferrule.ops.layers import MaskedAttention


def lower_integer_gemm(lowering: Lowering, node: Node) -> Formula | None:
    assert isinstance(node.op, IntegerGemm)
    return lowering.rules[type(node.op.product)](lowering, node)


RULES: dict[type, LoweringRule] = {
    **COMMON_RULES,
    IntegerGemm: lower_integer_gemm,
    ops.MatMul: matmul.lower_matmul,
    ops.Conv: matmul.lower_conv,
    ops.Pool: matmul.lower_pool,
    ops.Attention: lower_attention,
    MaskedAttention: lower_attention,
    ops.Scatter: lower_scatter,
}
