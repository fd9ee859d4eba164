"""A function from one 8-bit tensor to another has only 256 results, so a table takes the place of its arithmetic."""

from __future__ import annotations

from dataclasses import dataclass, field

import numpy as np

from ferrule import ops
from ferrule.errors import FerruleError
from ferrule.ir import Array, DType, Op, Output, TensorType
from ferrule.ir.node import ancestors
from ferrule.ir.types import is_integer
from ferrule.ops.elementwise import Elementwise
from ferrule.ops.layers import Gelu
from ferrule.ops.training import Swish
from ferrule.passes.queries import compact, function_of
from ferrule.rewrite import Declined, of, rule

_MOST_OPS = 24
# Fewer than `_LEAST_CHEAP` of these are as quick as the table, and can be an epilogue.
_CHEAP, _LEAST_CHEAP = ("add", "subtract", "multiply", "minimum", "maximum"), 4


@dataclass(frozen=True)
class ByteLookup(Op):
    """The entry of `table` at the bits of each element. Only passes make it."""

    table: bytes = field(repr=False)
    dtype: DType

    def infer(self, x: TensorType) -> TensorType:
        return TensorType(self.dtype, x.shape)

    def evaluate(self, x: Array) -> Array:
        return np.frombuffer(self.table, self.dtype)[x.view(np.uint8)]


def _is_byte(value: Output) -> bool:
    return value.dtype.itemsize == 1 and is_integer(value.dtype)


@rule(of(ops.Quantize).where(_is_byte))
def tabulate_byte_function(root: Output) -> Output | Declined:
    x, inner, values, waiting = None, {root}, dict[Output, Array](), list(root.node.sources)
    while waiting:
        if (value := waiting.pop()) in inner or value in values:
            continue
        if (array := compact(value)) is not None and array.size == 1:
            values[value] = array.reshape(())
        elif _is_byte(value) and not isinstance(value.op, ByteLookup) and x in (None, value):
            x = value
        elif isinstance(value.op, Elementwise | ops.Cast | ops.Dequantize | Gelu | Swish | ByteLookup):
            inner.add(value)
            waiting += value.node.sources
        else:
            return Declined("it is no function of one 8-bit tensor")
        if len(inner) > _MOST_OPS:
            return Declined("it is too long")
    work = [value for value in inner if not isinstance(value.op, ops.Cast | ops.Dequantize | ops.Quantize)]
    if x is None or x.shape != root.shape or (len(work) < _LEAST_CHEAP and set(map(function_of, work)) <= {*_CHEAP}):
        return Declined("a table would save nothing")
    values[x] = np.arange(256, dtype=np.uint8).view(x.dtype)
    try:
        for node in ancestors([root.node], {value.node for value in values}):
            values[node.output()] = node.op.evaluate(*np.broadcast_arrays(*(values[each] for each in node.sources)))
    except FerruleError as error:
        return Declined(f"it fails for some bytes: {error}")
    return ByteLookup(values[root].tobytes(), root.dtype)(x)
