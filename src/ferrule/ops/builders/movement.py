"""Squeezing, tiling, and moving blocks between space and depth."""

from __future__ import annotations

from collections.abc import Sequence

from ferrule import ops
from ferrule.ir import Output, Size
from ferrule.ir.conditions import equal_sizes
from ferrule.ir.sizes import same
from ferrule.ops.builders.arguments import counted, one_of, require_rank
from ferrule.ops.checks import require, require_natural, show
from ferrule.ops.known import known_sizes


def squeeze_by_attribute(x: Output, *, axes: Sequence[int] = ()) -> Output:
    return ops.squeeze(x, axes or [axis for axis, size in enumerate(x.shape) if same(size, 1)])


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


def _blocks(size: Size, block: int, what: str) -> Size:
    require(block > 0, f"the block size must be positive, but is {block}")
    require(equal_sizes(size % block, 0), f"{what}, {show([size])}, is not a multiple of {block}")
    return size // block


def depth_to_space(x: Output, *, blocksize: int, mode: str = "DCR") -> Output:
    require_rank(x, "the input", 4)
    batch, channels, height, width = x.shape
    depth = _blocks(_blocks(channels, blocksize, "the depth"), blocksize, "the depth of a row of a block")
    if one_of("mode", mode, ("DCR", "CRD")) == "DCR":
        x = ops.transpose(ops.reshape(x, (batch, blocksize, blocksize, depth, height, width)), (0, 3, 4, 1, 5, 2))
    else:
        x = ops.transpose(ops.reshape(x, (batch, depth, blocksize, blocksize, height, width)), (0, 1, 4, 2, 5, 3))
    return ops.reshape(x, (batch, depth, height * blocksize, width * blocksize))


def space_to_depth(x: Output, *, blocksize: int, mode: str = "DCR") -> Output:
    require_rank(x, "the input", 4)
    batch, channels, height, width = x.shape
    rows, columns = _blocks(height, blocksize, "the height"), _blocks(width, blocksize, "the width")
    order = (0, 3, 5, 1, 2, 4) if one_of("mode", mode, ("DCR", "CRD")) == "DCR" else (0, 1, 3, 5, 2, 4)
    x = ops.transpose(ops.reshape(x, (batch, channels, rows, blocksize, columns, blocksize)), order)
    return ops.reshape(x, (batch, channels * blocksize**2, rows, columns))
