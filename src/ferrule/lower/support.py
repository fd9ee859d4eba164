"""Which nodes can be compiled at all. The others run on the host."""

from __future__ import annotations

from ferrule.ir import Node
from ferrule.ir.types import NATIVE_TYPES


def supports(node: Node) -> bool:
    return not node.op.opaque and all(value.type.dtype in NATIVE_TYPES for value in (*node.sources, *node.outputs))
