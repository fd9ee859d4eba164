"""Growing a tensor that a program keeps between runs."""

from __future__ import annotations

from dataclasses import dataclass

from ferrule.ir import Output, Size, TensorType
from ferrule.ops.composite import Composite
from ferrule.ops.movement import Concat, concat, narrow, with_size


@dataclass(frozen=True)
class Append(Composite):
    """The first `length` entries of `buffer` along `axis`, then `new`.

    The rest of `buffer` belongs to this node, so a device may write `new` there and copy nothing else.
    """

    axis: int
    length: Size

    def infer(self, buffer: TensorType, new: TensorType) -> TensorType:
        return Concat(self.axis).infer(TensorType(buffer.dtype, with_size(buffer.shape, self.axis, self.length)), new)

    def decompose(self, buffer: Output, new: Output) -> Output:
        return concat([narrow(buffer, self.axis, 0, self.length), new], self.axis)
