"""Activations for which the CPU has something quicker than their decompositions."""

from __future__ import annotations

import math

from ferrule.ir import Node
from ferrule.ir.types import FLOAT32, register_type
from ferrule.lower.formula import Formula, apply
from ferrule.lower.lowering import Lowering
from ferrule.ops.layers import Gelu


def lower_gelu(lowering: Lowering, node: Node) -> Formula | None:
    op, dtype = node.op, node.output().dtype
    assert isinstance(op, Gelu)
    if register_type(dtype) != FLOAT32:
        return None
    x = lowering.formulas[node.sources[0]].cast(FLOAT32)
    if not op.approximate:
        return apply("gelu", FLOAT32, [x]).cast(dtype)
    # Half of one plus tanh is the sigmoid of twice as much.
    cubic, linear = (Formula.filled(x.shape, n * math.sqrt(8 / math.pi), FLOAT32) for n in (0.044715, 1))
    slope = apply("multiply_add", FLOAT32, [apply("multiply", FLOAT32, [x, x]), cubic, linear])
    return apply("gated", FLOAT32, [x, apply("multiply", FLOAT32, [x, slope])]).cast(dtype)


def lower_swish(lowering: Lowering, node: Node) -> Formula | None:
    x, *factor = (lowering.formulas[source] for source in node.sources)
    if x.dtype != FLOAT32:
        return None
    result = apply("gated", FLOAT32, [x, x])
    return apply("multiply", FLOAT32, [result, *factor]) if factor else result
