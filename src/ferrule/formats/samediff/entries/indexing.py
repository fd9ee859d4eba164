"""Ops that select or place elements by the values of another tensor."""

from __future__ import annotations

from functools import partial

from ferrule import ops
from ferrule.formats.samediff.entries.arithmetic import promoted, select
from ferrule.formats.samediff.entries.registry import ENTRIES, MAX_SETTINGS, int_in, nd4j_op, require_cheap, stated_type
from ferrule.formats.samediff.records import Arguments
from ferrule.ir import Output
from ferrule.ir.sizes import product, smaller
from ferrule.ir.types import FLOAT32, INT64, is_integer
from ferrule.ops.builders import indexing
from ferrule.ops.builders.arguments import scalar
from ferrule.ops.checks import normalize_axis, require
from ferrule.ops.dynamic import count_up, true_positions
from ferrule.ops.movement import along_axis


def _as_indices(value: Output) -> Output:
    return value if is_integer(value.dtype) else ops.cast(value, INT64)


def _flat(x: Output, leading: int) -> Output:
    """With the first `leading` axes as one."""
    return ops.reshape(x, [product(x.shape[:leading]), *x.shape[leading:]])


@nd4j_op("gather")
def gather(arguments: Arguments, x: Output, indices: Output | None = None, axis: Output | None = None) -> Output:
    chosen = ops.constant(arguments.integers[1:], INT64) if indices is None else _as_indices(indices)
    return ops.take(x, chosen, normalize_axis(arguments.integer(0) if axis is None else int_in(axis), x.rank))


@nd4j_op("gather_nd")
def gather_nd(arguments: Arguments, x: Output, indices: Output) -> Output:
    return indexing.gather_nd(x, _as_indices(indices))


def _scatter_nd(reduction: str, arguments: Arguments, x: Output, indices: Output, updates: Output) -> Output:
    return indexing.scatter_nd(x, _as_indices(indices), ops.cast(updates, x.dtype), reduction=reduction)


def _scatter(combine: str, arguments: Arguments, x: Output, indices: Output, updates: Output) -> Output:
    return ops.scatter(x, [_as_indices(indices)], ops.cast(updates, x.dtype), combine)


SCATTERS = {"replace": "scatter_upd", "add": "scatter_add", "multiply": "scatter_mul"}
SCATTERS |= {"maximum": "scatter_max", "minimum": "scatter_min"}
ENTRIES.update({name: partial(_scatter, combine) for combine, name in SCATTERS.items()})
ENTRIES.update(scatter_nd_update=partial(_scatter_nd, "none"), scatter_nd_add=partial(_scatter_nd, "add"))


@nd4j_op("onehot")
def one_hot(arguments: Arguments, indices: Output, depth: Output | None = None, *values: Output) -> Output:
    axis = normalize_axis(arguments.integer(0, -1), indices.rank + 1)
    count = arguments.integers[1] if len(arguments.integers) > 1 or depth is None else int_in(depth)
    dtype = stated_type(arguments) or FLOAT32
    given = values or [ops.constant(arguments.real(0, 1), dtype), ops.constant(arguments.real(1, 0), dtype)]
    classes = along_axis(ops.iota(count), axis, indices.rank + 1)
    hit = ops.equal(ops.unsqueeze(ops.cast(indices, INT64), axis), classes)
    return ops.where(hit, *promoted(*(scalar(value, "a value") for value in given)))


@nd4j_op("Where")
def where(arguments: Arguments, condition: Output, *choices: Output) -> Output:
    if choices:
        return select(arguments, condition, *choices)
    require_cheap(condition)
    return ops.transpose(indexing.non_zero(condition))


@nd4j_op("matrix_diag_part")
def diagonal(arguments: Arguments, x: Output) -> Output:
    places = ops.iota(smaller(x.shape[-2], x.shape[-1]))
    return ops.gather(x, [places, places], x.rank - 2)


def _positions(mask: Output) -> Output:
    require_cheap(mask)
    return true_positions(mask)


@nd4j_op("listdiff")
def list_difference(arguments: Arguments, x: Output, others: Output) -> list[Output]:
    left, right = promoted(_flat(x, x.rank), _flat(others, others.rank))
    places = _positions(~ops.reduce_max(ops.equal(ops.unsqueeze(left, 1), right), 1))
    return [ops.take(_flat(x, x.rank), places, 0), places]


@nd4j_op("dynamic_partition")
def partition(arguments: Arguments, x: Output, numbers: Output) -> list[Output]:
    count = arguments.integers[0]
    require(0 < count <= MAX_SETTINGS, f"it cannot make {count} parts")
    rows, owners = _flat(x, numbers.rank), ops.cast(numbers, INT64)
    return [ops.take(rows, _positions(ops.equal(owners, part)), 0) for part in range(count)]


@nd4j_op("dynamic_stitch")
def stitch(arguments: Arguments, *inputs: Output) -> Output:
    indices, parts = inputs[: len(inputs) // 2], inputs[len(inputs) // 2 :]
    places = ops.concat([ops.cast(_flat(each, each.rank), INT64) for each in indices])
    rows = ops.concat([_flat(part, each.rank) for each, part in zip(indices, parts, strict=True)])
    require_cheap(places)
    count = count_up(ops.reduce_max(ops.concat([places, ops.constant([-1], INT64)])) + 1).shape[0]
    return ops.scatter(ops.full([count, *rows.shape[1:]], 0, rows.dtype), [places], rows)
