"""Applies rules in sweeps from inputs to outputs. A rewrite costs as much as the nodes that it adds and removes."""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from contextlib import contextmanager

from ferrule.errors import GraphError
from ferrule.ir import Graph, Node, Output, Parameter, TensorType
from ferrule.ir.node import ancestors, hand_over, originating
from ferrule.ir.sizes import UnknownSize, may_be_same
from ferrule.ops.elementwise import Elementwise
from ferrule.ops.movement import Reshape
from ferrule.rewrite.rules import Declined, Refusal, Rule

# A node that replaces a replacement, and so on this many times over, comes from rules that undo each other.
MAX_GENERATIONS = 200
MAX_ORIGINS = 32


def rewrite(graph: Graph, rules: Iterable[Rule], refusals: list[Refusal] | None = None) -> int:
    """Apply `rules` in place until none fits, and return the number of rewrites. Earlier rules are tried first.

    `refusals` receives the reasons for which rules declined the nodes that remain.
    """
    rules = list(rules)
    for given in rules:
        if not isinstance(given, Rule):
            raise GraphError(f"{given!r} is not a rule; decorate it with @rule(pattern)")
    driver = _Driver(graph, rules, explains=refusals is not None)
    with _outsiders_hidden(driver.live):
        while driver.sweep():
            pass
    if refusals is not None:
        refusals += dict.fromkeys(driver.refusals)
    return driver.count


def _detach(node: Node) -> None:
    for index, source in enumerate(node.sources):
        source.tensor.readers.pop((node.serial, index), None)


@contextmanager
def _outsiders_hidden(live: set[Node]) -> Iterator[None]:
    """Nodes that someone holds but no output depends on must not count as consumers while rules run."""
    readers = (reader() for node in live for tensor in node.tensors for reader in tensor.readers.values())
    outsiders = {node for node in readers if node is not None and node not in live}
    for node in outsiders:
        _detach(node)
    try:
        yield
    finally:
        for node in ancestors(outsiders, live):
            _attach(node)


def _attach(node: Node) -> None:
    for index, source in enumerate(node.sources):
        node.connect(index, source)


def _is_read(node: Node) -> bool:
    return any(reader() is not None for tensor in node.tensors for reader in tensor.readers.values())


class _Driver:
    def __init__(self, graph: Graph, rules: list[Rule], explains: bool) -> None:
        self.graph, self.rules, self.explains = graph, rules, explains
        self.live = set(graph.nodes())
        self.visited: set[Node] = set()
        self.index: dict[object, list[Rule]] = {}
        self.lineage: dict[int, tuple[str, ...]] = {}  # By serial: the rules that led to each new node.
        self.refusals: list[Refusal] = []
        self.count = 0

    def sweep(self) -> bool:
        """Visit every node after its sources, new nodes included, and say whether anything changed."""
        before = self.count
        self.refusals.clear()
        self.visited.clear()
        stack = self.graph.nodes()[::-1]
        while stack:
            node = stack.pop()
            if node in self.live and node not in self.visited:
                if (added := self.visit(node)) is None:
                    self.visited.add(node)
                else:
                    stack += [node, *reversed(added)]  # The node lives on if it has other results.
        return self.count > before

    def rules_for(self, node: Node) -> list[Rule]:
        op = node.op
        key = op.function if isinstance(op, Elementwise) else type(op)
        if key not in self.index:
            self.index[key] = [rule for rule in self.rules if rule.pattern.may_match(op)]
        return self.index[key]

    def visit(self, node: Node) -> list[Node] | None:
        """Apply the first rule that accepts the node. Returns the nodes to visit next, or None if no rule did."""
        if not (rules := self.rules_for(node)):
            return None
        with originating(node.origins):
            for root in node.outputs:
                for rule in rules if root.tensor.readers else ():
                    for bound in rule.pattern.matches(root, {"root": root}):
                        try:
                            result = rule.apply(bound)
                        except UnknownSize as question:
                            result = Declined(f"it does not hold for every value of {question.size}")
                        if isinstance(result, Declined):
                            if self.explains:
                                self.refusals.append(Refusal(rule.name, repr(node), result.reason))
                        elif result != root and root.consumers:
                            return self.replace(rule, root, _with_type_of(root, result, rule))
        return None

    def replace(self, rule: Rule, old: Output, new: Output) -> list[Node]:
        # Visited nodes precede `old`, so the search for a cycle need not enter them.
        unvisited = ancestors([new.node], self.visited)
        added = [node for node in unvisited if node not in self.live]
        if old.node in unvisited:
            raise GraphError(f"the rule {rule.name} replaces {old.node} by a value that depends on it: a cycle")
        if any(isinstance(node.op, Parameter) for node in added):
            raise GraphError(f"the rule {rule.name} replaces {old.node} by a value that depends on a new input")
        lineage = (*self.lineage.get(old.node.serial, ()), rule.name)
        if len(lineage) > MAX_GENERATIONS:
            names = ", ".join(sorted(set(lineage[MAX_GENERATIONS // 2 :])))
            raise GraphError(f"rewriting {old.node} never ends; make one of these rules decline its result: {names}")
        for node in added:
            self.lineage[node.serial] = lineage
            _attach(node)
        self.live.update(added)
        for reader in old.consumers:
            reader.node.connect(reader.index, new)
        hand_over(old, new)
        _inherit(added, self.remove_unused(old.node))
        self.count += 1
        return unvisited

    def remove_unused(self, start: Node) -> list[Node]:
        removed, stack = [], [start]
        while stack:
            node = stack.pop()
            if node in self.live and not isinstance(node.op, Parameter) and not _is_read(node):
                if node.op.opaque and node is not start and node.defined_symbols():
                    continue  # Other nodes may need the sizes that it reveals.
                self.live.remove(node)
                self.visited.discard(node)
                _detach(node)
                removed.append(node)
                stack += [source.node for source in node.sources]
        return removed


def _with_type_of(old: Output, new: Output, rule: Rule) -> Output:
    """`new` with its sizes written as those of `old` are, since the types of later nodes were inferred from those."""
    wanted, found = old.type, new.type
    if wanted == found:
        return new
    if (
        isinstance(wanted, TensorType)
        and isinstance(found, TensorType)
        and (wanted.dtype, wanted.rank) == (found.dtype, found.rank)
        and all(map(may_be_same, wanted.shape, found.shape))
    ):
        return Reshape(wanted.shape)(new)
    raise GraphError(f"the rule {rule.name} replaces {old.node} of type {wanted} by {found}; keep the type")


def _inherit(added: list[Node], removed: list[Node]) -> None:
    """The last new node stands for all removed ones. An input's rt_info goes to new inputs with the same source."""
    if not added:
        return
    heir = added[-1]
    origins = [*heir.origins, *(origin for node in removed for origin in node.origins)]
    heir.origins = tuple(dict.fromkeys(origins))[:MAX_ORIGINS]
    for node in removed:
        if node.rt_info:
            heir.rt_info.update(node.rt_info | heir.rt_info)
        for index, info in node.input_info.items():
            handles = [handle for new in added for handle in new.inputs]
            same_source = [handle for handle in handles if handle.source == node.sources[index]]
            # Failing that, the input in the same place on the same kind of op, such as weights that were rescaled.
            same_place = [h for h in handles if h.index == index and h.node.op == node.op]
            for handle in same_source or same_place:
                handle.rt_info.update(info | handle.rt_info)
