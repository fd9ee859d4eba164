"""Ops that give the same elements another shape or order."""

from __future__ import annotations

from collections.abc import Sequence

from ferrule import ops
from ferrule.formats.onnx.registry import onnx_op
from ferrule.ir import Output, Size
from ferrule.ir.conditions import assumed, at_least, equal_sizes, negation
from ferrule.ir.sizes import Expression, as_symbol, exact_quotient, if_zero, larger, product
from ferrule.ops.builders.arguments import Ints
from ferrule.ops.builders.movement import depth_to_space, space_to_depth, squeeze_by_attribute, tile
from ferrule.ops.checks import broadcast_shapes, normalize_axis, require, require_natural
from ferrule.ops.known import known_ints, known_sizes
from ferrule.ops.movement import with_size
from ferrule.ops.sources import size_tensor


def _remaining_size(x: Output, others: Sequence[Size]) -> Size:
    """What a -1 stands for. Beside an empty axis any size would fit, so then the other axes decide."""
    total, taken = product(x.shape), product(others)
    if (quotient := exact_quotient(total, taken)) is not None:
        return quotient
    if isinstance(taken, int) and taken:
        return total // taken
    filled_total, filled_taken = (product(larger(size, 1) for size in sizes) for sizes in (x.shape, others))
    return if_zero(taken, filled_total, total) // filled_taken


def _is_natural(size: Size) -> bool:
    """One that is computed from other sizes hardly ever comes to -1. One that is read from a tensor well may."""
    if isinstance(size, Expression) and (symbol := as_symbol(size)) is not None:
        return not symbol.signed
    return assumed(at_least(size), "the size ", size, " is negative")


def _reshape(x: Output, wanted: Sequence[Size], allow_zero: bool) -> Output:
    sizes = tuple(wanted)
    if not allow_zero:
        for size in sizes[x.rank :]:
            require(negation(equal_sizes(size, 0)), "a 0 in ", sizes, " copies an axis that ", x.type, " does not have")
        sizes = (*(if_zero(new, old, new) for new, old in zip(sizes, x.shape, strict=False)), *sizes[x.rank :])
    if -1 not in sizes and product(sizes) != product(x.shape):
        doubtful = [axis for axis, size in enumerate(wanted) if isinstance(size, Expression) and not _is_natural(size)]
        count = sum(if_zero(wanted[axis] + 1, 1, 0) for axis in doubtful)
        require(at_least(1, count), "the shape ", tuple(wanted), " has more than one -1")
        given = sizes
        for axis in doubtful:
            rest = _remaining_size(x, (*given[:axis], *given[axis + 1 :]))
            sizes = with_size(sizes, axis, if_zero(wanted[axis] + 1, rest, given[axis]))
    if sizes.count(-1) == 1:
        others = [size for size in sizes if size != -1]
        require_natural(others, "the result")
        sizes = with_size(sizes, sizes.index(-1), _remaining_size(x, others))
    return ops.reshape(x, sizes)


@onnx_op("Reshape", since=5)
def reshape(x: Output, shape: Output, *, allowzero: int = 0) -> Output:
    return _reshape(x, known_sizes(shape), bool(allowzero))


@onnx_op("Reshape")
def reshape_to_attribute(x: Output, *, shape: Ints = (), consumed_inputs: Ints = ()) -> Output:
    return _reshape(x, shape, allow_zero=False)


@onnx_op("Flatten")
def flatten(x: Output, *, axis: int = 1) -> Output:
    require(-x.rank <= axis <= x.rank, f"a tensor of rank {x.rank} cannot be flattened at axis {axis}")
    return ops.reshape(x, (product(x.shape[:axis]), product(x.shape[axis:])))


@onnx_op("Squeeze", since=13)
def squeeze(x: Output, axes: Output | None = None) -> Output:
    return squeeze_by_attribute(x, axes=() if axes is None else known_ints(axes))


@onnx_op("Unsqueeze")
def unsqueeze_by_attribute(x: Output, *, axes: Ints) -> Output:
    return ops.unsqueeze(x, axes)


@onnx_op("Unsqueeze", since=13)
def unsqueeze(x: Output, axes: Output) -> Output:
    return ops.unsqueeze(x, known_ints(axes))


@onnx_op("Transpose")
def transpose(x: Output, *, perm: Ints | None = None) -> Output:
    return ops.transpose(x, perm)


@onnx_op("Expand")
def expand(x: Output, shape: Output) -> Output:
    return ops.broadcast_to(x, broadcast_shapes(x.shape, tuple(known_sizes(shape))))


@onnx_op("Concat")
def concat(*parts: Output, axis: int = 1) -> Output:
    return ops.concat(parts, axis)


@onnx_op("Tile")
def tile_one_axis(x: Output, count: Output, axis: Output) -> Output:
    chosen = normalize_axis(known_ints(axis)[0], x.rank)
    return tile(x, size_tensor(with_size((1,) * x.rank, chosen, known_sizes(ops.cast(count, "int64"))[0])))


onnx_op("Squeeze")(squeeze_by_attribute)
onnx_op("Tile", since=6)(tile)
onnx_op("DepthToSpace")(depth_to_space)
onnx_op("SpaceToDepth")(space_to_depth)
