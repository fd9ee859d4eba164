"""Lowering what has a body or leaves native code: the model itself, branches, loops and host calls."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from itertools import takewhile
from typing import Any

from ferrule.ir import Graph, Node, Output, Parameter, Size, TensorType
from ferrule.ir.node import originating
from ferrule.ir.sizes import (
    Symbol,
    as_symbol,
    ceil_divide,
    fresh_symbol,
    from_atom,
    if_zero,
    knowing,
    known_facts,
    larger,
    product,
)
from ferrule.ir.types import BOOL, INT32, INT64
from ferrule.lower import markers
from ferrule.lower.control import Branch, HostCall, Iterate, ReadSizes, Region
from ferrule.lower.formula import Apply, ErrorSite, Formula, Load
from ferrule.lower.lowering import Lowering, LoweringRule, RegionRule
from ferrule.lower.routines import Routine, lower_routine
from ferrule.lower.steps import Kernel, Plan, Pointwise, Step, fuse_epilogues, leaves, symbols_of
from ferrule.lower.views import Address, Buffer, View, dense_strides, dense_view, temporary
from ferrule.ops.recurrence import Recurrence
from ferrule.ops.sources import Constant
from ferrule.rewrite import rewrite


def lower(region: Region, rules: Mapping[type, LoweringRule], device: Any) -> Plan:
    lowering = Lowering(rules, _RULES, device)
    with knowing(region.constraints):
        inputs = [lowering.receive(value, value.op.type) for value in region.graph.inputs.values()]  # type: ignore[attr-defined]
        _walk(lowering, region)
        for value in region.graph.inputs.values():
            if value in lowering.formulas:  # A kernel copies it if it is a result, on the device where it lies.
                del lowering.registers[value]
        outputs = [lowering.hand_over(value) for value in region.results]
        return Plan(fuse_epilogues(lowering.steps), inputs, outputs)


def _walk(lowering: Lowering, region: Region) -> list[Formula]:
    """Sizes are revealed first. One that is written as an earlier one may still rely on the later one's checks."""
    lowering.emit(markers.Require(region.constraints.checks))
    revealing = region.graph.output_values[region.count :]
    return lowering.walk([*revealing, *region.results], region.graph.inputs.values())[len(revealing) :]


@contextmanager
def _body(lowering: Lowering) -> Iterator[None]:
    """A body may not run, so nothing after it may rely on a copy made inside."""
    copies = lowering.copies
    lowering.copies = dict(copies)
    yield
    lowering.copies = copies


def _stored(lowering: Lowering, formula: Formula) -> Formula:
    return formula if len(formula.terms) == 1 else Formula.of(lowering.stored(formula))


def _write(lowering: Lowering, formula: Formula, view: View) -> None:
    lowering.write(Formula(view.shape, formula.terms), view)


def _read(lowering: Lowering, formula: Formula, symbols: tuple[Symbol, ...]) -> None:
    if symbols:
        view = lowering.stored(formula.cast(INT64), range(len(formula.shape)))
        lowering.emit(markers.Read(view.address, symbols))


def _truth(lowering: Lowering, formula: Formula) -> Size:
    """A size that is 0 where a condition is false."""
    match formula.terms:
        case (Load(source, _, ()), Apply("cast")) if not isinstance(source, Address) and formula.dtype == BOOL:
            return source
    if (number := formula.as_number()) is not None:
        return int(number)
    truth = fresh_symbol("condition")
    _read(lowering, formula, tuple(truth.symbols))
    return truth


def _lower_read(lowering: Lowering, node: Node) -> list[Formula | None]:
    assert isinstance(node.op, ReadSizes)
    _read(lowering, lowering.formulas[node.sources[0]], node.op.reveals)
    return [Formula.filled(node.output().shape, 0, node.output().dtype)]


def _lower_host_call(lowering: Lowering, node: Node) -> list[Formula | None]:
    op = node.op
    assert isinstance(op, HostCall)
    arguments = tuple(map(lowering.hand_over, node.sources))
    results = tuple(map(lowering.receive, node.outputs, op.types))
    lowering.emit(markers.CallHost(op.kind, op.label, op.graph, arguments, results, op.reveals))
    return [lowering.formulas.get(value) for value in node.outputs]


