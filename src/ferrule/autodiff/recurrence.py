"""The gradient of a recurrence: another one, which takes the trips in reverse and stays in machine code."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence

from ferrule import ops
from ferrule.autodiff.regions import PullBack, parameters_like, region_of
from ferrule.autodiff.values import flip, may_be_float, shaped_like
from ferrule.ir import Node, Output, Size, TensorType
from ferrule.ir.graph import bind_symbols
from ferrule.ir.sizes import Symbol, substitute
from ferrule.ops.recurrence import GraphCell, Recurrence, cell_parameters, recur


class _Records:
    """Values of the backward cell that are kept from every trip, and what is made of them after the loop."""

    def __init__(self, sizes: Mapping[Symbol, Size]) -> None:
        self.sizes = sizes
        self.stacks: dict[Output, Output | None] = {}

    def each(self, value: Output) -> Callable[[], Output]:
        self.stacks[value] = None
        return lambda: self._stack(value)

    def _stack(self, value: Output) -> Output:
        stack = self.stacks[value]
        assert stack is not None
        return stack

    def summed(self, value: Output) -> Callable[[], Output]:
        """The sum over all trips. It moves inside linear ops, so that a weight's gradient is one long product."""
        op, sources = value.op, value.node.sources
        is_sum = op == ops.Elementwise("add") and sources[0].shape == sources[1].shape
        if is_sum or isinstance(op, ops.Transpose | ops.Reshape | ops.Concat | ops.Slice):
            parts = [self.summed(source) for source in sources]
            return lambda: op.with_sizes(self.sizes)(*(part() for part in parts))
        if isinstance(op, ops.MatMul) and value.rank == 2:
            left, right = self.each(ops.transpose(sources[0])), self.each(sources[1])
            return lambda: ops.transpose(_as_rows(left())) @ _as_rows(right())
        stack = self.each(value)
        return lambda: ops.reduce_sum(stack(), 0)

    def first(self) -> list[Output]:
        """Each is a state that no trip reads."""
        return [ops.full([substitute(size, self.sizes) for size in x.shape], 0, x.dtype) for x in self.stacks]


def _as_rows(stack: Output) -> Output:
    return ops.reshape(stack, (stack.shape[0] * stack.shape[1], stack.shape[2]))


def through_recurrence(
    pull_back: PullBack, node: Node, given: Mapping[int, Output], wanted: Sequence[int]
) -> list[Output]:
    op = node.op
    assert isinstance(op, Recurrence)
    first_fixed, trips = op.states + op.sequences, node.output().shape[0] - 1
    moving = [index for index in range(op.states) if may_be_float(node.sources[index])]
    before = [ops.narrow(history, 0, 0, trips) for history in node.outputs]
    # Trip t has the gradient of the state after it from the trips that follow, and from readers outside the loop.
    direct = [ops.narrow(gradient, 0, 1, trips) for gradient in given.values()]
    sequences = [flip(value) for value in (*direct, *before, *node.sources[op.states : first_fixed])]
    unchanging = node.sources[first_fixed:]
    first = [ops.full(node.output(index).shape[1:], 0, node.sources[index].dtype) for index in moving]
    types = [TensorType(x.dtype, x.shape) for x in first] + [TensorType(x.dtype, x.shape[1:]) for x in sequences]
    types += [TensorType(x.dtype, x.shape) for x in unchanging]
    parameters = cell_parameters(types)
    sizes: dict[Symbol, Size] = {}
    for parameter, type in zip(parameters, types, strict=True):
        bind_symbols(parameter.type, type, sizes)

    later, inputs = parameters[: len(moving)], parameters[len(moving) + len(direct) :]
    seeds = dict(zip(moving, later, strict=True))
    for index, entry in zip(given, parameters[len(moving) :], strict=False):
        seeds[index] = seeds[index] + entry
    results, others = op.cell(*inputs), [index for index in wanted if index >= op.states]
    found = pull_back([results[i] for i in moving], list(seeds.values()), [inputs[i] for i in (*moving, *others)])
    records = _Records(sizes)
    finishers = {
        index: records.each(value) if index < first_fixed else records.summed(value)
        for index, value in zip(others, found[len(moving) :], strict=True)
    }

    unread = parameters_like(records.stacks, "kept")
    cell = region_of([*later, *unread, *parameters[len(moving) :]], [*found[: len(moving)], *records.stacks])
    histories = recur(GraphCell(cell), [*first, *records.first()], sequences, unchanging)
    for value, history in zip(list(records.stacks), histories[len(moving) :], strict=True):
        records.stacks[value] = ops.narrow(history, 0, 1, trips)

    def gradient(index: int) -> Output:
        if index >= op.states:
            return flip(finishers[index]()) if index < first_fixed else finishers[index]()
        result = ops.narrow(histories[moving.index(index)], 0, trips, 1)
        return ops.squeeze(result + ops.narrow(given[index], 0, 0, 1) if index in given else result, 0)

    return [shaped_like(gradient(index), node.sources[index]) for index in wanted]
