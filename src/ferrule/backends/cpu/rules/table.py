"""The CPU's lowering rule for each op that does not become a formula."""

from __future__ import annotations

from ferrule import ops
from ferrule.backends.cpu.routines.selection import lower_true_first
from ferrule.backends.cpu.routines.sorting import lower_arg_sort
from ferrule.backends.cpu.rules import conv, conv_backward, conv_transpose, matmul, training, winograd_training
from ferrule.backends.cpu.rules.activations import lower_byte_lookup, lower_gelu, lower_swish
from ferrule.backends.cpu.rules.attention import lower_attention
from ferrule.backends.cpu.rules.block_product import has_block_kernel, lower_block_product
from ferrule.backends.cpu.rules.scatter import lower_scatter
from ferrule.ir import Node
from ferrule.lower.formula import Formula
from ferrule.lower.lowering import Lowering, LoweringRule
from ferrule.lower.rules import COMMON_RULES, lower_row_normalize
from ferrule.ops.derivatives import ConvWeightGradient, PoolWinners, Unpool
from ferrule.ops.dynamic import TrueFirst
from ferrule.ops.integer import IntegerGemm
from ferrule.ops.layers import CappedAttention, Gelu, LogSoftmax, MaskedAttention
from ferrule.ops.quantization import BlockProduct, IntegerBlockProduct
from ferrule.ops.training import Swish
from ferrule.passes.byte_tables import ByteLookup
from ferrule.passes.padding import LiveRowsProduct


def lower_integer_gemm(lowering: Lowering, node: Node) -> Formula:
    assert isinstance(node.op, IntegerGemm)
    return (conv.lower_conv if isinstance(node.op.product, ops.Conv) else matmul.lower_matmul)(lowering, node)


def has_rule(node: Node) -> bool:
    if isinstance(node.op, ops.ConvTranspose):
        return conv_transpose.has_phases(node)
    return has_block_kernel(node) if isinstance(node.op, BlockProduct) else type(node.op) in RULES


RULES: dict[type, LoweringRule] = {
    **COMMON_RULES,
    **training.RULES,
    IntegerGemm: lower_integer_gemm,
    BlockProduct: lower_block_product,
    IntegerBlockProduct: lower_block_product,
    ops.MatMul: matmul.lower_matmul,
    LiveRowsProduct: matmul.lower_live_rows,
    ops.Conv: winograd_training.lower_conv,
    ops.ConvTranspose: conv_transpose.lower_conv_transpose,
    ops.Pool: conv.lower_pool,
    ConvWeightGradient: winograd_training.lower_weight_gradient,
    PoolWinners: conv_backward.lower_winners,
    Unpool: conv_backward.lower_unpool,
    ops.Scatter: lower_scatter,
    LogSoftmax: lower_row_normalize,
    Gelu: lower_gelu,
    Swish: lower_swish,
    ByteLookup: lower_byte_lookup,
    ops.ArgSort: lower_arg_sort,
    TrueFirst: lower_true_first,
    ops.Attention: lower_attention,
    MaskedAttention: lower_attention,
    CappedAttention: lower_attention,
}
