"""The GPU's emitter. A kernel runs on a grid of work-items (CUDA's threads) in groups (CUDA's blocks)."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any

from ferrule.backends.gpu.builder import GpuBuilder
from ferrule.backends.gpu.target import GpuTarget
from ferrule.codegen import scalar
from ferrule.codegen.emitter import Emitter
from ferrule.codegen.formulas import EpilogueWriter, RowEvaluator
from ferrule.ir import DType, Shape, Size
from ferrule.ir.sizes import Expression, ceil_divide, product
from ferrule.ir.types import INT32, INT64, UINT32
from ferrule.llvm.builder import Index, Pointer, Value
from ferrule.lower.formula import ErrorSite, Formula
from ferrule.lower.steps import Store
from ferrule.lower.views import Address, Buffer

# A kernel that can fail has a report of these words: a flag, the site's number, the value and the extent.
REPORT = Address(Buffer(INT64, 4))
# Positions are divided in 32 bits, which a GPU does many times as fast as 64.
MAX_POSITIONS = 2**31 - 1
MAX_PRIVATE_BYTES = 16 << 10


class GpuEmitter(Emitter):
    """One kernel. A unit of work is one work-item, or with `each_group` one group."""

    builder: GpuBuilder
    target: GpuTarget

    def __init__(self, builder: GpuBuilder, target: GpuTarget, group: int) -> None:
        super().__init__(builder, target)
        builder.group = group
        self.parameters: list[Address | Expression] = []
        self.groups: Size = 0
        # Buffers that need `count` elements for each work-item.
        self.scratches: list[Buffer] = []
        # Counts that must not exceed MAX_POSITIONS.
        self.limited: dict[Size, None] = {}

    def pointer(self, address: Address) -> Pointer:
        if address not in self.loaded:
            self.parameters.append(address)
            with self.builder.at_entry():
                self.loaded[address] = self.builder.pointer_argument(scalar.memory_type(address.dtype))
        return self.loaded[address]

    def size(self, size: Size) -> Any:
        if isinstance(size, Expression) and size not in self.loaded:
            self.parameters.append(size)
            with self.builder.at_entry():
                self.loaded[size] = self.builder.size_argument()
        return self.loaded[size] if isinstance(size, Expression) else size

    def item(self) -> Value:
        builder = self.builder
        return builder.group_id() if builder.group == 1 else builder.group_id() * builder.group + builder.local_id()

    def scratch(self, dtype: DType, count: Size) -> Pointer:
        if self.target.is_processor and isinstance(count, int) and count * dtype.itemsize <= MAX_PRIVATE_BYTES:
            return self.builder.private_array(dtype, max(count, 1))
        self.scratches.append(buffer := Buffer(dtype, count))
        return self.pointer(Address(buffer)) + self.item() * self.size(count)

    @contextmanager
    def each_unit(self, shape: Shape, cost: Size = 0) -> Iterator[list[Any]]:
        count, item = product(shape), self.item()
        self.groups = ceil_divide(count, self.builder.group)
        if self.groups * self.builder.group != count:
            self.builder.finish(0, item >= self.size(count))
        yield self.unflatten(item, shape)

    def each_group(self, shape: Shape, group: int) -> list[Any]:
        """This group's position in a grid of groups."""
        self.groups, self.builder.group = product(shape), group
        return self.unflatten(self.builder.group_id(), shape)

    def unflatten(self, index: Any, shape: Shape) -> list[Any]:
        self.limited[product(shape)] = None
        moving = [axis for axis, size in enumerate(shape) if size != 1]
        position: list[Any] = [0] * len(shape)
        if len(moving) > 1:
            rest = self.builder.value(index).to(UINT32)
            for axis in moving[:0:-1]:
                size = self.size(shape[axis])
                size = size if isinstance(size, int) else size.to(UINT32)
                position[axis], rest = (rest % size).to(INT64), rest // size
            index = rest.to(INT64)
        if moving:
            position[moving[0]] = index
        return position

    def fail(self, bad: Value, site: ErrorSite, value: Value, extent: Index) -> None:
        """Later kernels still run, on whatever is in memory. That is safe, since each checks its own indices."""
        builder, report = self.builder, self.pointer(REPORT)
        with builder.when(stop := builder.any(bad), rarely=True), builder.when(builder.claim(report.of(INT32))):
            culprit = value.lane(0)
            for lane in range(1, value.lanes):
                culprit = builder.select(bad.lane(lane), value.lane(lane), culprit)
            report[1], report[2], report[3] = site.axis, culprit.to(INT64), extent
        builder.finish(1, stop)

    def element(self, formula: Formula, position: Sequence[Index]) -> Value:
        return RowEvaluator(self, formula, position[:-1]).compute(position[-1], 1)

    def write(self, store: Store, position: Sequence[Index], computed: Value | None = None) -> None:
        """Pass one element through the store's epilogue and write it."""
        if not position:
            store, position = Store(store.epilogue.broadcast((1,)), store.view.broadcast((1,))), [0]
        EpilogueWriter(self, store, position[:-1]).write(position[-1], 1, computed)

    def widened(self, place: Pointer, dtype: DType, lanes: int = 1) -> Value:
        """Stored elements of type `dtype`, as registers hold them."""
        return scalar.from_memory(place.load(lanes), dtype)
