"""Ops that give the same elements another shape or order."""

from __future__ import annotations

from collections.abc import Sequence

from ferrule import ops
from ferrule.formats.onnx.entries.common.arguments import Ints, one_of
from ferrule.formats.onnx.registry import onnx_op
from ferrule.ir import Output, Size
from ferrule.ir.sizes import exact_quotient, if_zero, larger, may_be_same, product, same
from ferrule.ops.arguments import counted, require_rank
from ferrule.ops.checks import broadcast_shapes, require, require_natural, show
from ferrule.ops.known import known_ints, known_sizes
from ferrule.ops.movement import with_size


def _remaining_size(x: Output, others: Sequence[Size]) -> Size:
    """What a -1 stands for. Beside an empty axis any size would fit, so then the other axes decide."""
    total, taken = product(x.shape), product(others)
    if (quotient := exact_quotient(total, taken)) is not None:
        return quotient
    if isinstance(taken, int) and taken:
        return total // taken
    filled_total, filled_taken = (product(larger(size, 1) for size in sizes) for sizes in (x.shape, others))
    return if_zero(taken, filled_total, total) // filled_taken


def _reshape(x: Output, wanted: Sequence[Size], allow_zero: bool) -> Output:
    sizes = tuple(wanted)
    if not allow_zero:
        require(0 not in sizes[x.rank :], f"a 0 in {show(sizes)} copies an axis that {x.type} does not have")
        sizes = (*(if_zero(new, old, new) for new, old in zip(sizes, x.shape, strict=False)), *sizes[x.rank :])
    if -1 not in sizes and product(sizes) != product(x.shape):
        sizes = tuple(-1 if same(asked, -1) else size for asked, size in zip(wanted, sizes, strict=True))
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


@onnx_op("Squeeze")
def squeeze_by_attribute(x: Output, *, axes: Sequence[int] = ()) -> Output:
    return ops.squeeze(x, axes or [axis for axis, size in enumerate(x.shape) if same(size, 1)])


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


@onnx_op("Tile", since=6)
def tile(x: Output, repeats: Output) -> Output:
    counts = counted("repeats", known_sizes(repeats), x.rank)
    require_natural(counts, "the result")
    apart: list[Size] = []
    repeated: list[Size] = []
    for count, size in zip(counts, x.shape, strict=True):
        apart += [size] if count == 1 else [1, size]
        repeated += [size] if count == 1 else [count, size]
    copies = ops.broadcast_to(ops.reshape(x, apart), repeated)
    return ops.reshape(copies, [count * size for count, size in zip(counts, x.shape, strict=True)])


@onnx_op("Concat")
def concat(*parts: Output, axis: int = 1) -> Output:
    return ops.concat(parts, axis)


def _blocks(size: Size, block: int, what: str) -> Size:
    require(block > 0, f"the block size must be positive, but is {block}")
    require(may_be_same(size % block, 0), f"{what}, {show([size])}, is not a multiple of {block}")
    return size // block


@onnx_op("DepthToSpace")
def depth_to_space(x: Output, *, blocksize: int, mode: str = "DCR") -> Output:
    require_rank(x, "the input", 4)
    batch, channels, height, width = x.shape
    depth = _blocks(_blocks(channels, blocksize, "the depth"), blocksize, "the depth of a row of a block")
    if one_of("mode", mode, ("DCR", "CRD")) == "DCR":
        x = ops.transpose(ops.reshape(x, (batch, blocksize, blocksize, depth, height, width)), (0, 3, 4, 1, 5, 2))
    else:
        x = ops.transpose(ops.reshape(x, (batch, depth, blocksize, blocksize, height, width)), (0, 1, 4, 2, 5, 3))
    return ops.reshape(x, (batch, depth, height * blocksize, width * blocksize))


@onnx_op("SpaceToDepth")
def space_to_depth(x: Output, *, blocksize: int, mode: str = "DCR") -> Output:
    require_rank(x, "the input", 4)
    batch, channels, height, width = x.shape
    rows, columns = _blocks(height, blocksize, "the height"), _blocks(width, blocksize, "the width")
    order = (0, 3, 5, 1, 2, 4) if one_of("mode", mode, ("DCR", "CRD")) == "DCR" else (0, 1, 3, 5, 2, 4)
    x = ops.transpose(ops.reshape(x, (batch, channels, rows, blocksize, columns, blocksize)), order)
    return ops.reshape(x, (batch, channels * blocksize**2, rows, columns))
