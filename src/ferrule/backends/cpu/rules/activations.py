"""Activations for which the CPU has something quicker than their decompositions."""

from __future__ import annotations

import math

import numpy as np

from ferrule.backends.cpu.kernels.pointwise.byte_lookup import ByteLookupKernel
from ferrule.ir import Node
from ferrule.ir.sizes import product
from ferrule.ir.types import FLOAT32, register_type
from ferrule.lower.formula import Formula, apply
from ferrule.lower.lowering import Lowering, constant_view
from ferrule.lower.steps import Store
from ferrule.lower.views import View, dense_strides, temporary
from ferrule.ops.layers import Gelu
from ferrule.passes.byte_tables import ByteLookup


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


def lower_byte_lookup(lowering: Lowering, node: Node) -> Formula:
    op, x = node.op, lowering.formulas[node.sources[0]]
    assert isinstance(op, ByteLookup)
    source, order = x.as_view(), x.natural_order()
    if source is None or source.strides != dense_strides(x.shape, order):
        source = lowering.stored(x, order)
    result = temporary(op.dtype, x.shape, order)
    flat_source, flat_result = (View(view.address, (product(x.shape),), (1,)) for view in (source, result))
    table = constant_view(np.frombuffer(op.table, np.uint8))
    lowering.emit(ByteLookupKernel(Store.plain(flat_result), flat_source, table))
    return Formula.of(result)
