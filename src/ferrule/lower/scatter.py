"""What every device's rule for scatter starts from."""

from __future__ import annotations

from dataclasses import dataclass

from ferrule.ir import Node, Shape
from ferrule.ir.types import register_type
from ferrule.lower.formula import Formula, counting
from ferrule.lower.lowering import Lowering
from ferrule.lower.views import View, temporary
from ferrule.ops.checks import broadcast_shapes


@dataclass(frozen=True)
class ScatterOperands:
    """The indices, all of the shape `selection`, choose places on the first axes of `original`."""

    node: Node
    original: Formula
    updates: Formula
    indices: list[Formula]
    selection: Shape

    @staticmethod
    def of(lowering: Lowering, node: Node) -> ScatterOperands:
        original, updates, *indices = (lowering.formulas[source] for source in node.sources)
        selection = broadcast_shapes(*(index.shape for index in indices))
        return ScatterOperands(node, original, updates, [index.broadcast(selection) for index in indices], selection)

    @property
    def slices(self) -> Shape:
        """The shape of what one set of indices chooses."""
        return self.original.shape[len(self.indices) :]

    @property
    def shape(self) -> Shape:
        """The shape of the updates, once they are broadcast."""
        return (*self.selection, *self.slices)

    def copy_original(self, lowering: Lowering) -> View:
        """The buffer that the kernel then updates in place."""
        result = temporary(register_type(self.original.dtype), self.original.shape)
        lowering.write(self.original.cast(result.dtype), result)
        return result

    def offsets(self, result: View) -> Formula:
        """Where in `result` each update goes, with the indices checked."""
        return counting(result).gathered(0, self.indices, self.shape, str(self.node))
