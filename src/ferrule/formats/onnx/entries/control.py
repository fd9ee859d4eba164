"""If, Loop and Scan, as ops that own closed regions."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from functools import partial

from ferrule.formats.onnx.importer import Body
from ferrule.formats.onnx.records import Declared
from ferrule.formats.onnx.registry import onnx_op
from ferrule.ir import DType, Graph, Node, OpaqueType, Output, Parameter, Size, TensorType
from ferrule.ir.conditions import equal_sizes, insist
from ferrule.ir.sizes import same
from ferrule.ir.types import BOOL, INT64, highest, renew_symbols
from ferrule.ops.checks import normalize_axis, require
from ferrule.ops.control_types import join_types, stacked_type, type_pattern
from ferrule.ops.dynamic import count_up, when_known
from ferrule.ops.indexing import take
from ferrule.ops.known import known
from ferrule.ops.movement import full, move_axis, pad, reshape, slice_axis
from ferrule.ops.opaque import If, Loop
from ferrule.ops.sources import constant, size_tensor

# From the body, the trip number, the condition, the carried values and the unchanging ones, to a Loop region's results.
Step = Callable[[Body, Output, Output, Sequence[Output], Sequence[Output]], Sequence[Output]]
# How often a loop's body is built in search of the types that its carried values keep.
ATTEMPTS = 3


def _region(body: Body, inputs: Sequence[Output], results: Sequence[Output]) -> Graph:
    return Graph([*inputs, *body.variables], {str(n): value for n, value in enumerate(results)}, body.graph.name)


def _later(label: str, expand: Callable[..., Sequence[Output]], *inputs: Output) -> Output:
    return when_known(label, expand, inputs, [OpaqueType("tensor", inputs[0].type.dtype)], [])[0]


@onnx_op("If")
def if_(condition: Output, *, then_branch: Body, else_branch: Body) -> Sequence[Output]:
    counts = len(then_branch.graph.outputs), len(else_branch.graph.outputs)
    require(counts[0] == counts[1], f"one branch has {counts[0]} outputs and the other {counts[1]}")
    _require_dtype(condition, BOOL, "the condition")
    if (choice := known(condition)) is not None and choice.size == 1:
        return then_branch() if choice.item() else else_branch()
    regions = tuple(_region(body, [], body()) for body in (then_branch.detached(), else_branch.detached()))
    types = tuple(
        join_types(a.type, b.type) for a, b in zip(*(region.output_values for region in regions), strict=True)
    )
    return Node(If(types, regions), [condition, *then_branch.variables]).outputs


def _require_dtype(value: Output, dtype: DType, what: str) -> None:
    require(value.type.dtype is None or value.type.dtype == dtype, f"{what} must be {dtype}, but is {value.type}")


def _as_scalar(value: Output) -> list[Output]:
    return [reshape(value, [])]


def _scalar(value: Output, dtype: DType, what: str) -> Output:
    _require_dtype(value, dtype, what)
    return when_known("Reshape", _as_scalar, [value], [TensorType(dtype, ())], [])[0]


def repeat(
    step: Step,
    body: Body,
    trips: Output,
    first: Sequence[Output],
    unchanging: Sequence[Output] = (),
    condition: Output | None = None,
) -> list[Output]:
    """A Loop node whose region is made by `step`."""
    # Each level of nesting would multiply the attempts, so deep loops leave their types to the compiler.
    types = [renew_symbols(value.type) if body.context.regions < 2 else OpaqueType() for value in first]
    for attempt in range(ATTEMPTS + 1):
        inner = body.detached()
        trip, going = Parameter("trip", TensorType(INT64, ()))(), Parameter("condition", TensorType(BOOL, ()))()
        carried = [Parameter(f"carried {n}", type)() for n, type in enumerate(types)]
        given = [Parameter(f"given {n}", renew_symbols(value.type))() for n, value in enumerate(unchanging)]
        results = step(inner, trip, going, carried, given)
        require(len(results) > len(first), f"its body returns too few values to carry {len(first)} to the next trip")
        wider = [join_types(type, result.type) for type, result in zip(types, results[1:], strict=False)]
        if list(map(type_pattern, wider)) == list(map(type_pattern, types)):
            break
        types = wider if attempt < ATTEMPTS - 1 else [OpaqueType()] * len(first)
    collected = results[1 + len(first) :]
    region = _region(inner, [trip, going, *carried, *given], results)
    op = Loop((*types, *(stacked_type(value.type) for value in collected)), (region,), len(first))
    going = constant(True) if condition is None else condition
    return Node(op, [trips, going, *first, *unchanging, *body.variables]).outputs


def _as_declared_if_empty(stack: Output, declared: Declared) -> Output:
    """With no trips there is nothing but the declaration to say what would have been collected."""
    if isinstance(stack.type, TensorType) and all(isinstance(size, int) for size in stack.shape[1:]):
        return stack
    if declared.dtype is None or (declared.shape is None and stack.type.dtype is not None):
        return stack
    return _later("Loop", partial(_empty_as, declared), stack)


def _empty_as(declared: Declared, stack: Output) -> list[Output]:
    if not same(stack.shape[0], 0) or declared.dtype is None:
        return [stack]
    sizes = [size if isinstance(size, int) else 0 for size in declared.shape or ()]
    return [full([0, *sizes], 0, declared.dtype)]


def _loop_step(
    body: Body, trip: Output, going: Output, carried: Sequence[Output], given: Sequence[Output]
) -> Sequence[Output]:
    # Like ONNX Runtime, pass these two as vectors to a body that declares them so.
    counters = [
        reshape(value, [1]) if declared.shape and len(declared.shape) == 1 else value
        for value, (_, declared) in zip((trip, going), body.graph.inputs, strict=False)
    ]
    results = body(*counters, *carried)
    require(len(results) > 0, "its body returns no condition")
    return [_scalar(results[0], BOOL, "the condition that its body returns"), *results[1:]]


@onnx_op("Loop")
def loop(trips: Output | None = None, condition: Output | None = None, *first: Output, body: Body) -> Sequence[Output]:
    trips = constant(highest(INT64), INT64) if trips is None else _scalar(trips, INT64, "the trip count")
    condition = None if condition is None else _scalar(condition, BOOL, "the condition")
    results = repeat(_loop_step, body, trips, first, condition=condition)
    declared = [declared for _, declared in body.graph.outputs[1 + len(first) :]]
    return [*results[: len(first)], *map(_as_declared_if_empty, results[len(first) :], declared)]


def _scan_step(
    body: Body, trip: Output, going: Output, carried: Sequence[Output], given: Sequence[Output]
) -> Sequence[Output]:
    return [going, *body(*carried, *(take(stack, trip, 0) for stack in given))]


def _common_length(stacks: Sequence[Output], axis: int) -> Size:
    length = stacks[0].shape[axis]
    for stack in stacks:
        insist(
            equal_sizes(stack.shape[axis], length),
            "its inputs ",
            stacks[0].type,
            " and ",
            stack.type,
            " differ in length",
        )
    return length


def _backward(x: Output, direction: int) -> Output:
    require(direction in (0, 1), f"a direction is 0 or 1, not {direction}")
    return slice_axis(x, 0, None, None, -1) if direction else x


def _placed(axis: int, direction: int, stack: Output) -> list[Output]:
    return [move_axis(_backward(stack, direction), 0, normalize_axis(axis, stack.rank))]


def _each(values: Sequence[int], count: int, name: str) -> Sequence[int]:
    require(len(values) in (0, count), f"{name} has {len(values)} entries for {count} values")
    return values or (0,) * count


def _state_count(inputs: Sequence[Output], scanned: int) -> int:
    require(0 < scanned <= len(inputs), f"it cannot scan {scanned} of its {len(inputs)} inputs")
    return len(inputs) - scanned


@onnx_op("Scan", since=9)
def scan(
    *inputs: Output,
    body: Body,
    num_scan_inputs: int,
    scan_input_axes: tuple[int, ...] = (),
    scan_input_directions: tuple[int, ...] = (),
    scan_output_axes: tuple[int, ...] = (),
    scan_output_directions: tuple[int, ...] = (),
) -> Sequence[Output]:
    states = _state_count(inputs, num_scan_inputs)
    axes = _each(scan_input_axes, num_scan_inputs, "scan_input_axes")
    directions = _each(scan_input_directions, num_scan_inputs, "scan_input_directions")
    stacks = [_backward(move_axis(x, a, 0), d) for x, a, d in zip(inputs[states:], axes, directions, strict=True)]
    length = _common_length(stacks, 0)
    if length == 0:  # The body never runs, but cannot be built without an entry to take.
        stacks = [pad(stack, [0] * stack.rank, [1, *[0] * (stack.rank - 1)]) for stack in stacks]
    results = repeat(_scan_step, body, size_tensor(length), inputs[:states], stacks)
    axes = _each(scan_output_axes, len(results) - states, "scan_output_axes")
    directions = _each(scan_output_directions, len(results) - states, "scan_output_directions")
    placings = zip(results[states:], axes, directions, strict=True)
    return [*results[:states], *(_later("Scan", partial(_placed, a, d), y) if a or d else y for y, a, d in placings)]


def _padded_like(stack: Output, like: Output) -> list[Output]:
    return [pad(stack, [0] * stack.rank, [like.shape[0] - stack.shape[0], *[0] * (stack.rank - 1)])]


@onnx_op("Scan", since=8)
def scan_each_of_batch(
    lengths: Output | None, *inputs: Output, body: Body, num_scan_inputs: int, directions: tuple[int, ...] = ()
) -> Sequence[Output]:
    states = _state_count(inputs, num_scan_inputs)
    each_direction = _each(directions, num_scan_inputs, "directions")

    def step(body: Body, trip: Output, going: Output, _: Sequence[Output], given: Sequence[Output]) -> list[Output]:
        rows = [take(value, trip, 0) for value in given]
        stacks, count = rows[states : len(inputs)], size_tensor(rows[states].shape[0])
        if lengths is not None:
            count = rows[-1]
            stacks = [take(stack, count_up(count), 0) for stack in stacks]
        results = repeat(_scan_step, body, count, rows[:states], list(map(_backward, stacks, each_direction)))
        return [going, *results[:states], *(_later("Scan", _padded_like, y, rows[states]) for y in results[states:])]

    _common_length(inputs[states:], 1)
    given = [*inputs, *([] if lengths is None else [lengths])]
    return repeat(step, body, size_tensor(_common_length(given, 0)), [], given)
