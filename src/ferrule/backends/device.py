"""What the compiler asks of a device that generates code."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from typing import Protocol

from ferrule.ir import Array, Graph, Node
from ferrule.ir.sizes import Symbol

# Takes row-major, aligned arrays of exactly the graph's input types, and returns new arrays.
Call = Callable[[Sequence[Array]], list[Array]]


class Executable(Protocol):
    def bind(self, sizes: Mapping[Symbol, int]) -> Call:
        """The compiled graph for these values of its symbols. Any number of threads may call it at once."""


class Device(Protocol):
    def supports(self, node: Node) -> bool:
        """Whether `build` can take this node. Any other runs on the host."""

    def build(self, graph: Graph) -> Executable:
        """Compile a graph that the device may change. Questions about sizes go to the active assumptions."""
