"""From a file's records to a graph, with its branches as If and its frames as Loop."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field
from functools import partial, reduce

import numpy as np

from ferrule import ops
from ferrule.errors import FerruleError, LimitError, ModelError, UnsupportedError
from ferrule.formats.samediff.entries.flow_ops import check_assertion, refuse_merge
from ferrule.formats.samediff.linking import Item, Links
from ferrule.formats.samediff.liveness import MAX_NESTING, Condition, Conditions, Frame, Liveness
from ferrule.formats.samediff.operations import now_or_later
from ferrule.formats.samediff.records import Arguments, FlatGraph, TensorId, Variable
from ferrule.formats.variables import trainable
from ferrule.ir import Graph, Node, OpaqueType, Output, Parameter, TensorType, Type
from ferrule.ir.node import originating
from ferrule.ir.sizes import fresh_symbol
from ferrule.ir.types import BOOL, INT64, highest, is_float, renew_symbols, type_of
from ferrule.ops.control_types import join_types, type_pattern
from ferrule.ops.opaque import Host, If, Loop
from ferrule.ops.sources import Constant

# A loop's condition is built twice, and its body again if a type widens, so nesting multiplies the work.
WORK_PER_ITEM, LEAST_WORK = 200, 20_000
_HANDING_ON = ("switch", "enter", "next_iteration")
_FLAG = TensorType(BOOL, ())
# The index, on a loop's first merge, of the flag that depends on all of the loop's assertions.
_PASSED = -1


@dataclass(eq=False)
class _Region:
    """A graph under construction, with a parameter for each outer value that it has read."""

    outer: _Region | None = None
    captured: dict[Output, Output] = field(default_factory=dict)

    @property
    def depth(self) -> int:
        return 0 if self.outer is None else self.outer.depth + 1

    def capture(self, value: Output, home: _Region) -> Output:
        if home is self or self.outer is None:
            return value
        if isinstance(value.op, Constant):
            return value.op()
        return self.parameter_for(self.outer.capture(value, home))

    def parameter_for(self, value: Output) -> Output:
        if value not in self.captured:
            self.captured[value] = Parameter(f"outer {len(self.captured)}", renew_symbols(value.type))()
        return self.captured[value]


@dataclass(eq=False)
class _Scope:
    """The values that have been built while `conditions` hold."""

    region: _Region
    conditions: Conditions = frozenset()
    outer: _Scope | None = None
    values: dict[TensorId, Output] = field(default_factory=dict)

    def within(self, region: _Region, *conditions: Condition) -> _Scope:
        if region.depth > MAX_NESTING:
            raise LimitError(f"branches and loops are nested more than {MAX_NESTING} deep, which is the limit")
        return _Scope(region, self.conditions.union(conditions), self)

    def owner(self, tensor: TensorId) -> _Scope | None:
        return self if tensor in self.values else self.outer and self.outer.owner(tensor)


class _Builder:
    def __init__(self, links: Links, flow: Liveness, assertions: Sequence[Item]) -> None:
        self.links, self.flow, self.assertions = links, flow, assertions
        self.work = LEAST_WORK + WORK_PER_ITEM * len(links.items)

    def value(self, tensor: TensorId, scope: _Scope) -> Output:
        if (owner := scope.owner(tensor)) is None:
            raise ModelError(
                f"{self.links.items[tensor[0]].label} exists only inside a branch or a loop, but is needed outside it; "
                "use the merge or the exit that follows it"
            )
        return scope.region.capture(owner.values[tensor], owner.region)

    def build(self, wanted: Sequence[TensorId], scope: _Scope) -> list[Output]:
        """Build here all that `wanted` needs and that is live here. What needs more conditions is left to a region."""
        items, flow = self.links.items, self.flow
        needed, stack = set(), list(wanted)
        while stack:
            self.work -= 1
            if (tensor := stack.pop()) not in needed and scope.owner(tensor) is None:
                needed.add(tensor)
                stack += flow.sources(items[tensor[0]])
        if self.work < 0:
            raise LimitError("the graph's branches and loops share so much that they cannot be told apart in time")
        live = sorted((t for t in needed if flow.conditions[t] <= scope.conditions), key=lambda t: flow.position[t[0]])
        merges: dict[tuple[int, TensorId], list[int]] = {}
        for id, _ in live:
            if id in flow.choices:
                merges.setdefault((flow.depth[id], flow.choices[id].predicate), []).append(id)
        for tensor in live:
            if tensor in scope.values:
                continue
            item = items[tensor[0]]
            try:
                with originating([item.label]):
                    if choice := flow.choices.get(item.id):
                        self._branch(merges[flow.depth[item.id], choice.predicate], choice.predicate, scope)
                    elif item.op == "exit":
                        self._loop(flow.frame_of[item.id], scope)
                    else:
                        scope.values.update(self._plain(item, tensor, scope))
            except FerruleError as error:
                raise (error if item.label in str(error) else type(error)(f"{item.label}: {error}")) from None
        return [self.value(tensor, scope) for tensor in wanted]

    def _plain(self, item: Item, tensor: TensorId, scope: _Scope) -> Iterable[tuple[TensorId, Output]]:
        if item.op in _HANDING_ON or item.id in self.flow.only_input:
            return [(tensor, self.value(self.flow.only_input.get(item.id, item.inputs[0]), scope))]
        inputs = [self.value(source, scope) for source in item.inputs]
        if item.op == "merge":
            return [(tensor, Host((join_types(*(value.type for value in inputs)),), "merge", refuse_merge)(*inputs))]
        if item.scalar is not None:
            dtype = inputs[0].type.dtype if inputs else None
            is_rounded = dtype is not None and is_float(
                dtype
            )  # ND4J keeps a double, and computes in the tensor's type.
            with np.errstate(all="ignore"):
                inputs.append(Constant(item.scalar.astype(dtype) if is_rounded else item.scalar)())
        results = now_or_later(item.op or "", item.arguments, inputs, scope.region.depth > 0)
        return zip(item.outputs, results, strict=True)

    def _predicate(self, tensor: TensorId, scope: _Scope) -> Output:
        return now_or_later("loop_cond", Arguments(types=(0,)), self.build([tensor], scope), scope.region.depth > 0)[0]

    def _branch(self, merges: Sequence[int], predicate: TensorId, scope: _Scope) -> None:
        choices = [self.flow.choices[id] for id in merges]
        sides = {True: [choice.then for choice in choices], False: [choice.otherwise for choice in choices]}
        results = self._either(predicate, scope, lambda side, inner: self.build(sides[side], inner))
        scope.values.update(zip(((id, 0) for id in merges), results, strict=True))

    def _either(
        self, predicate: TensorId, scope: _Scope, build: Callable[[bool, _Scope], list[Output]]
    ) -> list[Output]:
        condition = self._predicate(predicate, scope)
        if isinstance(condition.op, Constant):
            taken = bool(condition.op.value)
            return build(taken, scope.within(scope.region, (predicate, taken)))
        regions = {side: _Region(scope.region) for side in (True, False)}
        built = {side: build(side, scope.within(regions[side], (predicate, side))) for side in regions}
        shared = list(regions[True].captured | regions[False].captured)
        graphs = tuple(_closed(map(regions[side].parameter_for, shared), built[side]) for side in regions)
        types = tuple(join_types(a.type, b.type) for a, b in zip(built[True], built[False], strict=True))
        return Node(If(types, graphs), [condition, *shared]).outputs

    def _under(self, condition: Condition, assertions: Iterable[Item]) -> list[Item]:
        return [item for item in assertions if condition in self.flow.conditions[item.id, 0]]

    def passed(self, assertions: Iterable[Item], scope: _Scope) -> Output:
        """A flag that is true, but whose computation raises if one of the assertions is live and fails."""
        flags, nested = [], dict[int | TensorId, list[Item]]()
        for item in assertions:
            if self.flow.conditions[item.id, 0] <= scope.conditions:
                flags.append(self._asserted(item, scope))
            else:
                nested.setdefault(self._way_to(item, scope), []).append(item)
        for way, items in nested.items():
            if isinstance(way, int):
                frame = self.flow.frames[way]
                self.build([(frame.exits[0].id, 0)], scope)
                flags.append(self.value((frame.merges[0], _PASSED), scope))
            else:
                flags += self._either(way, scope, partial(self._side_passed, items, way))
        flags = [flag for flag in flags if not isinstance(flag.op, Constant)]
        return reduce(ops.bitwise_and, flags) if flags else ops.constant(True)

    def _side_passed(self, assertions: Sequence[Item], predicate: TensorId, side: bool, scope: _Scope) -> list[Output]:
        return [self.passed(self._under((predicate, side), assertions), scope)]

    def _asserted(self, item: Item, scope: _Scope) -> Output:
        (condition,) = self.build(item.inputs[:1], scope)
        if isinstance(condition.op, Constant) and np.all(condition.op.value):
            return ops.constant(True)
        with originating([item.label]):
            return Host((_FLAG,), "Assert", partial(check_assertion, self.links.names[item.inputs[0]][0]))(condition)

    def _way_to(self, item: Item, scope: _Scope) -> int | TensorId:
        """The frame, or else the predicate, of a loop or a branch around the item that can be entered from here."""
        conditions = self.flow.conditions
        left = conditions[item.id, 0] - scope.conditions
        for id in sorted(each for each in left if isinstance(each, int)):
            if (exits := self.flow.frames[id].exits) and conditions[exits[0].id, 0] <= scope.conditions:
                return id
        for predicate, _ in sorted(each for each in left if isinstance(each, tuple)):
            if conditions[predicate] <= scope.conditions:
                return predicate
        raise UnsupportedError(f"{item.label} is in a loop that has no exit, so it cannot be checked; remove the loop")

    def _trip(
        self, frame: Frame, carried: Sequence[Output], scope: _Scope, region: _Region, *more: Condition
    ) -> _Scope:
        inner = scope.within(region, frame.id, *more)
        inner.values.update(zip(((id, 0) for id in frame.merges), carried, strict=True))
        return inner

    def _loop(self, frame: Frame, scope: _Scope) -> None:
        """A frame tests before each trip and a Loop after it, so the test is built twice."""
        firsts = [self.value(tensor, scope) for tensor in frame.firsts]
        first_test = self._trip(frame, firsts, scope, scope.region)
        starts = self._predicate(frame.predicate, first_test)
        types = [renew_symbols(value.type) for value in firsts]
        while True:  # Types only widen, so this ends.
            region = _Region(scope.region)
            carried = [Parameter(f"carried {number}", type)() for number, type in enumerate(types)]
            trip = self._trip(frame, carried, scope, region, (frame.predicate, True))
            nexts = self.build(frame.nexts, trip)
            wider = [join_types(type, value.type) for type, value in zip(types, nexts, strict=True)]
            if list(map(type_pattern, wider)) == list(map(type_pattern, types)):
                break
            types = wider
        next_test = self._trip(frame, nexts, scope, region)
        goes_on, keys = self._predicate(frame.predicate, next_test), [(id, 0) for id in frame.merges]
        if assertions := self._under(frame.id, self.assertions):
            in_body = self._under((frame.predicate, True), assertions)
            in_test = [item for item in assertions if item not in in_body]
            keys.append((frame.merges[0], _PASSED))
            types.append(_FLAG)
            carried.append(Parameter("passed", _FLAG)())
            firsts.append(self.passed(in_test, first_test))
            nexts.append(carried[-1] & self.passed(in_body, trip) & self.passed(in_test, next_test))
        counters = [Parameter("trip", TensorType(INT64, ()))(), Parameter("condition", _FLAG)()]
        body = _closed([*counters, *carried, *region.captured.values()], [goes_on, *nexts])
        inputs = [ops.constant(highest(INT64), INT64), starts, *firsts, *region.captured]
        lasts = dict(zip(keys, Node(Loop(tuple(types), (body,), len(types)), inputs).outputs, strict=True))
        scope.values.update({(item.id, 0): lasts[self.flow.root(item.inputs[0])] for item in frame.exits})
        if assertions:
            scope.values[keys[-1]] = lasts[keys[-1]]


def _closed(inputs: Iterable[Output], results: Sequence[Output]) -> Graph:
    return Graph(inputs, {str(number): value for number, value in enumerate(results)})


def _after(flag: Output, values: Sequence[Output]) -> Sequence[Output]:
    """The same values, made to depend on the flag. An `If` does that for every type, and has a gradient."""
    if isinstance(flag.op, Constant):
        return values
    types = tuple(renew_symbols(value.type) for value in values)
    sides = [[Parameter(f"outer {number}", type)() for number, type in enumerate(types)] for _ in range(2)]
    return Node(If(types, tuple(_closed(side, side) for side in sides)), [flag, *values]).outputs


def _source(variable: Variable, name: str, is_fed: bool, is_legacy: bool) -> Output:
    array, shape = variable.array, variable.shape
    if array is None and not is_fed:
        raise ModelError(f'the {variable.kind} variable "{name}" has no value; save the graph with its weights')
    if array is not None and not is_fed:
        return trainable(name, array) if variable.kind == "trainable" else Constant(array)()
    type: Type = OpaqueType("tensor", variable.dtype)
    if array is not None:
        # A stored value is only a sample, so it fixes the shape only where the file says the same.
        type = type_of(array) if shape == array.shape and not is_legacy else type
    elif shape is not None and variable.dtype is not None:
        type = TensorType(variable.dtype, tuple(size if size > 0 else fresh_symbol() for size in shape))
    return Parameter(name, type, array)()


def import_graph(record: FlatGraph, outputs: Sequence[str] | None) -> Graph:
    links = Links(record)
    for tensor in record.outputs:
        links.require(tensor, "the list of outputs")
    flow = Liveness(links)
    if outputs is not None:
        wanted = {name: links.find(name, "the outputs include") for name in outputs}
    else:
        tensors = record.outputs or [tensor for tensor in links.unread() if not flow.conditions[tensor]]
        wanted = {links.names[tensor][0]: tensor for tensor in tensors}
    assertions = links.assertions(None if outputs is None else wanted.values())
    links.require_known([*wanted.values(), *(item.inputs[0] for item in assertions)])
    builder = _Builder(links, flow, assertions)

    scope, inputs, fed = _Scope(_Region()), [], set(record.placeholders)
    for item in links.items.values():
        if (variable := item.variable) is not None:
            is_fed = variable.kind == "placeholder" or variable.name in fed
            with originating([item.label]):
                value = _source(variable, links.names[item.id, 0][0], is_fed, record.is_legacy)
            scope.values[item.id, 0] = value
            inputs += [value] if isinstance(value.op, Parameter) else []
    results = builder.build(list(wanted.values()), scope)
    checked = _after(builder.passed(assertions, scope), results)
    for tensor, value in scope.values.items():
        value.tensor.names += [name for name in links.names.get(tensor, ()) if [name] != value.tensor.names[:1]]
    about = {"loss_variables": list(record.loss_variables), "training_config": record.training_config}
    graph = Graph(inputs, zip(wanted, checked, strict=True), metadata={"samediff": about})
    if outputs is not None:
        read = {source for node in graph.nodes() for source in node.sources}
        graph.inputs = {name: value for name, value in graph.inputs.items() if value in read}
    return graph
