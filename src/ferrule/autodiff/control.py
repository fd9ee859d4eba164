"""Gradients of branches and loops. A region keeps nothing from its run, so the gradient's region computes it again."""

from __future__ import annotations

from collections.abc import Mapping, Sequence

from ferrule import ops
from ferrule.autodiff.regions import PullBack, inline, parameters_like, region_of, require_repeatable
from ferrule.autodiff.values import add, filled_like, may_be_float, once_typed
from ferrule.errors import UnsupportedError
from ferrule.ir import Node, OpaqueType, Output, Parameter, TensorType, Type
from ferrule.ir.sizes import fresh_symbol
from ferrule.ir.types import BOOL, INT64
from ferrule.ops.opaque import If, Loop
from ferrule.ops.sources import size_tensor


def through_if(pull_back: PullBack, node: Node, given: Mapping[int, Output], wanted: Sequence[int]) -> list[Output]:
    assert isinstance(node.op, If)
    require_repeatable([node])
    regions = []
    for region in node.op.regions:
        inputs, seeds = parameters_like(region.inputs.values(), "input"), parameters_like(given.values(), "seed")
        results = inline(region, inputs)
        found = pull_back([results[index] for index in given], seeds, [inputs[index - 1] for index in wanted])
        regions.append(region_of([*inputs, *seeds], found))
    op = If(tuple(node.sources[index].type for index in wanted), tuple(regions))
    return Node(op, [*node.sources, *given.values()]).outputs


def _stacked(type: Type) -> Type:
    return TensorType(type.dtype, (fresh_symbol("trips"), *type.shape)) if isinstance(type, TensorType) else type


def _entry(stack: Output, trip: Output, like: Output) -> Output:
    return once_typed("Gather", ops.take, [stack, trip], like.type)


def _recorded(node: Node, op: Loop) -> list[Output]:
    """The number of each trip and the carried values at its start, stacked."""
    inputs = parameters_like(op.regions[0].inputs.values(), "input")
    results, kept = inline(op.regions[0], inputs), [inputs[0], *inputs[2 : 2 + op.carried]]
    if any(isinstance(value.type, OpaqueType) and value.type.kind not in ("tensor", "unknown") for value in kept):
        raise UnsupportedError(f"{node} has no gradient, since it carries a value that is not a tensor")
    types = (*op.types[: op.carried], *(_stacked(value.type) for value in kept))
    region = region_of(inputs, [*results[: 1 + op.carried], *kept])
    return Node(Loop(types, (region,), op.carried), node.sources).outputs[op.carried :]


def through_loop(pull_back: PullBack, node: Node, given: Mapping[int, Output], wanted: Sequence[int]) -> list[Output]:
    """A second loop takes the trips in reverse. It carries the gradients of carried values, and sums of the others."""
    op = node.op
    assert isinstance(op, Loop)
    require_repeatable([node])
    declared, first_fixed = list(op.regions[0].inputs.values()), 2 + op.carried
    trips, *histories = _recorded(node, op)
    moving = [index for index in range(2, first_fixed) if may_be_float(declared[index])]
    summed = [index for index in wanted if index >= first_fixed]
    collected = [index for index in given if index >= op.carried]
    first = [given[i - 2] if i - 2 in given else filled_like(node.output(i - 2)) for i in moving]
    first += [filled_like(node.sources[index]) for index in summed]
    count = size_tensor(trips.shape[0])

    trip, going = Parameter("trip", TensorType(INT64, ()))(), Parameter("condition", TensorType(BOOL, ()))()
    state = parameters_like([declared[index] for index in (*moving, *summed)], "gradient")
    (length,), stacks = parameters_like([count], "count"), parameters_like(histories, "history")
    seeds = parameters_like([node.output(index) for index in collected], "seed")
    fixed = parameters_like(declared[first_fixed:], "input")
    now = length - 1 - trip
    inputs = [
        now,
        going,
        *(_entry(stack, now, like) for stack, like in zip(stacks, declared[2:], strict=False)),
        *fixed,
    ]
    results = inline(op.regions[0], inputs)
    ys = [results[index + 1] for index in collected]
    found = pull_back(
        [*(results[index - 1] for index in moving), *ys],
        [*state[: len(moving)], *(_entry(seed, now, y) for seed, y in zip(seeds, ys, strict=True))],
        [inputs[index] for index in (*moving, *summed)],
    )
    found[len(moving) :] = map(add, state[len(moving) :], found[len(moving) :])
    region = region_of([trip, going, *state, length, *stacks, *seeds, *fixed], [going, *found])
    unchanging = [count, *histories, *(given[index] for index in collected), *node.sources[first_fixed:]]
    backward = Loop(tuple(value.type for value in state), (region,), len(state))
    gradients = Node(backward, [count, ops.constant(True), *first, *unchanging]).outputs
    return [gradients[[*moving, *summed].index(index)] for index in wanted]
