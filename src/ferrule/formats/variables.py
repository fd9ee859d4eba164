"""What part a value plays in a model: the kinds of variable that model files tell apart."""

from __future__ import annotations

from typing import Literal

from ferrule.ir import Array, Graph, Output, Parameter
from ferrule.ir.types import type_of
from ferrule.ops.sources import Constant

Kind = Literal["trainable", "constant", "placeholder", "computed"]
# The key in a value's rt_info that marks stored elements as ones that training changes.
TRAINABLE = "trainable"


def trainable(name: str, array: Array) -> Output:
    """A weight: an input with a stored value, so that it is a constant until it is fed."""
    value = Parameter(name, type_of(array), array)().named(name)
    value.rt_info[TRAINABLE] = True
    return value


def stored_array(value: Output) -> Array | None:
    op = value.op
    return op.value if isinstance(op, Constant) else op.default if isinstance(op, Parameter) else None


def kind_of(value: Output) -> Kind:
    if value.rt_info.get(TRAINABLE) and stored_array(value) is not None:
        return "trainable"
    if isinstance(value.op, Parameter):
        return "placeholder"
    return "constant" if isinstance(value.op, Constant) else "computed"


def weights_of(graph: Graph) -> dict[str, Output]:
    """The values that have a name and stored elements, each under its first name."""
    weights = {name: value for name, value in graph.inputs.items() if stored_array(value) is not None}
    for node in graph.nodes():
        if isinstance(node.op, Constant) and (names := node.tensors[0].names):
            weights.setdefault(names[0], node.output())
    return weights
