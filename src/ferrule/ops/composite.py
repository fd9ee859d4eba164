"""Ops that stay whole for passes and kernels, and are defined by simpler ones."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

from ferrule.ir import Array, Op, Output, Parameter
from ferrule.ir.node import ancestors
from ferrule.ir.types import type_of


def traced(function: Callable[..., Sequence[Output]], examples: Sequence[Array]) -> Callable[..., list[Array]]:
    """A function of graph values as a function of arrays that are shaped like `examples`."""
    inputs = [Parameter("", type_of(array))() for array in examples]
    results = function(*inputs)
    nodes = ancestors([result.node for result in results], {value.node for value in inputs})

    def evaluate(*arrays: Array) -> list[Array]:
        values = dict(zip(inputs, arrays, strict=True))
        for node in nodes:
            found = node.op.evaluate(*(values[source] for source in node.sources))
            values.update(zip(node.outputs, found if isinstance(found, tuple) else (found,), strict=True))
        return [values[result] for result in results]

    return evaluate


@dataclass(frozen=True)
class Composite(Op):
    """An op with one result. A back end may have a kernel for it; any other, and the reference, uses `decompose`."""

    def decompose(self, *inputs: Any) -> Output:
        raise NotImplementedError

    def evaluate(self, *arrays: Array) -> Array:
        return traced(lambda *inputs: [self.decompose(*inputs)], arrays)(*arrays)[0]
