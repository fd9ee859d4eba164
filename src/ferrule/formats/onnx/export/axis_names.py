"""The names that an exported model gives to the open axes of its inputs and outputs."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from typing import Any

from ferrule.ir import Graph, Output, TensorType
from ferrule.ir.equations import Nominal

# A name or None for each axis of a value.
Labels = Sequence[str | None]


def axis_names(graph: Graph) -> tuple[dict[str, Labels], dict[str, Labels]]:
    """For each input, and for each output. Outputs keep the names in their file, unless an edit has outdated those."""
    nominal = Nominal()

    def inferred(value: Output) -> Labels:
        return [nominal.name(size) for size in value.shape] if isinstance(value.type, TensorType) else []

    about = graph.metadata.get("onnx") or {}
    inputs = {name: inferred(value) for name, value in graph.inputs.items()}
    old_inputs, old_outputs = _listed(about.get("inputs", ())), _listed(about.get("outputs", ()))
    same_inputs = all(inputs.get(name) == labels for name, labels in old_inputs.items())
    # Runtimes take axes of one name for equal, and with other inputs the file's word for that no longer holds.
    outdated = (
        set() if same_inputs else {label for labels in (*inputs.values(), *old_inputs.values()) for label in labels}
    )
    outputs = {}
    for name, value in graph.outputs.items():
        labels, declared = inferred(value), old_outputs.get(name, ())
        if name in value.tensor.names and len(declared) == len(labels):
            pairs = zip(declared, labels, strict=True)
            labels = [old or new if same_inputs else new or (None if old in outdated else old) for old, new in pairs]
        outputs[name] = labels
    return inputs, outputs


def _listed(rows: Iterable[Any]) -> dict[str, Labels]:
    return {
        name: [size if isinstance(size, str) and size != "?" else None for size in shape or ()]
        for name, _, shape in rows
    }
