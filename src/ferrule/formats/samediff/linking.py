"""A file's nodes with their ops named and their inputs checked, and the differences between the layouts removed."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from dataclasses import dataclass

import numpy as np

from ferrule.errors import LimitError, ModelError, UnsupportedError
from ferrule.formats.samediff.arrays import number_of
from ferrule.formats.samediff.entries.flow_ops import WITHOUT_RESULT
from ferrule.formats.samediff.entries.tensor_arrays import GIVE_FLOWS
from ferrule.formats.samediff.naming import SCALAR_FAMILIES
from ferrule.formats.samediff.operations import op_name_of
from ferrule.formats.samediff.records import Arguments, FlatGraph, FlatNode, TensorId, Variable
from ferrule.ir import Array
from ferrule.ir.types import FLOAT32, STRING

MAX_OUTPUTS = 1 << 16
# Their scalar is a setting, which their hashed forms have among the floats. In other scalar ops it is an operand.
WITH_SCALAR_SETTING = ("relu", "relu6", "lrelu", "elu")
_INPUT_COUNTS = {"switch": 2, "merge": 2, "enter": 1, "exit": 1, "next_iteration": 1, "loop_cond": 1}


@dataclass(eq=False)
class Item:
    """A node, or a value that the file stores or asks for, whose `op` is "variable"."""

    id: int
    name: str
    op: str | None
    inputs: tuple[TensorId, ...] = ()
    arguments: Arguments = Arguments(types=(0,))  # noqa: RUF009
    scalar: Array | None = None
    # What must be live for this to be.
    controls: tuple[TensorId, ...] = ()
    variable: Variable | None = None
    # For an unknown op, what the file calls it.
    described: str = ""

    @property
    def label(self) -> str:
        return f'{"initializer" if self.variable else self.op or self.described} "{self.name}"'

    @property
    def outputs(self) -> list[TensorId]:
        return [(self.id, index) for index in range(len(self.arguments.types))]


class Links:
    def __init__(self, graph: FlatGraph) -> None:
        self.items: dict[int, Item] = {}
        # For each tensor, the name that it goes by and then the others.
        self.names: dict[TensorId, list[str]] = {}
        counts: dict[int, int] = {}
        for id, index in (*(source for node in graph.nodes for source in node.inputs), *graph.outputs):
            counts[id] = max(counts.get(id, 1), index + 1)
        spare = MAX_OUTPUTS + len(graph.variables) + len(graph.nodes)
        for node in graph.nodes:
            self._add(item := _item(node, graph.is_legacy, max(counts.get(node.id, 1), len(node.arguments.types))))
            if (spare := spare - len(item.arguments.types) + 1) < 0:
                raise LimitError("the nodes claim far more outputs than the file has variables; it is damaged")
            for index, name in enumerate(node.output_names):
                self.names[node.id, index] = [name]
        for variable in graph.variables:
            if variable.kind != "computed" or (variable.array is not None and variable.id[0] not in self.items):
                self._add(Item(variable.id[0], variable.name, "variable", variable=variable))
            self.names.setdefault(variable.id, []).insert(0, variable.name)
        self.by_name = self._name_all()
        self._link_controls(graph)
        for item in self.items.values():
            for source in item.inputs:
                self.require(source, item.label)

    def _add(self, item: Item) -> None:
        if (other := self.items.setdefault(item.id, item)) is not item:
            raise ModelError(f"{other.label} and {item.label} have the same id, {item.id}; the file is damaged")

    def _name_all(self) -> dict[str, TensorId]:
        """Where names clash, a variable's own wins over one made from a node's, and a stored value over a node."""
        tensors = [tensor for item in self.items.values() for tensor in item.outputs]
        made = {(id, index): f"{self.items[id].name}:{index}" for id, index in tensors}
        by_name = {name: tensor for tensor, name in made.items()}
        by_name |= {item.name: (item.id, 0) for item in self.items.values()}
        for tensor in sorted(tensors, key=lambda tensor: self.items[tensor[0]].variable is not None):
            by_name |= dict.fromkeys(self.names.get(tensor, ()), tensor)
        for tensor in tensors:
            own = [self.items[tensor[0]].name] if tensor[1] == 0 else []
            wanted = dict.fromkeys([*self.names.get(tensor, ()), *own, made[tensor]])
            free = [name for name in wanted if name and by_name[name] == tensor]
            self.names[tensor] = free or [f"{made[tensor]}#{tensor[0]}"]
            by_name[self.names[tensor][0]] = tensor
        return by_name

    def _link_controls(self, graph: FlatGraph) -> None:
        waiting = [(node.id, node.control_dependencies) for node in graph.nodes]
        for id, names in [*waiting, *((v.id[0], v.control_dependencies) for v in graph.variables)]:
            if id in self.items and names:
                item = self.items[id]
                item.controls += tuple(self.find(name.removeprefix("^"), f"{item.label} waits for") for name in names)

    def require(self, tensor: TensorId, user: str) -> None:
        if tensor[0] not in self.items or not 0 <= tensor[1] < len(self.items[tensor[0]].arguments.types):
            raise ModelError(f"{user} reads tensor {tensor}, which the file does not define; it is damaged")

    def find(self, name: str, use: str) -> TensorId:
        if name not in self.by_name:
            raise ModelError(f'{use} "{name}", but the graph has no variable of that name; read_variables lists them')
        return self.by_name[name]

    def unread(self) -> list[TensorId]:
        """The results that no node reads, leaving out dummies."""
        read = {source for item in self.items.values() for source in (*item.inputs, *item.controls)}
        skipped = {"variable", *WITHOUT_RESULT, *GIVE_FLOWS, "enter", "next_iteration", "loop_cond"}
        return [t for item in self.items.values() if item.op not in skipped for t in item.outputs if t not in read]

    def needed_for(self, wanted: Iterable[TensorId]) -> set[int]:
        """The ids of the items that `wanted` depends on."""
        reached, stack = set(), [id for id, _ in wanted]
        while stack:
            if (id := stack.pop()) not in reached:
                reached.add(id)
                stack += [source for source, _ in self.items[id].inputs]
        return reached

    def assertions(self, part: Iterable[TensorId] | None) -> list[Item]:
        """For a part of the graph, only those that need no further input and no unknown op."""
        found = [item for item in self.items.values() if item.op == "Assert"]
        if empty := [item for item in found if not item.inputs]:
            raise ModelError(f"{empty[0].label} has no condition; the file is damaged")
        if part is None or not found:
            return found
        unfed = {id for id, item in self.items.items() if item.variable and item.variable.array is None}
        barred = {id for id, item in self.items.items() if item.op is None} | (unfed - self.needed_for(part))
        return [item for item in found if barred.isdisjoint(self.needed_for(item.inputs[:1]))]

    def require_known(self, wanted: Iterable[TensorId]) -> None:
        """Refuse at once all the unknown ops that `wanted` depends on."""
        reached = self.needed_for(wanted)
        unknown: dict[str, list[str]] = {}
        for item in self.items.values():
            if item.op is None and item.id in reached:
                unknown.setdefault(item.described, []).append(item.name)
        if unknown:
            lines = [f'  {op}: "{names[0]}"{_more(names)}' for op, names in sorted(unknown.items())]
            advice = (
                "docs/samediff.md lists the ops that are supported. load_samediff(outputs=...) builds only a part of "
                "the graph, and read_variables reads its weights."
            )
            raise UnsupportedError("\n".join(["the model uses unsupported ops:", *lines, advice]))


def _more(names: Sequence[str]) -> str:
    return f" and {len(names) - 1} more" if names[1:] else ""


def with_order_negated(arguments: Arguments) -> Arguments:
    """A reshape's order is a letter in legacy files. Later it is negative, to tell it from a size."""
    return arguments._replace(integers=(-arguments.integers[0], *arguments.integers[1:]))


