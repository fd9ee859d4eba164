"""Sources, movement and indexing as ONNX ops."""

from __future__ import annotations

from ferrule import ops
from ferrule.formats.onnx.export.arithmetic import usual_type
from ferrule.formats.onnx.export.scope import Scope, Written, exports
from ferrule.ir import Output
from ferrule.ir.sizes import Expression, product
from ferrule.ir.types import FLOAT16, FLOAT32, INT32, INT64, lowest
from ferrule.ops.checks import broadcast_shapes
from ferrule.ops.indexing import Gather, Scatter
from ferrule.ops.movement import Broadcast, Concat, Reshape, Slice, Transpose
from ferrule.ops.sources import Constant, Iota, ShapeOf, Sizes

_MERGES = {"replace": "none", "add": "add", "multiply": "mul", "maximum": "max", "minimum": "min"}


@exports(Constant)
def constant(scope: Scope, op: Constant) -> str:
    model = scope.model
    if id(op.value) not in model.constants:
        name = model.claim(scope.node.tensors[0].names) or model.new_name("constant")
        model.constants[id(op.value)], model.initializers[name] = name, op.value
    return model.constants[id(op.value)]


@exports(Sizes)
def sizes(scope: Scope, op: Sizes) -> str:
    vector = scope.vector(op.values)
    return vector if len(op.layout) == 1 else scope.emit("Reshape", vector, scope.constant(op.layout), allowzero=1)


@exports(ShapeOf)
def shape_of(scope: Scope, op: ShapeOf, x: Output) -> str:
    return scope.emit("Shape", x)


@exports(Iota)
def iota(scope: Scope, op: Iota) -> str:
    return scope.emit("Range", scope.constant(0), scope.scalar(op.count), scope.constant(1))


def _moved_wide(op: Reshape | Transpose | Broadcast | Slice | Concat | Gather, count: int, *inputs: Output) -> Output:
    """Few of ONNX's ops take its smallest types, so the first `count` inputs are widened on the way."""
    dtype = inputs[0].dtype
    return ops.cast(op(*(ops.cast(x, usual_type(dtype)) for x in inputs[:count]), *inputs[count:]), dtype)


def _is_rare(x: Output) -> bool:
    return x.dtype.kind == "V" or x.dtype.name.startswith("float8")


@exports(Reshape)
def reshape(scope: Scope, op: Reshape, x: Output) -> Written:
    if _is_rare(x):
        return _moved_wide(op, 1, x)
    shape = op.shape
    if sum(isinstance(size, Expression) for size in shape) == 1 and 0 not in shape:
        shape = tuple(-1 if isinstance(size, Expression) else size for size in shape)
    may_be_empty = any(isinstance(size, Expression) or size == 0 for size in shape)
    return scope.emit("Reshape", x, scope.vector(shape), allowzero=int(may_be_empty))


@exports(Transpose)
def transpose(scope: Scope, op: Transpose, x: Output) -> Written:
    if _is_rare(x):
        return _moved_wide(op, 1, x)
    return scope.emit("Transpose", x, perm=op.order) if op.order else x


@exports(Broadcast)
def broadcast(scope: Scope, op: Broadcast, x: Output) -> Written:
    return _moved_wide(op, 1, x) if _is_rare(x) else scope.emit("Expand", x, scope.vector(op.shape))


@exports(Slice)
def slice_(scope: Scope, op: Slice, x: Output) -> Written:
    if _is_rare(x):
        return _moved_wide(op, 1, x)
    start, axis, step = scope.vector([op.start]), scope.constant([op.axis]), scope.constant([op.step])
    if op.step > 0:
        return scope.emit("Slice", x, start, scope.vector([op.start + op.count * op.step]), axis, step)
    # An end before the first element would be counted from the last.
    backward = scope.emit("Slice", x, start, scope.constant([lowest(INT64)]), axis, step)
    return scope.emit("Slice", backward, scope.constant([0]), scope.vector([op.count]), axis)


@exports(Concat)
def concat(scope: Scope, op: Concat, *parts: Output) -> Written:
    return _moved_wide(op, len(parts), *parts) if _is_rare(parts[0]) else scope.emit("Concat", *parts, axis=op.axis)


def _index(index: Output) -> Output:
    return index if index.dtype == INT32 else ops.cast(index, INT64)


@exports(Gather)
def gather(scope: Scope, op: Gather, x: Output, *indices: Output) -> Written:
    if _is_rare(x):
        return _moved_wide(op, 1, x, *indices)
    if len(indices) == 1:
        return scope.emit("Gather", x, _index(indices[0]), axis=op.axis)
    shape = broadcast_shapes(*(index.shape for index in indices))
    if op.axis:
        end = op.axis + len(indices)
        found = Gather(0)(ops.transpose(x, [*range(op.axis, end), *range(op.axis), *range(end, x.rank)]), *indices)
        end = len(shape) + op.axis
        return ops.transpose(found, [*range(len(shape), end), *range(len(shape)), *range(end, found.rank)])
    return scope.emit("GatherND", x, ops.stack([ops.broadcast_to(ops.cast(i, INT64), shape) for i in indices], -1))


@exports(Scatter)
def scatter(scope: Scope, op: Scatter, x: Output, updates: Output, *indices: Output) -> Written:
    """ScatterElements and not ScatterND, whose threads race in ONNX Runtime when an index is repeated."""
    if _is_rare(x) or (op.combine != "replace" and x.dtype.itemsize < 4):
        wide = FLOAT32 if x.dtype == FLOAT16 else usual_type(x.dtype)
        return ops.cast(op(ops.cast(x, wide), ops.cast(updates, wide), *indices), x.dtype)
    chosen, rest = x.shape[: len(indices)], x.shape[len(indices) :]
    if len(indices) > 1:
        place = ops.constant(0, INT64)
        for index, size in zip(indices, chosen, strict=True):
            index = ops.cast(index, INT64)
            place = place * size + ops.where(ops.less(index, 0), index + size, index)
        return ops.reshape(op(ops.reshape(x, (product(chosen), *rest)), updates, place), x.shape)
    index, count = _index(indices[0]), product(indices[0].shape)
    updates = ops.reshape(ops.broadcast_to(updates, (*index.shape, *rest)), (count, *rest))
    index = ops.broadcast_to(ops.reshape(index, (count, *[1] * len(rest))), updates.shape)
    return scope.emit("ScatterElements", x, index, updates, axis=0, reduction=_MERGES[op.combine])
