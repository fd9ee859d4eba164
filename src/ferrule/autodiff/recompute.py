"""Rematerialisation: cheap results whose inputs a gradient keeps anyway are computed again, and not kept too."""

from __future__ import annotations

from collections.abc import Sequence

from ferrule import ops
from ferrule.ir import Output
from ferrule.ir.node import ancestors, originating
from ferrule.ops.training import Recompute, Swish


def recompute_activations(results: Sequence[Output], gradients: Sequence[Output]) -> None:
    """Rewire, in place, the nodes that only `gradients` depend on."""
    forward, again = set(ancestors([value.node for value in results])), dict[Output, Output]()
    for node in ancestors([value.node for value in gradients], forward):
        for index, value in enumerate(node.sources):
            if value.node in forward and isinstance(value.op, ops.Gelu | ops.Normalize | Swish):
                if value not in again:
                    with originating(value.node.origins):
                        again[value] = Recompute(value.op)(*value.node.sources)
                node.connect(index, again[value])
