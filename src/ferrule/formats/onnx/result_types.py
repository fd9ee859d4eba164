"""What is certain of a node's results when its entry cannot be built yet."""

from __future__ import annotations

from collections.abc import Sequence

from ferrule.formats.onnx.records import NodeRecord
from ferrule.ir import OpaqueType, Output, TensorType, Type
from ferrule.ir.types import open_type


def _names(text: str) -> frozenset[str]:
    return frozenset(text.split())


_SAME_RANK = _names("CumSum Pad Resize Slice Split Tile Trilu Upsample")
_SAME_DTYPE = _SAME_RANK | _names(
    """Add Concat Conv Div Expand Gather Gemm MatMul Mul Pow Range ReduceMax ReduceMean ReduceMin ReduceProd ReduceSum
    Relu Reshape Sigmoid Softmax Sqrt Squeeze Sub Tanh Transpose Unsqueeze"""
)
# These may give containers, as may ops of other domains.
_ANY_KIND = _names(
    """Identity If Loop Optional OptionalGetElement Scan SequenceAt SequenceConstruct SequenceEmpty SequenceErase
    SequenceInsert SequenceMap SplitToSequence"""
)


def promised_type(node: NodeRecord, inputs: Sequence[Output | None]) -> Type:
    """The type of each result. A known rank lets the nodes that follow be built without waiting."""
    if node.domain or node.op_type in _ANY_KIND:
        return OpaqueType()
    if node.op_type not in _SAME_DTYPE or not inputs or inputs[0] is None:
        return OpaqueType("tensor")
    types = [None if value is None else value.type for value in inputs]
    return open_type(inputs[0].type.dtype, _rank(node.op_type, types))


def _rank(op_type: str, types: Sequence[Type | None]) -> int | None:
    if op_type == "Range":
        return 1
    rank = types[0].rank if isinstance(types[0], TensorType) else None
    if op_type in _SAME_RANK:
        return rank
    shape = types[1].shape if len(types) == 2 and isinstance(types[1], TensorType) else ()
    if len(shape) != 1 or not isinstance(shape[0], int) or shape[0] > 64:
        return None
    if op_type == "Reshape":
        return shape[0]
    return max(rank, shape[0]) if op_type == "Expand" and rank is not None else None
