"""The CPU's emitter. A kernel is a function that reads its arguments from a record and runs a range of units."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any

from ferrule.codegen import scalar
from ferrule.codegen.emitter import Emitter
from ferrule.ir import DType, Shape, Size
from ferrule.ir.sizes import Expression, ceil_divide
from ferrule.ir.types import INT64, UINT8, lowest
from ferrule.llvm.builder import Builder, Index, Pointer, Value, mangled
from ferrule.llvm.target import Target
from ferrule.lower.formula import ErrorSite
from ferrule.lower.views import Address
from ferrule.runtime.abi import Frame, Record

# An argument is an address, a size, or the IR of a function to call (None where that entry is never used).
Argument = Address | Expression | str | None


class CpuEmitter(Emitter):
    """The kernel's work is `units` tasks of about `cost` cycles each, which the scheduler shares among threads."""

    def __init__(self, target: Target) -> None:
        builder = Builder(target, 5)
        super().__init__(builder, target)
        with builder.at_entry():
            self.record, self.frame = (
                builder.pointer(builder.arguments[0], INT64),
                builder.pointer(builder.arguments[1], INT64),
            )
            self.scratch_start = builder.pointer(builder.arguments[4], UINT8)
        self.arguments: list[Argument] = []
        self.words = int(Record.ARGUMENTS)
        self.units: Size = 0
        self.cost: Size = 0
        self.scratch_bytes: Size = 0

    def _argument(self, argument: Argument) -> Pointer:
        place = self.record + self.words
        self.arguments.append(argument)
        self.words += 2 if isinstance(argument, Address) else 1
        return place

    def pointer(self, address: Address) -> Pointer:
        if address not in self.loaded:
            with self.builder.at_entry():
                place = self._argument(address)
                self.loaded[address] = self.builder.pointer(
                    self.frame[place[0]] + self.frame[place[1]], scalar.memory_type(address.dtype)
                )
        return self.loaded[address]

    def size(self, size: Size) -> Any:
        if not isinstance(size, Expression):
            return size
        if size not in self.loaded:
            with self.builder.at_entry():
                self.loaded[size] = self.frame[self._argument(size).load()]
        return self.loaded[size]

    def functions(self, texts: Sequence[str | None]) -> Pointer:
        """A table of the addresses of other functions, which are compiled once for all kernels."""
        with self.builder.at_entry():
            places = [self._argument(text) for text in texts]
        return places[0]

    def scratch(self, dtype: DType, count: Size) -> Pointer:
        """Aligned memory that no other thread uses."""
        start = self.size(self.scratch_bytes)
        self.scratch_bytes += ceil_divide(count * dtype.itemsize, 64) * 64
        with self.builder.at_entry():
            return (self.scratch_start + start).of(dtype)

    @contextmanager
    def each_unit(self, shape: Shape, cost: Size) -> Iterator[list[Any]]:
        """Loop over this call's share of a grid of units, in row-major order."""
        self.units, self.cost = 1, cost
        for size in shape:
            self.units = self.units * size
        with self.builder.loop(self.builder.arguments[2], self.builder.arguments[3]) as unit:
            yield self.unflatten(unit, shape)

    def unflatten(self, index: Any, shape: Shape) -> list[Any]:
        position = []
        for axis in reversed(range(len(shape))):
            size = self.size(shape[axis])
            first = all(other == 1 for other in shape[:axis])
            position.append(0 if shape[axis] == 1 else index if first else index % size)
            index = 0 if first else index // size
        return position[::-1]

    def fail(self, bad: Value, site: ErrorSite, value: Value, extent: Index) -> None:
        """Stop the kernel if any lane is `bad`. The first thread to get here reports."""
        builder = self.builder
        with (
            builder.when(stop := builder.any(bad), rarely=True),
            builder.when((self.frame + Frame.SITE).swap_if(0, site.axis + 1)),
        ):
            value = builder.select(bad, value.to(INT64), lowest(INT64))
            if value.lanes > 1:
                value = builder.call(f"llvm.vector.reduce.smax.{mangled(INT64, value.lanes)}", (INT64, 1), value)
            self.frame[Frame.VALUE], self.frame[Frame.EXTENT] = value, extent
        builder.finish(1, stop)
