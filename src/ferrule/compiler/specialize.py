"""Rebuilding a graph for the compiler: deferred ops are expanded, control flow is made native, and every condition
on open sizes becomes a check. What cannot be settled before a run is left to `partition.py`."""

from __future__ import annotations

from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from ferrule import ops
from ferrule.backends.device import Device
from ferrule.backends.reference.interpreter import check_promise
from ferrule.compiler.partition import copy_of, finished, is_constant
from ferrule.compiler.request import NeedsInputs
from ferrule.errors import FerruleError, LimitError
from ferrule.ir import Array, Graph, Node, Op, OpaqueType, Output, Parameter, Result, TensorType, Undecided
from ferrule.ir.conditions import equal_sizes, negation, require
from ferrule.ir.constraints import Constraints, Symbols
from ferrule.ir.graph import bind_symbols
from ferrule.ir.node import ancestors, next_serial, originating
from ferrule.ir.sizes import (
    Call,
    Expression,
    Size,
    Symbol,
    UnknownSize,
    fixed,
    fresh_symbol,
    from_atom,
    knowing,
    larger,
    substitute,
    symbols_in,
)
from ferrule.ir.types import BOOL, INT64, is_integer, normalized
from ferrule.lower.control import NOTHING, Branch, Iterate, ReadSizes, Region
from ferrule.ops.dynamic import once_ranked
from ferrule.ops.known import (
    UnknownValue,
    follows_sizes,
    from_elements,
    is_settled,
    is_small,
    known,
    known_sizes,
    reading,
    settle,
)
from ferrule.ops.opaque import Control, Deferred, Host, If, Loop
from ferrule.ops.quantization import BlockProduct
from ferrule.ops.recurrence import Recurrence
from ferrule.ops.sources import ShapeOf, size_tensor
from ferrule.ops.windows import Windowed
from ferrule.runtime.values import on_host

MAX_DEPTH = 100
# Deeper control flow is driven from Python, which keeps the compiler's own recursion short.
MAX_NATIVE_DEPTH = 12

# Ops whose neighbours are worth fusing and recognising, which needs their sizes written alike.
_HEAVY = (ops.MatMul, Windowed, ops.Attention, BlockProduct, Recurrence, Deferred, Control)


@dataclass
class Job:
    """What all parts of one compilation share."""

    device: Device
    symbols: Symbols = field(default_factory=Symbols)
    # The inputs, each with its value if a run is waiting.
    arguments: dict[Output, Any] = field(default_factory=dict)
    # Whether to compile past a size that depends on data. If not, that part waits for the size.
    looks_ahead: bool = True
    # Set once a branch was taken on a guess, so that a later error may be the guess's fault.
    has_guessed: bool = False

    def can_observe(self, size: Size) -> bool:
        return not isinstance(size, Expression) or size.symbols <= self.symbols.examples.keys()

    def has_seen(self, size: Expression) -> bool:
        return all(self.symbols.examples.get(symbol) is not None for symbol in size.symbols)


@dataclass
class Scope:
    """One graph in the making: the model, a branch or a loop's body."""

    job: Job
    constraints: Constraints
    nesting: int = 0
    # The symbols that a run reads from small integer tensors.
    reads: dict[Output, Array] = field(default_factory=dict)
    # Deferred nodes that could not be expanded, and all that depend on them.
    waiting: set[Node] = field(default_factory=set)
    after_heavy: set[Node] = field(default_factory=set)
    # The count of unifications as of which each node's sizes are written.
    versions: dict[Node, int] = field(default_factory=dict)

    def refresh(self, node: Node) -> None:
        """An opaque node keeps its types, since they say which symbols it reveals."""
        if not node.op.opaque and self.versions.get(node) != (version := self.job.symbols.version):
            self.versions[node] = version
            for tensor in node.tensors:
                tensor.type = normalized(tensor.type)

    def region(self, inputs: Sequence[Output], results: Sequence[Output]) -> Region:
        return finished(inputs, results, self.constraints, self.waiting, self.job.device.supports)


