"""ND4J's form of each of ferrule's ops. A rule raises `UnsupportedError` with a few words for what has none."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, TypeVar

import numpy as np

from ferrule import ops
from ferrule.errors import UnsupportedError
from ferrule.formats.samediff.arrays import DTYPES, number_of
from ferrule.formats.samediff.draft import Tensor
from ferrule.formats.samediff.entries.flow_ops import check_assertion
from ferrule.formats.samediff.entries.indexing import SCATTERS
from ferrule.formats.samediff.entries.tensor_arrays import FLOW, run_list_operation
from ferrule.formats.samediff.exporter import Exporter, Rule
from ferrule.formats.samediff.operations import deferred_operation
from ferrule.formats.samediff.records import Arguments
from ferrule.ir import Node, Output, Parameter, Size, TensorType
from ferrule.ir.sizes import product
from ferrule.ir.types import BOOL, FLOAT32, INT32, INT64, highest, is_float, lowest
from ferrule.ops import dynamic
from ferrule.ops.checks import broadcast_shapes
from ferrule.ops.derivatives import StopGradient
from ferrule.ops.elementwise import RelaxedCast
from ferrule.ops.known import constant_scalar
from ferrule.ops.opaque import Deferred, Host, If, Loop
from ferrule.ops.recurrence import Recurrence
from ferrule.ops.reduction import ArgSort, Cumulative, Reduce
from ferrule.ops.sources import Constant, Iota, ShapeOf, Sizes
from ferrule.ops.windows import Conv, Pool

AnyRule = TypeVar("AnyRule", bound=Callable[..., Any])

RULES: dict[type, Rule] = {}
_FUNCTIONS = {
    "round": "rint",
    "negative": "neg",
    "absolute": "abs",
    "modulo": "floormod",
    "remainder": "fmod",
    "power": "Pow",
    "equal": "equals",
    "where": "select",
    "bitwise_not": "toggle_bits",
    "shift_left": "shift_bits",
    "shift_right": "rshift_bits",
}
_OF_BOOLEANS = {"maximum": "boolean_or", "minimum": "boolean_and"}
_OF_BOOLEANS |= {f"bitwise_{name}": f"boolean_{name}" for name in ("not", "and", "or", "xor")}
_REDUCTIONS = {"add": "sum", "multiply": "prod", "maximum": "max", "minimum": "min", "mean": "mean"}


def _rule(kind: type) -> Callable[[AnyRule], AnyRule]:
    def register(rule: AnyRule) -> AnyRule:
        RULES[kind] = rule
        return rule

    return register


def _reshaped(write: Exporter, x: Tensor, shape: Sequence[Size]) -> Tensor:
    return write.draft.op("reshape", [x, write.shape(shape)], integers=(-ord("c"),))


def _permuted(write: Exporter, x: Tensor, order: Sequence[int]) -> Tensor:
    if list(order) == sorted(order):
        return x
    return write.draft.op("permute", [x, write.draft.constant(order, INT32)], integers=tuple(order))


def _range(write: Exporter, count: Tensor) -> Tensor:
    return write.draft.op("range", [write.size(0), count, write.size(1)])


@_rule(ops.Elementwise)
def _elementwise(write: Exporter, node: Node, op: ops.Elementwise) -> Tensor:
    result, sources, dtype = node.output(), node.sources, node.sources[-1].dtype
    name = _FUNCTIONS.get(op.function, op.function)
    if op.function == "maximum" and is_float(dtype) and not sources[1].rank and constant_scalar(sources[1]) == 0:
        return write.draft.op("relu", [write(sources[0])], floats=(0.0,))
    if dtype == BOOL:
        name = _OF_BOOLEANS.get(op.function, name)
    elif name == "divide" and not is_float(dtype):
        name = "truncatediv"
    if name in ("select", "fmod"):  # These do not broadcast.
        sources = [ops.broadcast_to(source, result.shape) for source in sources]
    return write.draft.op(name, [write(source) for source in sources], result.dtype)


@_rule(RelaxedCast)
@_rule(ops.Cast)
def _cast(write: Exporter, node: Node, op: ops.Cast) -> Tensor:
    (x,) = node.sources
    if write.draft.is_legacy and op.dtype == BOOL:
        return write(ops.not_equal(x, 0))
    if write.draft.is_legacy and not is_float(op.dtype) and (is_float(x.dtype) or op.dtype not in (INT32, INT64)):
        raise UnsupportedError(f"a cast from {x.dtype.name} to {op.dtype.name} in the legacy layout")
    return write.draft.cast(write(x), op.dtype)


@_rule(ops.Bitcast)
def _bitcast(write: Exporter, node: Node, op: ops.Bitcast) -> Tensor:
    return write.draft.op("bitcast", write.inputs(node), op.dtype, integers=(number_of(op.dtype),))


@_rule(StopGradient)
def _stop_gradient(write: Exporter, node: Node, op: StopGradient) -> Tensor:
    return write.draft.op("stop_gradient", write.inputs(node))


@_rule(Sizes)
def _sizes(write: Exporter, node: Node, op: Sizes) -> Tensor:
    if not op.layout:
        return write.size(op.values[0])
    return write.shape(op.values) if len(op.layout) == 1 else _reshaped(write, write.shape(op.values), op.layout)


@_rule(ShapeOf)
def _shape_of(write: Exporter, node: Node, op: ShapeOf) -> Tensor:
    return write.shape(node.sources[0].shape)


@_rule(Iota)
def _iota(write: Exporter, node: Node, op: Iota) -> Tensor:
    return _range(write, write.size(op.count))


@_rule(ops.Reshape)
def _reshape(write: Exporter, node: Node, op: ops.Reshape) -> Tensor:
    return _reshaped(write, write(node.sources[0]), op.shape)


@_rule(ops.Transpose)
def _transpose(write: Exporter, node: Node, op: ops.Transpose) -> Tensor:
    return _permuted(write, write(node.sources[0]), op.order)


@_rule(ops.Broadcast)
def _broadcast(write: Exporter, node: Node, op: ops.Broadcast) -> Tensor:
    return write.draft.op("broadcast_to", [*write.inputs(node), write.shape(op.shape)])


@_rule(ops.Concat)
def _concat(write: Exporter, node: Node, op: ops.Concat) -> Tensor:
    return write.draft.op("concat", write.inputs(node), integers=(op.axis,))


@_rule(ops.Slice)
def _slice(write: Exporter, node: Node, op: ops.Slice) -> Tensor:
    start, step = op.start if op.step > 0 else op.start + (op.count - 1) * op.step, abs(op.step)
    bounds = [[*[first] * op.axis, last] for first, last in ((0, start), (0, start + op.count * step), (1, step))]
    whole = (1 << op.axis) - 1
    inputs = [*write.inputs(node), *map(write.shape, bounds)]
    result = write.draft.op("strided_slice", inputs, integers=(whole, 0, whole, 0, 0))
    return result if op.step > 0 else write.draft.op("reverse", [result], integers=(op.axis,))


def _from_front(indices: Sequence[Output], sizes: Sequence[Size]) -> list[Output]:
    """ND4J has no negative indices."""
    counted = []
    for index, size in zip(indices, sizes, strict=False):
        is_natural = isinstance(index.op, Iota) or (isinstance(index.op, Constant) and not (index.op.value < 0).any())
        index = ops.cast(index, INT64)
        counted.append(index if is_natural else ops.where(ops.less(index, 0), index + size, index))
    return counted


def _coordinates(indices: Sequence[Output]) -> Output:
    shape = broadcast_shapes(*(index.shape for index in indices))
    return ops.stack([ops.broadcast_to(index, shape) for index in indices], -1)


@_rule(ops.Gather)
def _gather(write: Exporter, node: Node, op: ops.Gather) -> Tensor:
    x, axis = node.sources[0], op.axis
    indices = _from_front(node.sources[1:], x.shape[axis:])
    if len(indices) == 1:
        return write.draft.op("gather", [write(x), write(indices[0])], integers=(axis,))
    end, coordinates = axis + len(indices), _coordinates(indices)
    moved = _permuted(write, write(x), [*range(axis, end), *range(axis), *range(end, x.rank)])
    found, selected = write.draft.op("gather_nd", [moved, write(coordinates)]), coordinates.rank - 1
    rest = range(selected + axis, node.output().rank)
    return _permuted(write, found, [*range(selected, selected + axis), *range(selected), *rest])


@_rule(ops.Scatter)
def _scatter(write: Exporter, node: Node, op: ops.Scatter) -> Tensor:
    x, updates, *given = node.sources
    indices, rest = _from_front(given, x.shape), x.shape[len(given) :]
    # With the indexed axes as one, every way of combining has an op.
    places = indices[0]
    for index, size in zip(indices[1:], x.shape[1:], strict=False):
        places = places * size + index
    count = product(places.shape)
    operands = [
        ops.reshape(x, [product(x.shape[: len(given)]), *rest]),
        ops.reshape(places, [count]),
        ops.reshape(ops.broadcast_to(updates, [*places.shape, *rest]), [count, *rest]),
    ]
    return _reshaped(write, write.draft.op(SCATTERS[op.combine], [write(each) for each in operands]), x.shape)


@_rule(Reduce)
def _reduce(write: Exporter, node: Node, op: Reduce) -> Tensor:
    (x,) = write.inputs(node)
    if not op.axes:
        return x
    name = f"reduce_{_REDUCTIONS[op.combine]}" if x.dtype != BOOL else "any" if op.combine == "maximum" else "all"
    if write.draft.is_legacy:
        return _reshaped(write, write.draft.op(name, [x], dimensions=op.axes), node.output().shape)
    return write.draft.op(name, [x], dimensions=op.axes, booleans=(True,))


@_rule(Cumulative)
def _cumulative(write: Exporter, node: Node, op: Cumulative) -> Tensor:
    if op.combine not in ("add", "multiply"):
        raise UnsupportedError(f"a running {op.combine}")
    return write.draft.op(f"cum{_REDUCTIONS[op.combine]}", write.inputs(node), integers=(0, 0, op.axis))


@_rule(ArgSort)
def _arg_sort(write: Exporter, node: Node, op: ArgSort) -> Tensor:
    (x,) = node.sources
    if not op.descending and is_float(x.dtype):
        raise UnsupportedError("ArgSort of floats in ascending order")
    order = [*(axis for axis in range(x.rank) if axis != op.axis), op.axis]
    keys = _permuted(write, write(x if op.descending else ~x), order)
    _, places = write.draft.node("top_k", [keys, write.size(op.count)], [x.dtype, INT64], Arguments((1,)))
    return _permuted(write, places, np.argsort(order).tolist())


@_rule(ops.MatMul)
def _matmul(write: Exporter, node: Node, op: ops.MatMul) -> Tensor:
    (a, b), result = node.sources, node.output()
    if b.rank == 2 and a.rank > 2:
        return write(ops.reshape(ops.reshape(a, [product(a.shape[:-1]), a.shape[-1]]) @ b, result.shape))
    operands = [write(ops.broadcast_to(x, [*result.shape[:-2], *x.shape[-2:]])) for x in (a, b)]
    return write.draft.op("matmul", operands, integers=(0, 0, 0))


@_rule(ops.Softmax)
def _softmax(write: Exporter, node: Node, op: ops.Softmax) -> Tensor:
    return write.draft.op("softmax", write.inputs(node), integers=(op.axis,))


def _windowed(x: Output, op: Conv | Pool, window: Sequence[Size], filler: Any) -> tuple[Output, tuple[int, ...]]:
    """The input with two or three spatial axes, padded if ND4J cannot, and the integers that describe the window."""
    if len(window) > 3 or not all(isinstance(size, int) for size in window):
        raise UnsupportedError(f"{op.name} with the window {list(window)}")
    pads: Sequence[Any] = op.before
    fits = all(isinstance(pad, int) and 0 <= pad < size for pad, size in zip(pads, window, strict=True))
    if op.before != op.after or not fits:
        x, pads = ops.pad(x, [0, 0, *op.before], [0, 0, *op.after], filler), [0] * len(window)
    extra = [1] if len(window) == 1 else []
    groups: list[Sequence[Any]] = [window, extra, op.strides, extra, pads, [0] * len(extra), op.dilations, extra]
    return ops.reshape(x, [*x.shape, *extra]), (*(number for group in groups for number in group), 0)


def _as_result(write: Exporter, tensor: Tensor, node: Node) -> Tensor:
    return _reshaped(write, tensor, node.output().shape) if node.output().rank == 3 else tensor


@_rule(Conv)
def _conv(write: Exporter, node: Node, op: Conv) -> Tensor:
    weights = node.sources[1]
    x, integers = _windowed(node.sources[0], op, weights.shape[2:], 0)
    (filters, channels, *window), groups = weights.shape, op.groups
    window += [1] * (len(window) == 1)
    spatial = range(2, x.rank)

    def convolve(name: str, x: Output, weights: Output, shape: Sequence[Size], order: Sequence[int]) -> Tensor:
        if isinstance(weights.op, Constant) and not weights.rt_info:
            moved = Constant(weights.op.value.reshape(shape).transpose(order))()  # type: ignore[arg-type]
            moved.tensor.names += weights.tensor.names
        else:
            moved = ops.transpose(ops.reshape(weights, shape), order)
        return write.draft.op(name, [write(x), write(moved)], integers=(*integers, 0))

    if groups > 1 and channels == 1 and x.rank == 4:
        shape = [groups, filters // groups, *window]
        return _as_result(write, convolve("depthwise_conv2d", x, weights, shape, [*spatial, 0, 1]), node)
    name, shape = "conv2d" if x.rank == 4 else "conv3dnew", [filters // groups, channels, *window]
    pairs = zip(ops.split(x, 1, [channels] * groups), ops.split(weights, 0, [shape[0]] * groups), strict=True)
    parts = [convolve(name, part, own, shape, [*spatial, 1, 0]) for part, own in pairs]
    return _as_result(write, parts[0] if groups == 1 else write.draft.op("concat", parts, integers=(1,)), node)


@_rule(Pool)
def _pool(write: Exporter, node: Node, op: Pool) -> Tensor:
    is_sum, dtype = op.combine == "add", node.output().dtype
    if is_sum and not is_float(dtype):
        raise UnsupportedError(f"Pool that sums {dtype.name}")
    x, integers = _windowed(node.sources[0], op, op.window, 0 if is_sum else lowest(dtype))
    name = ("avgpool" if is_sum else "maxpool") + ("2d" if x.rank == 4 else "3dnew")
    result = write.draft.op(name, [write(x)], integers=(*integers, 1, 0))
    if is_sum:
        result = write.draft.op("multiply", [result, write.draft.constant(product(op.window), dtype)])
    return _as_result(write, result, node)


@_rule(Deferred)
def _deferred(write: Exporter, node: Node, op: Deferred) -> Tensor | list[Tensor]:
    inputs = write.inputs(node)
    if (found := deferred_operation(node)) is not None:
        name, arguments = found
        if name == "loop_cond":
            return write.draft.cast(_reshaped(write, inputs[0], []), BOOL)
        return write.draft.node(name, inputs, [DTYPES.get(number) for number in arguments.types], arguments)
    if getattr(op.expand, "__module__", None) != dynamic.__name__:
        raise UnsupportedError(f"{op.name} while a size or value that decides it is open (give the inputs fixed sizes)")
    if op.label == "CountUp":
        return _range(write, inputs[0])
    if op.label == "Reshape":
        return write.draft.op("reshape", inputs, integers=(-ord("c"),))
    if op.label == "NonZero":
        return write.draft.op("gather", [inputs[0], _range(write, inputs[1])], integers=(0,))
    raise UnsupportedError(op.name)


@_rule(Host)
def _host(write: Exporter, node: Node, op: Host) -> list[Tensor]:
    if isinstance(op.function, partial) and op.function.func is check_assertion:
        write.draft.node("Assert", write.inputs(node), [BOOL])
        return [write.draft.constant(True)]  # In ND4J an assertion has no result to read.
    if not isinstance(op.function, partial) or op.function.func is not run_list_operation:
        raise UnsupportedError(op.name)
    dtypes = [FLOAT32 if type == FLOW else type.dtype for type in op.types]
    return write.draft.node(op.label, write.inputs(node), dtypes)


@_rule(If)
def _if(write: Exporter, node: Node, op: If) -> list[Tensor]:
    condition, *given = write.inputs(node)

    def build(side: bool, arguments: Sequence[Tensor]) -> list[Tensor]:
        region = op.regions[not side]
        return write.inner(region.inputs.values(), arguments, region.output_values)

    is_scalar = node.sources[0].type == TensorType(BOOL, ())
    return write.draft.branch(condition if is_scalar else _reshaped(write, condition, []), given, build)


def _new_lists(write: Exporter, count: int) -> tuple[list[Tensor], list[Tensor]]:
    """The handles and the flows of empty tensor arrays."""
    made = [write.draft.node("create_list", [write.size(0)], [BOOL, FLOAT32]) for _ in range(count)]
    return [handle for handle, _ in made], [flow for _, flow in made]


def _written(write: Exporter, index: Tensor, *columns: Sequence[Tensor]) -> list[Tensor]:
    """Takes handles, values and flows, and returns the next flows."""
    rows = zip(*columns, strict=True)
    return [write.draft.op("write_list", [handle, index, value, flow], FLOAT32) for handle, value, flow in rows]


def _stacked(write: Exporter, handle: Tensor, flow: Tensor, count: Tensor, like: Output) -> Tensor:
    (stack,) = write.draft.node("gather_list", [handle, _range(write, count), flow], [like.type.dtype])
    if isinstance(like.type, TensorType) and all(isinstance(size, int) for size in like.shape[1:]):
        # An empty list has no shape of its own.
        shape = write.draft.op("stack", [count, *map(write.size, like.shape[1:])], integers=(0,))
        return write.draft.op("reshape", [stack, shape], integers=(-ord("c"),))
    return stack


@_rule(Loop)
def _loop(write: Exporter, node: Node, op: Loop) -> list[Tensor]:
    draft, (region,), end = write.draft, op.regions, 2 + op.carried
    is_counted = constant_scalar(node.sources[0]) != highest(INT64)
    limit = write(node.sources[0]) if is_counted else write.size(0)
    going, *values = (write(source) for source in node.sources[1:])
    handles, flows = _new_lists(write, len(op.types) - op.carried)

    def test(state: Sequence[Tensor], given: Sequence[Tensor]) -> Tensor:
        return (
            draft.op("boolean_and", [draft.op("less", [state[0], given[0]], BOOL), state[1]])
            if is_counted
            else state[1]
        )

    def body(state: Sequence[Tensor], given: Sequence[Tensor]) -> list[Tensor]:
        results = write.inner(region.inputs.values(), [*state[:end], *given[1 + len(handles) :]], region.output_values)
        written = _written(write, state[0], given[1 : 1 + len(handles)], results[end - 1 :], state[end:])
        return [draft.op("add", [state[0], write.size(1)]), *results[: end - 1], *written]

    firsts = [write.size(0), going, *values[: op.carried], *flows]
    lasts = draft.loop(firsts, [limit, *handles, *values[op.carried :]], test, body)
    lists = zip(handles, lasts[end:], node.outputs[op.carried :], strict=True)
    return [*lasts[2:end], *(_stacked(write, handle, flow, lasts[0], like) for handle, flow, like in lists)]


@_rule(Recurrence)
def _recurrence(write: Exporter, node: Node, op: Recurrence) -> list[Tensor]:
    draft, inputs, end = write.draft, write.inputs(node), 1 + op.states
    sequences = range(op.states, op.states + op.sequences)
    types = [TensorType(x.dtype, x.shape[1:]) if n in sequences else x.type for n, x in enumerate(node.sources)]
    parameters = [Parameter("", type)() for type in types]
    handles, flows = _new_lists(write, op.states)

    def body(state: Sequence[Tensor], given: Sequence[Tensor]) -> list[Tensor]:
        rest = given[end:]
        entries = [draft.op("gather", [x, state[0]], integers=(0,)) for x in rest[: op.sequences]]
        results = write.inner(parameters, [*state[1:end], *entries, *rest[op.sequences :]], op.cell(*parameters))
        trip = draft.op("add", [state[0], write.size(1)])
        return [trip, *results, *_written(write, trip, given[1:end], results, state[end:])]

    trips, zero = node.output().shape[0] - 1, write.size(0)
    firsts = [zero, *inputs[: op.states], *_written(write, zero, handles, inputs[: op.states], flows)]
    unchanging = [write.size(trips), *handles, *inputs[op.states :]]
    lasts = draft.loop(firsts, unchanging, lambda state, given: draft.op("less", [state[0], given[0]], BOOL), body)
    lists = zip(handles, lasts[end:], node.outputs, strict=True)
    return [_stacked(write, handle, flow, write.size(trips + 1), like) for handle, flow, like in lists]