def _enter(lowering: Lowering, region: Region, own: Sequence[Formula], shared: Sequence[Output]) -> None:
    """Give values to a body's inputs."""
    inputs = list(region.graph.inputs.values())
    lowering.formulas.update(zip(inputs, own, strict=False))
    for inner, outer in zip(inputs[len(own) :], shared, strict=True):
        if outer in lowering.registers:
            lowering.registers[inner] = lowering.registers[outer]
        if outer in lowering.formulas:
            lowering.formulas[inner] = lowering.formulas[outer]


def _store_all(lowering: Lowering, values: Sequence[Output]) -> None:
    for value in values:
        if value in lowering.formulas:
            lowering.formulas[value] = _stored(lowering, lowering.formulas[value])


def _lower_branch(lowering: Lowering, node: Node) -> list[Formula | None]:
    op, (condition, *shared) = node.op, node.sources
    assert isinstance(op, Branch)
    _store_all(lowering, shared)
    aliases = [Address(Buffer(value.dtype, product(value.shape), "alias")) for value in node.outputs]
    openings = markers.If(_truth(lowering, lowering.formulas[condition])), markers.Else()
    for opening, region in zip(openings, op.bodies, strict=True):
        lowering.emit(opening)
        with _body(lowering), knowing(region.constraints):
            _enter(lowering, region, [], shared)
            sizes, places = [], []
            for formula, type in zip(_walk(lowering, region), op.types, strict=True):
                lowering.write(formula, view := temporary(formula.dtype, formula.shape))
                places.append(view.address)
                pairs = zip(map(as_symbol, type.shape), view.shape, strict=True)  # type: ignore[union-attr]
                sizes += [(symbol, size) for symbol, size in pairs if symbol is not None and symbol in op.reveals]
            lowering.emit(markers.Assign(tuple(sizes), tuple(zip(aliases, places, strict=True))))
    lowering.emit(markers.EndIf(op.reveals))
    return [Formula.of(dense_view(alias.buffer, x.shape)) for alias, x in zip(aliases, node.outputs, strict=True)]


def _entry(view: View, index: Size) -> View:
    return View(view.address + index * view.strides[0], view.shape[1:], view.strides[1:])


def _lower_iterate(lowering: Lowering, node: Node) -> list[Formula | None]:
    """Each carried value has two places, which trips read and write in turn."""
    op, (going, *arguments) = node.op, node.sources
    assert isinstance(op, Iterate)
    (region,), first, shared, trip = op.bodies, arguments[: op.carried], arguments[op.carried :], from_atom(op.trip)
    _store_all(lowering, shared)
    pairs = []
    for value in first:
        pitch = ceil_divide(product(value.shape), 16) * 16
        address = Address(Buffer(value.dtype, 2 * pitch))
        pairs.append(View(address, (2, *value.shape), (pitch, *dense_strides(value.shape))))
        _write(lowering, lowering.formulas[value], _entry(pairs[-1], 0))
    is_counted = not op.reveals
    stacks = [
        dense_view(
            Buffer(x.dtype, product(x.shape) if is_counted else 0, "temporary" if is_counted else "growing"), x.shape
        )
        for x in node.outputs[op.carried :]
    ]
    trips = op.most_trips if is_counted else if_zero(_truth(lowering, lowering.formulas[going]), 0, op.most_trips)
    with _loop(lowering, trips, op.trip, [*pairs, *stacks]), knowing(region.constraints):
        _enter(lowering, region, [Formula.of(_entry(pair, trip % 2)) for pair in pairs], shared)
        again, *results = _walk(lowering, region)
        for formula, pair in zip(results, pairs, strict=False):
            _write(lowering, formula, _entry(pair, (trip + 1) % 2))
        for formula, stack in zip(results[op.carried :], stacks, strict=True):
            count = product(stack.shape[1:])
            if not is_counted:
                lowering.emit(markers.Grow(stack.address, (trip + 1) * count))
            _write(lowering, formula, View(stack.address + trip * count, stack.shape[1:], stack.strides[1:]))
        ending = markers.Next() if is_counted else markers.Next(_truth(lowering, again), *op.reveals)
    lowering.emit(ending)
    done = known_facts().normalized(larger(trips, 0) if is_counted else from_atom(op.reveals[0]))
    return [Formula.of(view) for view in (*(_entry(pair, done % 2) for pair in pairs), *stacks)]


