"""Slices of one tensor that are joined in another order, read in place and not copied part by part."""

from __future__ import annotations

import numpy as np

from ferrule.ir import Output
from ferrule.ir.sizes import hint, product
from ferrule.ir.types import is_float
from ferrule.ops.indexing import take
from ferrule.ops.movement import Concat, Slice, along_axis, narrow, reshape
from ferrule.ops.sources import constant
from ferrule.passes.queries import function_of, source_of
from ferrule.rewrite import Declined, of, rule

# Shorter runs of neighbours do not fill a vector.
SHORTEST_RUN = 8
MOST_ROLLED = 4096


@rule(of(Concat))
def roll_in_place(root: Output) -> Output | Declined:
    """Shifted windows roll an image, and rotary embeddings swap two halves and negate one."""
    assert isinstance(root.op, Concat)
    axis, size = root.op.axis, root.shape[root.op.axis]
    signs = [-1 if function_of(part) == "negative" and is_float(part.dtype) else 1 for part in root.node.sources]
    parts = [source_of(part) if sign < 0 else part for part, sign in zip(root.node.sources, signs, strict=True)]
    cuts = [op for part in parts if isinstance(op := part.op, Slice) and op.axis == axis and not op.symbols]
    if len(cuts) != len(parts) or len({source_of(part) for part in parts}) != 1 or hint(size) > MOST_ROLLED:
        return Declined("the parts are not slices of one tensor")
    x, inner, half = source_of(parts[0]), hint(product(root.shape[axis + 1 :])), size // 2
    if x.shape == root.shape and cuts == [Slice(axis, half, half, 1), Slice(axis, 0, half, 1)]:
        if hint(half) * inner < SHORTEST_RUN:
            return Declined("the halves are short")
        halves = narrow(reshape(x, (*x.shape[:axis], 2, half, *x.shape[axis + 1 :])), axis, 1, 2, -1)
        factors = along_axis(constant(signs, x.dtype), axis, x.rank + 1) if -1 in signs else None
        return reshape(halves if factors is None else halves * factors, root.shape)
    if -1 in signs or inner < SHORTEST_RUN:
        return Declined("it would gather single elements")
    return take(
        x, constant(np.concatenate([hint(cut.start) + cut.step * np.arange(hint(cut.count)) for cut in cuts])), axis
    )
