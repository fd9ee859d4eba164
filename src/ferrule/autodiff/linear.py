"""Linear functions in Python that are their own adjoints, such as a sum over processes."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass

from ferrule.ir import Array, Output, TensorType
from ferrule.ops.opaque import ImpureHost


@dataclass(frozen=True, eq=False)
class SelfAdjoint:
    function: Callable[[Array], Array]

    def __call__(self, x: Array) -> tuple[Array]:
        return (self.function(x),)


def self_adjoint(label: str, function: Callable[[Array], Array], x: Output) -> Output:
    """`function(x)` on the host, for `x` of a fixed shape. Its gradient is the same function of the result's."""
    return ImpureHost((TensorType(x.dtype, x.static_shape),), label, SelfAdjoint(function))(x)
