"""What an ONNX file says, as plain records. They pickle, so a deferred op can keep its part of the model."""

from __future__ import annotations

import heapq
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path
from typing import Any

from ferrule.errors import LimitError, ModelError
from ferrule.ir import Array, DType
from ferrule.ir.types import Kind

MAX_NESTING = 32


def domain_named(name: str) -> str:
    return "" if name == "ai.onnx" else name


def without_trailing_blanks(names: list[str]) -> list[str]:
    while names and not names[-1]:
        names.pop()
    return names


def check_nesting(depth: int) -> None:
    if depth > MAX_NESTING:
        raise LimitError(f"graphs or types are nested more than {MAX_NESTING} deep, which is the limit")


def node_label(op_type: str, name: str, position: int) -> str:
    return f'{op_type} "{name}"' if name else f"{op_type} node {position}"


@dataclass(frozen=True)
class Declared:
    """A type as the file declares it. `text` is ONNX Runtime's spelling, such as "seq(tensor(float))"."""

    kind: Kind = "unknown"
    dtype: DType | None = None
    shape: tuple[int | str | None, ...] | None = None
    text: str = ""


@dataclass(frozen=True)
class Reference:
    """An attribute in a function's body that stands for one of the caller's."""

    name: str


@dataclass(eq=False, slots=True)
class NodeRecord:
    label: str
    domain: str
    op_type: str
    overload: str
    inputs: Sequence[str]
    outputs: Sequence[str]
    attributes: Mapping[str, Any]
    # The values that its subgraphs read from around them.
    captures: Sequence[str] = field(init=False)

    def __post_init__(self) -> None:
        graphs = self.subgraphs()
        self.captures = tuple(dict.fromkeys(name for graph in graphs for name in graph.free_names)) if graphs else ()

    def subgraphs(self) -> list[GraphRecord]:
        if not self.attributes:
            return []
        return [value for value in self.attributes.values() if isinstance(value, GraphRecord)]


@dataclass(eq=False)
class GraphRecord:
    """The nodes are put in an order in which they can run."""

    name: str
    inputs: Sequence[tuple[str, Declared]]
    outputs: Sequence[tuple[str, Declared]]
    initializers: Mapping[str, Array]
    nodes: Sequence[NodeRecord]
    description: str = ""
    # Each name that is used here but not defined, and its first user.
    free_names: dict[str, str] = field(init=False)

    def __post_init__(self) -> None:
        given = {name for name, _ in self.inputs}
        if len(given) < len(self.inputs):
            raise ModelError(f'graph "{self.name}" has two inputs of one name; rename one')
        given.update(self.initializers)
        makers: dict[str, int] = {}
        for position, node in enumerate(self.nodes):
            for name in filter(None, node.outputs):
                if name in makers or name in given:
                    raise ModelError(f'{node.label} defines "{name}", which is already defined; rename one of them')
                makers[name] = position
        self.free_names = {}
        is_sorted = True
        for position, node in enumerate(self.nodes):
            for name in (*node.inputs, *node.captures):
                if name in makers:
                    is_sorted &= makers[name] < position
                elif name and name not in given:
                    self.free_names.setdefault(name, node.label)
        for name, _ in self.outputs:
            if name not in makers and name not in given:
                self.free_names.setdefault(name, f'the output list of graph "{self.name}"')
        if not is_sorted:
            self.nodes = _sorted(self.nodes, makers)

    def require_closed(self) -> None:
        for name, user in self.free_names.items():
            raise ModelError(
                f'{user} reads the undefined value "{name}": no input, initializer or node gives it; '
                "export the model again"
            )

    def walk(self) -> Iterator[NodeRecord]:
        """Every node, with those of subgraphs."""
        for node in self.nodes:
            yield node
            for graph in node.subgraphs():
                yield from graph.walk()

    @cached_property
    def depth(self) -> int:
        return 1 + max((graph.depth for node in self.nodes for graph in node.subgraphs()), default=0)


def _sorted(nodes: Sequence[NodeRecord], makers: Mapping[str, int]) -> list[NodeRecord]:
    needs = [{makers[name] for name in (*node.inputs, *node.captures) if name in makers} for node in nodes]
    users: list[list[int]] = [[] for _ in nodes]
    for position, need in enumerate(needs):
        for maker in need:
            users[maker].append(position)
    ready = [position for position, need in enumerate(needs) if not need]
    order = []
    while ready:
        order.append(done := heapq.heappop(ready))
        for user in users[done]:
            needs[user].remove(done)
            if not needs[user]:
                heapq.heappush(ready, user)
    if len(order) < len(nodes):
        # What is left includes nodes that merely follow a cycle, so walk back until one repeats.
        position, seen = next(position for position, need in enumerate(needs) if need), set()
        while position not in seen:
            seen.add(position)
            position = min(needs[position])
        raise ModelError(f"the graph has a cycle: {nodes[position].label} depends on its own result; use a Loop")
    return [nodes[position] for position in order]


@dataclass(eq=False)
class FunctionRecord:
    body: GraphRecord
    defaults: Mapping[str, Any]
    opsets: Mapping[str, int]


Functions = Mapping[tuple[str, str, str], FunctionRecord]


@dataclass(eq=False)
class ModelRecord:
    ir_version: int
    opsets: Mapping[str, int]
    graph: GraphRecord
    functions: Functions
    about: Mapping[str, Any]
    # Each file of external data: as it is named, and as that name resolves.
    data_files: list[tuple[Path, Path]]