def _item(node: FlatNode, is_legacy: bool, count: int) -> Item:
    op, arguments, scalar = op_name_of(node, is_legacy), node.arguments, None
    described = f"{node.op_name or 'an op'} (type {node.op_type}, number {node.op_number})"
    # A legacy node does not list its outputs.
    parts = arguments.integer(0) if op in ("split", "dynamic_partition") else 0
    count = max(count, parts, len(node.inputs) * (op == "identity_n"), 2 * (op in ("switch", "create_list")))
    if count > MAX_OUTPUTS:
        raise LimitError(f'node "{node.name}" has {count:,} outputs, and the limit is {MAX_OUTPUTS:,}')
    if op in _INPUT_COUNTS and count > (2 if op == "switch" else 1):
        raise ModelError(f'{op} "{node.name}" cannot have {count} outputs; the file is damaged')
    if len(node.inputs) != _INPUT_COUNTS.get(op or "", len(node.inputs)):
        raise ModelError(f'{op} "{node.name}" has {len(node.inputs)} inputs, but takes {_INPUT_COUNTS[op or ""]}')
    if node.op_type in SCALAR_FAMILIES[is_legacy] and node.scalar is not None:
        if node.scalar.size != 1 or node.scalar.dtype == STRING:
            raise ModelError(f'the scalar of node "{node.name}" is not one number; the file is damaged')
        if op in WITH_SCALAR_SETTING:
            arguments = arguments._replace(floats=(float(node.scalar.item()),))
        else:
            scalar = np.reshape(node.scalar, ())
    types = (number_of(FLOAT32),) * count if is_legacy else (*arguments.types, *[0] * count)[:count]
    if is_legacy and op == "reshape" and arguments.integer(0) in (ord("c"), ord("f")):
        arguments = with_order_negated(arguments)
    op = "identity" if is_legacy and op == "cast" else op  # There was only one element type.
    return Item(node.id, node.name, op, node.inputs, arguments._replace(types=types), scalar, described=described)