class Specializer:
    """Maps old values to new ones, and old symbols to new sizes. The scope's constraints must be the known facts."""

    def __init__(self, scope: Scope, values: dict[Output, Output], sizes: dict[Symbol, Size], depth: int = 0) -> None:
        if depth > MAX_DEPTH:
            raise LimitError(f"branches and functions are nested more than {MAX_DEPTH} deep")
        self.scope, self.job, self.constraints = scope, scope.job, scope.constraints
        self.values, self.sizes, self.depth = values, sizes, depth
        self.memo: dict[Call, Size] = {}
        self.is_near_heavy = False

    def rebuild(self, nodes: Sequence[Node], feed_heavy: bool = False) -> None:
        before_heavy: set[Node] = set()
        for node in reversed(nodes):
            if node in before_heavy or isinstance(node.op, _HEAVY):
                before_heavy.update(source.node for source in node.sources)
        for node in nodes:
            if isinstance(node.op, Parameter | Result):
                continue
            sources = [self.values[source] for source in node.sources]
            try:
                with originating(node.origins):
                    results = self._visit(node, sources, feed_heavy or node in before_heavy)
                    for old, new in zip(node.outputs, results, strict=True):
                        self.values[old] = self._keep_promise(old, new) if node.op.opaque else new
            except FerruleError as error:
                if not node.origins or node.origins[0] in str(error):
                    raise
                raise type(error)(f"{node}: {error}") from None

    def _visit(self, node: Node, sources: list[Output], feeds_heavy: bool) -> Sequence[Output]:
        scope, constraints = self.scope, self.constraints
        for source in sources:
            scope.refresh(source.node)
        heavy = [source for source in sources if source.node in scope.after_heavy]
        self.is_near_heavy = feeds_heavy or bool(heavy)
        if (scope.waiting or not self.job.looks_ahead) and self._must_wait(node, sources):
            scope.waiting.add(new := self._node(node, node.op.with_sizes(self.sizes, self.memo), sources))
            return new.outputs
        constraints.unifies = self.is_near_heavy and not self.job.symbols.is_general
        constraints.rigid = [size for x in heavy if isinstance(x.type, TensorType) for size in x.shape]
        with constraints.recording(str(node)):
            op = node.op.map_sizes(self._size)
            if (results := self._resolved(op, sources)) is None:
                new = self._node(node, op, sources)
                if isinstance(op, Deferred) and not all(isinstance(x.op, Parameter) or is_constant(x) for x in sources):
                    scope.waiting.add(new)
                results = [self._folded(output) for output in new.outputs]
        if heavy or isinstance(op, _HEAVY):
            scope.after_heavy.update(result.node for result in results if not is_settled(result))
        return results

    def _size(self, size: Size) -> Size:
        if not isinstance(size, Expression):
            return size
        return self.constraints.normalized(substitute(size, self.sizes, self.memo))

    def _must_wait(self, node: Node, sources: list[Output]) -> bool:
        sizes = [self.sizes.get(symbol, from_atom(symbol)) for symbol in node.op.symbols]
        needs = [source.node for source in sources] + [n for symbol in symbols_in(sizes) for n in symbol.definers]
        if not self.scope.waiting.isdisjoint(needs):
            return True
        sizes += [size for source in sources if isinstance(source.type, TensorType) for size in source.shape]
        return not self.job.looks_ahead and not all(map(self.job.can_observe, sizes))

    def _node(self, old: Node, op: Op, sources: Sequence[Output]) -> Node:
        new = Node(op, sources)
        new.rt_info = old.rt_info.copy()
        if op.opaque:
            self.job.symbols.reveal(new.defined_symbols())
        return new

    def _folded(self, value: Output) -> Output:
        node = value.node
        if isinstance(node.op, ShapeOf):
            return settle(value)
        if not node.sources or node in self.scope.waiting:
            return value
        if not self.job.device.supports(node) and all(map(is_constant, node.sources)):
            elements = known(value)  # Better worked out now than on the host in every run.
            return value if elements is None else from_elements(elements, value)
        return settle(value) if all(map(is_settled, node.sources)) else value

    def _resolved(self, op: Op, sources: list[Output]) -> Sequence[Output] | None:
        """What a deferred op or control flow comes to, if that can be said."""
        if not op.opaque:
            return None
        is_near_heavy = self.is_near_heavy
        if isinstance(op, Host) and (expand := self.job.device.expansion(op, sources)):
            # On constants it is better worked out now, since its result may be a setting.
            is_known = all(map(is_constant, sources)) and all(known(x) is not None for x in Node(op, sources).outputs)
            return None if is_known else self._revisit(expand(*sources), sources, False)
        if isinstance(op, Deferred):
            self.constraints.unifies = False  # Its nodes are built again, each in the light of its own neighbours.
            results = self._decided(lambda: op.expand(*sources), sources)
            return None if results is None else self._revisit(results, sources, is_near_heavy)
        if isinstance(op, If) and isinstance(sources[0].type, TensorType):
            return self._if(op, sources[0], sources[1:])
        if isinstance(op, Loop) and all(isinstance(x.type, TensorType) for x in sources[: 2 + op.carried]):
            return self._loop(op, sources)
        return None

    # Deferred ops

    def _decided(self, attempt: Callable[[], Any], sources: Sequence[Output]) -> Any:
        """`attempt()`, with whatever it asks for: the elements of a tensor as symbols, or an answer from the inputs."""
        constraints, label, decides, wanted = self.constraints, str(self.constraints.label), False, None
        newest = 0
        while True:
            try:
                with constraints.recording(label, decides), reading(self.scope.reads):
                    if wanted is not None and not self._read(*wanted):
                        self._pin(wanted[0], sources)
                        return None
                    for source in sources:
                        self.scope.refresh(source.node)
                    wanted, newest = None, next_serial()
                    return attempt()
            except UnknownValue as question:
                wanted = question.value, newest
            except UnknownSize as question:
                if decides or not self.job.can_observe(question.size):
                    return None
                if not self.job.has_seen(question.size):
                    raise NeedsInputs(f"what {label} does depends on the value of {question.size}") from None
                decides = True
            except Undecided:
                return None

    def _read(self, value: Output, newest: int) -> bool:
        """Have a run read the fewest integers that let the algebra follow `value`. Nodes after `newest` won't last."""
        scope, job, stack, seen, unknown = self.scope, self.job, [value], {value}, []
        while stack:
            current = stack.pop()
            if current in scope.reads or is_settled(current) or not isinstance(current.type, TensorType):
                continue
            if is_integer(current.dtype) and current.rank <= 2 and not is_small(current):
                for size in current.shape:
                    fixed(size)  # The length of a shape is a rank.
            for each in (*current.node.sources, current):
                scope.refresh(each.node)
            if follows_sizes(current.node) and current.node.sources:
                stack += [source for source in current.node.sources if source not in seen]
                seen.update(current.node.sources)
            elif known(current) is None:
                unknown.append(current)
        for each in unknown:
            is_readable = is_small(each) and (is_integer(each.dtype) or each.dtype == BOOL)
            if not is_readable or each.node.serial > newest or not (job.looks_ahead or each in job.arguments):
                return False
        for each in unknown:
            scope.reads[each] = self._revealed(each)
        return bool(unknown)

    def _revealed(self, value: Output) -> Array:
        name = getattr(value.op, "label", None) or str(value.node)
        count, symbols = int(np.prod(value.static_shape)), self.job.symbols
        sizes = [fresh_symbol(name if count == 1 else f"{name}[{n}]", value.dtype.kind == "i") for n in range(count)]
        revealed: Any = tuple(size.atom for size in sizes)
        Node(ReadSizes((NOTHING,), revealed, frozenset()), [ops.cast(value, INT64)])
        symbols.reveal(revealed)
        if value in self.job.arguments:
            given = self.job.arguments[value]
            numbers = [None] * count if given is None else on_host(given).ravel().astype(INT64).tolist()
            symbols.examples.update(zip(revealed, numbers, strict=True))
        return np.array(sizes, object).reshape(value.static_shape)

    def _pin(self, value: Output, sources: Sequence[Output]) -> None:
        """Ask for the inputs that decide `value` as constants, if they are settings or it is the last chance."""
        is_last_chance = all(isinstance(source.op, Parameter) or is_constant(source) for source in sources)
        nodes = ancestors([value.node])
        inputs = [node.output() for node in nodes if isinstance(node.op, Parameter)]
        are_settings = all(is_small(x) for node in nodes for x in node.outputs) and not any(n.op.opaque for n in nodes)
        are_settings = are_settings and all(is_integer(x.dtype) or x.dtype == BOOL for x in inputs)
        are_given = all(x in self.job.arguments and isinstance(x.type, TensorType) for x in inputs)
        if inputs and are_given and (is_last_chance or are_settings):
            raise NeedsInputs(f"{self.constraints.label} takes a setting from an input", inputs)

    def _revisit(self, results: Sequence[Output], sources: Collection[Output], feed_heavy: bool) -> list[Output]:
        """What an expansion built may itself be foldable, or hold branches and deferred ops."""
        boundary = {source.node for source in sources}
        boundary |= {node for symbol in self.job.symbols.stages for node in symbol.definers}
        values = {output: output for node in boundary for output in node.outputs}
        inner = Specializer(self.scope, values, {}, self.depth + 1)
        inner.rebuild(ancestors([result.node for result in results], boundary), feed_heavy)
        return [inner.values[result] for result in results]

    def _keep_promise(self, old: Output, new: Output) -> Output:
        """`new`, with at least as much known of its type as the nodes that read `old` were built on."""
        if isinstance(old.type, TensorType) and isinstance(new.type, OpaqueType):
            node = Node(Deferred((old.type,), "Identity", once_ranked), [new])
            self.job.symbols.reveal(node.defined_symbols())
            self.scope.waiting.add(node)
            new = node.output()
        if isinstance(old.type, TensorType) and new.node not in self.scope.waiting:
            with self.constraints.recording(str(old.node)):
                check_promise(old.node, old.type, new.type)
        bind_symbols(old.type, new.type, self.sizes)
        return new

    # Control flow

    def _inline(self, region: Graph, arguments: Sequence[Output], scope: Scope | None = None) -> list[Output]:
        inner = Specializer(scope or self.scope, {}, {}, self.depth + 1)
        for parameter, argument in zip(region.inputs.values(), arguments, strict=True):
            inner.values[parameter] = inner._keep_promise(parameter, argument)
        inner.rebuild(region.nodes(), self.is_near_heavy)
        return [inner.values[value] for value in region.output_values]

    def _if(self, op: If, condition: Output, arguments: list[Output]) -> Sequence[Output] | None:
        require(equal_sizes(condition.type.size, 1), "the condition must hold one element, but is ", condition.type)  # type: ignore[union-attr]
        condition = self._folded(ops.reshape(condition, ()))
        with reading(self.scope.reads):
            elements = known(condition)
        truth = None if elements is None else self.constraints.normalized(elements.item())
        if truth is not None and not isinstance(truth, Expression):
            return self._inline(op.regions[0 if truth else 1], arguments)
        if (results := self._branch(op, condition, arguments)) is not None:
            return results
        if truth is not None and self.job.can_observe(truth) and not self.job.has_seen(truth):
            # Exporters ask whether an axis is 1 so as to squeeze it, and the model was written for the answer yes.
            self.job.has_guessed = True
            self.constraints.record(negation(equal_sizes(truth, 0)), "guarded", ("its branches differ in rank",))
            return self._inline(op.regions[0], arguments)
        if not all(node.output() in self.job.arguments for node in _integer_roots(condition)):
            return None
        choice = self._decided(lambda: bool(known_sizes(condition)[0]), [condition, *arguments])
        return None if choice is None else self._inline(op.regions[0 if choice else 1], arguments)

    def _body(
        self, region: Graph, own: Sequence[Output], shared: Sequence[Output]
    ) -> tuple[Scope, list[Output]] | None:
        """A region's results in a scope of their own, if native code can give them."""
        scope = Scope(self.job, Constraints(self.job.symbols, self.constraints), self.scope.nesting + 1)
        if scope.nesting > MAX_NATIVE_DEPTH or not self.job.looks_ahead:
            return None
        try:
            with knowing(scope.constraints):
                results = self._inline(region, [*own, *shared], scope)
                for result in results:
                    scope.refresh(result.node)
        except FerruleError:
            return None  # It may never run. If it does, Python gets there and meets the same error.
        return None if scope.waiting or not all(map(self._is_native, results)) else (scope, results)

    def _is_native(self, value: Output) -> bool:
        return isinstance(value.type, TensorType) and self.job.device.supports(Node(Parameter("", value.type)))

    def _branch(self, op: If, condition: Output, arguments: list[Output]) -> Sequence[Output] | None:
        stage, bodies, types = len(self.job.symbols.stages), [], []
        for region in op.regions:
            shared = [_passed(value) for value in arguments]
            if (body := self._body(region, [], shared)) is None:
                return None
            bodies.append(body[0].region([x for x in shared if isinstance(x.op, Parameter)], body[1]))
        for first, second in zip(*(body.results for body in bodies), strict=True):
            if (first.dtype, first.rank) != (second.dtype, second.rank):
                return None
            pairs = zip(first.shape, second.shape, strict=True)
            shape = [a if a == b and self.job.symbols.stage(a) <= stage else fresh_symbol() for a, b in pairs]
            types.append(TensorType(first.dtype, tuple(shape)))
        sizes = symbols_in(size for type in types for size in type.shape)
        self.job.symbols.reveal(revealed := tuple(s for s in sizes if self._is_new(s)))
        branch = Branch(tuple(types), revealed, self._outer_symbols(bodies, stage), (bodies[0], bodies[1]))
        return Node(branch, [condition, *(value for value in arguments if not is_constant(value))]).outputs

    def _is_new(self, symbol: Symbol) -> bool:
        return symbol not in self.job.symbols.stages

    def _loop(self, op: Loop, sources: list[Output]) -> Sequence[Output] | None:
        symbols, (count, going, *arguments) = self.job.symbols, sources
        first, unchanging = arguments[: op.carried], arguments[op.carried :]
        if not all(map(self._is_native, first)) or count.rank or going.rank:
            return None
        if (trips := self._decided(lambda: known_sizes(count)[0], sources)) is None:
            return None
        stage, trip = len(symbols.stages), fresh_symbol("trip")
        symbols.reveal(trip.symbols)
        carried, shared = [_parameter(value) for value in first], [_passed(value) for value in unchanging]
        if (body := self._body(op.regions[0], [size_tensor(trip), ops.constant(True), *carried], shared)) is None:
            return None
        scope, (again, *results) = body
        with knowing(scope.constraints):
            is_steady = [normalized(value.type) for value in carried] == [value.type for value in results[: op.carried]]
        collected = results[op.carried :]
        entry_sizes = [size for value in collected for size in value.shape]
        if not is_steady or again.rank or any(symbols.stage(size) > stage for size in entry_sizes):
            return None
        is_counted = all((truth := known(x)) is not None and truth.item() is True for x in (going, again))
        done = larger(trips, 0) if is_counted else fresh_symbol("trips")
        if symbols_in(entry_sizes) and self.job.symbols.is_general:
            return None
        revealed = () if is_counted else tuple(symbols_in([done]))
        symbols.reveal(revealed)
        if symbols_in(entry_sizes):  # With no trip, ONNX gives such sizes as 0.
            self.constraints.record(negation(equal_sizes(done, 0)), "assumed", ("it makes no trip",))
        region = scope.region([*carried, *(x for x in shared if isinstance(x.op, Parameter))], [again, *results])
        types = [value.type for value in first] + [TensorType(x.dtype, (done, *x.shape)) for x in collected]
        mentions = self._outer_symbols([region], stage) | symbols_in([trips])
        loop = Iterate(tuple(types), revealed, mentions, (region,), op.carried, trips, *trip.symbols)
        return Node(loop, [going, *first, *(value for value in unchanging if not is_constant(value))]).outputs

    def _outer_symbols(self, bodies: Sequence[Region], stage: int) -> frozenset[Symbol]:
        found = {symbol for body in bodies for node in body.graph.nodes() for symbol in node.op.symbols}
        found |= symbols_in(check.violation for body in bodies for check in body.constraints.checks)
        return frozenset(symbol for symbol in found if self.job.symbols.stages.get(symbol, 0) <= stage)


def _parameter(like: Output) -> Output:
    return Parameter(f"value {next_serial()}", like.type)()


def _passed(value: Output) -> Output:
    """An outer value as a body sees it. Weights and sizes are built again there, so that it sees them as such."""
    return copy_of(value) if is_constant(value) else _parameter(value)


def _integer_roots(value: Output) -> list[Node]:
    """Where the algebra would have to start, to follow this value."""
    roots, stack, seen = [], [value.node], {value.node}
    while stack:
        node = stack.pop()
        if node.sources and follows_sizes(node):
            stack += [source.node for source in node.sources if source.node not in seen]
            seen.update(source.node for source in node.sources)
        elif len(node.tensors) != 1 or not is_constant(node.output()):
            roots.append(node)
    return roots
