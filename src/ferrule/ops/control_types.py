"""The types of the values that leave a branch or a loop."""

from __future__ import annotations

from ferrule.ir import OpaqueType, PartialShape, TensorType, Type
from ferrule.ir.sizes import fresh_symbol
from ferrule.ops.checks import require


def join_types(a: Type, b: Type) -> Type:
    """The narrowest type that holds the values of both."""
    if isinstance(a, TensorType) and isinstance(b, TensorType) and (a.dtype, a.rank) == (b.dtype, b.rank):
        pairs = zip(a.shape, b.shape, strict=True)
        return TensorType(a.dtype, tuple(x if isinstance(x, int) and x == y else fresh_symbol() for x, y in pairs))
    first, second = (type if isinstance(type, OpaqueType) else OpaqueType("tensor", type.dtype) for type in (a, b))
    if first.kind != second.kind:
        return OpaqueType()
    return first if first.dtype is not None and first == second else OpaqueType(first.kind)


def type_pattern(type: Type) -> object:
    """The type without the names of its open sizes, to tell when joining changes nothing more."""
    return type if isinstance(type, OpaqueType) else (type.dtype, PartialShape.of(type))


def stacked_type(type: Type) -> Type:
    """The type of a value collected from every trip of a loop."""
    if isinstance(type, TensorType):
        return TensorType(type.dtype, (fresh_symbol("trips"), *type.shape))
    require(type.kind in ("tensor", "unknown"), f"only tensors can be collected from its trips, not {type}")
    return OpaqueType("tensor", type.dtype)
