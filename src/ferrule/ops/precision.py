"""Where a float16 or bfloat16 value must be rounded. Everywhere else it stays float32 from op to op."""

from __future__ import annotations

from ferrule.ir import Op
from ferrule.ops.elementwise import Bitcast
from ferrule.ops.indexing import Gather
from ferrule.ops.movement import Broadcast, Concat, Reshape, Slice, Transpose
from ferrule.ops.placement import ConcatAt, Reorg
from ferrule.ops.sources import ShapeOf
from ferrule.ops.state import Append

# These give the same elements in either type.
MOVEMENT = (Reshape, Transpose, Broadcast, Slice, Concat, Gather, ShapeOf, Reorg, ConcatAt)


def needs_rounded_inputs(op: Op) -> bool:
    """Whether the op reads bits, or passes values out of the graph: to a result, the state, a region or the host."""
    return op.opaque or isinstance(op, Bitcast | Append)
