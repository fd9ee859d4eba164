"""What can be said of a stored graph without building it."""

from __future__ import annotations

from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from ferrule.ir import Graph, Parameter


@dataclass(frozen=True)
class Summary:
    name: str
    metadata: dict[str, Any]
    # A default here only says that there is one.
    parameters: list[Parameter]
    output_names: list[str]

    @staticmethod
    def of(graph: Graph) -> Summary:
        ops = [value.op for value in graph.inputs.values() if isinstance(value.op, Parameter)]
        ops = [op if op.default is None else replace(op, default=np.zeros(0)) for op in ops]
        return Summary(graph.name, graph.metadata, ops, graph.output_names)