def _lower_recurrence(lowering: Lowering, node: Node) -> list[Formula | None]:
    op, trip = node.op, fresh_symbol("trip")
    assert isinstance(op, Recurrence)
    inputs = [lowering.formulas[source] for source in node.sources]
    histories = [temporary(value.dtype, value.shape) for value in node.outputs]
    for first, history in zip(inputs, histories, strict=False):
        _write(lowering, first, _entry(history, 0))
    sequences = [lowering.view(formula) for formula in inputs[op.states : op.states + op.sequences]]
    arguments = [Formula.of(_entry(view, trip)) for view in (*histories, *sequences)]
    arguments += [_stored(lowering, formula) for formula in inputs[len(arguments) :]]
    parameters = [Parameter(str(n), TensorType(x.dtype, x.shape))() for n, x in enumerate(arguments)]
    lowering.formulas.update(zip(parameters, arguments, strict=True))
    with originating(node.origins):
        # Integer weights are shown as constants, so that the device can find its integer GEMMs in the cell.
        weights = {
            n: x.op()
            for n, x in enumerate(node.sources)
            if n >= op.states + op.sequences and isinstance(x.op, Constant) and x.dtype == INT32
        }
        results = op.cell(*(weights.get(n, parameter) for n, parameter in enumerate(parameters)))
        if weights:
            rewrite(
                cell := Graph(parameters, {str(n): x for n, x in enumerate(results)}),
                getattr(lowering.device, "cell_rules", ()),
            )
            results = cell.output_values
    with _loop(lowering, histories[0].shape[0] - 1, next(iter(trip.symbols)), histories), originating(node.origins):
        for formula, history in zip(lowering.walk(results, parameters), histories, strict=True):
            _write(lowering, formula, _entry(history, trip + 1))
    lowering.emit(markers.Next())
    return [Formula.of(history) for history in histories]


@contextmanager
def _loop(lowering: Lowering, trips: Size, trip: Symbol, results: Sequence[View]) -> Iterator[None]:
    """Emits the start of a loop around what the block emits. The caller ends it."""
    lowering.emit(repeat := markers.Repeat(trips, tuple(view.address for view in results)))
    start = len(lowering.steps)
    with _body(lowering):
        yield
    body = lowering.steps[start:]
    ahead = _invariant(body, trip, {address.buffer for address in repeat.results})
    lowering.steps[start:] = [*ahead, Step(markers.Trip(trip)), *(step for step in body if step not in ahead)]


def _invariant(body: Sequence[Step], trip: Symbol, changing: set[Buffer]) -> dict[Step, None]:
    """The steps that may run once, ahead of the first trip: checks, and such maps as the packing of weights."""
    start = list(takewhile(lambda step: isinstance(step.action, Kernel | markers.Require), body))
    ahead = dict.fromkeys(step for step in start if _is_plain_map(step) and trip not in symbols_of(step.action))
    staying = [step for step in body if step not in ahead]
    while staying:
        changing.update(y.address.buffer for x in staying if isinstance(x.action, Kernel) for y in x.action.written)
        staying = [step for step in ahead if not changing.isdisjoint(step.buffers)]
        for step in staying:
            del ahead[step]
    return dict.fromkeys(step for step in start if isinstance(step.action, markers.Require)) | ahead


def _is_plain_map(step: Step) -> bool:
    """One that cannot fail, so that errors keep their order."""
    return isinstance(step.action, Pointwise) and not any(isinstance(leaf, ErrorSite) for leaf in leaves(step.action))


_RULES: dict[type, RegionRule] = {
    ReadSizes: _lower_read,
    HostCall: _lower_host_call,
    Branch: _lower_branch,
    Iterate: _lower_iterate,
    Recurrence: _lower_recurrence,
    Routine: lower_routine,
}
