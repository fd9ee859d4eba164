"""When each tensor is live. SameDiff has no regions, only switches whose untaken side is dead, so this finds them.

A tensor's *conditions* are the facts that hold whenever it is live: a predicate has a value, or a loop is running.
"""

from __future__ import annotations

from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import TypeAlias

from ferrule.errors import LimitError, ModelError, UnsupportedError
from ferrule.formats.samediff.linking import Item, Links
from ferrule.formats.samediff.records import TensorId

MAX_NESTING = 32

# A predicate and its value, or the id of a frame.
Condition: TypeAlias = tuple[TensorId, bool] | int
Conditions: TypeAlias = frozenset[Condition]


@dataclass(eq=False)
class Frame:
    """One loop. Each of its merges carries a value: first that of an enter, and then that of a next_iteration."""

    id: int
    merges: list[int] = field(default_factory=list)
    firsts: list[TensorId] = field(default_factory=list)
    nexts: list[TensorId] = field(default_factory=list)
    exits: list[Item] = field(default_factory=list)
    predicate: TensorId = (0, 0)


@dataclass(frozen=True)
class Choice:
    """What a merge of two branches takes."""

    predicate: TensorId
    then: TensorId
    otherwise: TensorId


class Liveness:
    def __init__(self, links: Links) -> None:
        self.items = links.items
        self.frames: dict[int, Frame] = {}
        # By the id of a loop's merge or exit.
        self.frame_of: dict[int, Frame] = {}
        self.choices: dict[int, Choice] = {}
        # The merges of which only one input can ever be live.
        self.only_input: dict[int, TensorId] = {}
        self.conditions: dict[TensorId, Conditions] = {}
        self._roots: dict[TensorId, TensorId] = {}
        self._find_frames()
        # Items of one depth have the same number of merges and exits on their longest path, so none waits for another.
        self.depth: dict[int, int] = {}
        for item in self._ordered():
            self._visit(item)
        self.position = {id: (depth, count) for count, (id, depth) in enumerate(self.depth.items())}

    def root(self, tensor: TensorId) -> TensorId:
        """Where a value comes from, behind the ops that only hand it on."""
        path: dict[TensorId, None] = {}
        while tensor not in self._roots:
            item = self.items[tensor[0]]
            if item.op not in ("identity", "loop_cond", "switch", "enter") or len(item.inputs) < 1:
                break
            if tensor in path:
                raise _cycle(item)
            path[tensor] = None
            tensor = item.inputs[0]
        found = self._roots.get(tensor, tensor)
        self._roots.update(dict.fromkeys(path, found))
        return found

    def _find_frames(self) -> None:
        for item in self.items.values():
            sources = {self.items[id].op: self.items[id] for id, _ in item.inputs} if item.op == "merge" else {}
            if "next_iteration" in sources:
                if "enter" not in sources or not sources["enter"].arguments.integers:
                    raise ModelError(f"{item.label} ends a trip of a loop, but no enter with a frame id starts it")
                id = sources["enter"].arguments.integers[0]
                frame = self.frame_of[item.id] = self.frames.setdefault(id, Frame(id))
                frame.merges.append(item.id)
                frame.firsts.append((sources["enter"].id, 0))
                frame.nexts.append((sources["next_iteration"].id, 0))
        for item in [item for item in self.items.values() if item.op == "exit"]:
            switch = self.items[item.inputs[0][0]]
            merge = self.items[self.root(item.inputs[0])[0]]
            if switch.op != "switch" or item.inputs[0][1] or merge.op != "merge" or merge.id not in self.frame_of:
                raise UnsupportedError(f"{item.label} must read output 0 of a switch on a value that a loop carries")
            frame, predicate = self.frame_of[merge.id], self.root(switch.inputs[1])
            if frame.exits and frame.predicate != predicate:
                raise UnsupportedError(f"{item.label} and {frame.exits[0].label} end one loop on different conditions")
            frame.predicate, self.frame_of[item.id] = predicate, frame
            frame.exits.append(item)

    def sources(self, item: Item) -> Iterable[TensorId]:
        """What an item's value is made from. An exit needs its whole loop, and inside it a merge needs only a start."""
        if (frame := self.frame_of.get(item.id)) is None:
            return item.inputs
        if item.op == "exit":
            return [*item.inputs, frame.predicate, *frame.firsts, *frame.nexts]
        return [source for source in item.inputs if self.items[source[0]].op == "enter"]

    def _ordered(self) -> list[Item]:
        order, finished = [], dict[int, bool]()
        stack = [(item, False) for item in reversed(self.items.values())]
        while stack:
            item, is_leaving = stack.pop()
            if is_leaving:
                order.append(item)
                finished[item.id] = True
            elif item.id not in finished:
                finished[item.id] = False
                stack.append((item, True))
                stack += [(self.items[id], False) for id, _ in (*self.sources(item), *item.controls)]
            elif not finished[item.id]:
                raise _cycle(item)
        return order

    def _visit(self, item: Item) -> None:
        sources = [*self.sources(item), *item.controls]
        frame = self.frame_of.get(item.id)
        joins = item.op == "exit" or (item.op == "merge" and frame is None)
        self.depth[item.id] = max((self.depth[id] for id, _ in sources), default=0) + joins
        found: Conditions = frozenset().union(*(self.conditions[source] for source in sources))
        if frame is not None and item.op == "exit":
            found -= {frame.id, (frame.predicate, False), (frame.predicate, True)}
        elif frame is not None:
            found |= {frame.id}
        elif item.op == "merge":
            found = self._merged(item, found)
        if len(found) > 2 * MAX_NESTING:
            raise LimitError(f"branches and loops around {item.label} are nested more than {MAX_NESTING} deep")
        for tensor in item.outputs:
            side = {(self.root(item.inputs[1]), bool(tensor[1]))} if item.op == "switch" else set()
            self.conditions[tensor] = found | side if side else found

    def _merged(self, item: Item, both: Conditions) -> Conditions:
        first, second = item.inputs
        for live, other in ((first, second), (second, first)):
            if _opposed(self.conditions[other], self.conditions[other]):
                self.only_input[item.id] = live
                return self.conditions[live]
        if not (opposed := _opposed(self.conditions[first], self.conditions[second])):
            return both
        predicate, value = min(opposed)
        self.choices[item.id] = Choice(predicate, *((first, second) if value else (second, first)))
        return both - {(predicate, False), (predicate, True)}


def _opposed(ours: Conditions, theirs: Conditions) -> list[tuple[TensorId, bool]]:
    return [each for each in ours if isinstance(each, tuple) and (each[0], not each[1]) in theirs]


def _cycle(item: Item) -> ModelError:
    return ModelError(f"the graph has a cycle: {item.label} depends on its own result other than through a loop")
