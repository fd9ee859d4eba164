"""The rows by family, with samples on views of their inputs, and a row as a part of a graph."""

import dataclasses

import numpy as np
from support.op_rows.rows import FAMILIES

import ferrule
from ferrule import ops

ROWS = {family.__name__: list(family()) for family in FAMILIES}
for view, start in [("transposed", 0), ("sliced", 3), ("broadcast", 6)]:
    sample = [row for family in FAMILIES for row in ROWS[family.__name__][start::17] if row.arrays[0].size < 9999]
    ROWS[view] = [dataclasses.replace(row, view=view) for row in sample]


def viewed(array, view):
    """What to feed, how to make the operand of it, and the operand's elements."""
    if view == "plain" or not array.size or not array.ndim:
        return array, lambda x: x, array
    if view == "transposed":
        return array.T, ops.transpose, array
    if view == "sliced":
        return np.repeat(array[..., ::-1], 2, -1), lambda x: x[..., ::-2], array
    return array[-1:], lambda x: ops.broadcast_to(x, array.shape), np.broadcast_to(array[-1:], array.shape).copy()


def build(row, prefix, inputs, feeds):
    operands, arrays = [], []
    for position, array in enumerate(row.arrays):
        fed, make_operand, elements = viewed(array, row.view)
        if position in row.constants:
            source = ops.constant(fed)
        else:
            name = f"{prefix}.{position}"
            inputs.append(source := ferrule.parameter(name, fed.dtype, fed.shape))
            feeds[name] = fed
        operands.append(make_operand(source))
        arrays.append(elements)
    return row.build(*operands), arrays
