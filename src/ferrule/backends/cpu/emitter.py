"""What every loop template builds on: its arguments, its share of the work, and formulas replayed on vectors."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any

from ferrule.codegen import scalar
from ferrule.ir import DType, Shape, Size
from ferrule.ir.sizes import Expression, ceil_divide
from ferrule.ir.types import INT64, lowest
from ferrule.llvm.builder import UINT8, Builder, Index, Pointer, Value, mangled
from ferrule.llvm.target import Target
from ferrule.lower.formula import Apply, BoundsCheck, EpilogueInput, ErrorSite, Formula, Literal, Load
from ferrule.lower.steps import Store
from ferrule.lower.views import Address, View, coalesced
from ferrule.runtime.scheduler import Frame, Record

CACHE_LINE = 64

# An argument is an address, a size, or the IR of a function to call (None where that entry is never used).
Argument = Address | Expression | str | None


class Emitter:
    """One kernel. Its work is `units` pieces that cost about `cost` cycles each and may run in any order."""

    def __init__(self, target: Target) -> None:
        self.target = target
        self.f = f = Builder(target, 5)
        with f.at_entry():
            self.record, self.frame = f.pointer(f.arguments[0], INT64), f.pointer(f.arguments[1], INT64)
            self.scratch_start = f.pointer(f.arguments[4], UINT8)
        self.arguments: list[Argument] = []
        self.words = int(Record.ARGUMENTS)
        self.loaded: dict[Address | Expression, Any] = {}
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
            with self.f.at_entry():
                place = self._argument(address)
                self.loaded[address] = self.f.pointer(
                    self.frame[place[0]] + place[1], scalar.memory_type(address.dtype)
                )
        return self.loaded[address]

    def size(self, size: Size) -> Any:
        if not isinstance(size, Expression):
            return size
        if size not in self.loaded:
            with self.f.at_entry():
                self.loaded[size] = self._argument(size).load()
        return self.loaded[size]

    def functions(self, texts: Sequence[str | None]) -> Pointer:
        """A table of the addresses of other functions, which are compiled once for all kernels."""
        with self.f.at_entry():
            places = [self._argument(text) for text in texts]
        return places[0]

    def scratch(self, dtype: DType, count: Size) -> Pointer:
        """Aligned memory of this thread's own."""
        start = self.size(self.scratch_bytes)
        self.scratch_bytes += ceil_divide(count * dtype.itemsize, 64) * 64
        with self.f.at_entry():
            return (self.scratch_start + start).of(dtype)

    @contextmanager
    def each_unit(self, shape: Shape, cost: Size) -> Iterator[list[Any]]:
        """Loop over this call's share of a grid of units, in row-major order."""
        self.units, self.cost = 1, cost
        for size in shape:
            self.units = self.units * size
        with self.f.loop(self.f.arguments[2], self.f.arguments[3]) as unit:
            yield self.unflatten(unit, shape)

    def unflatten(self, index: Any, shape: Shape) -> list[Any]:
        position = []
        for axis in reversed(range(len(shape))):
            size = self.size(shape[axis])
            first = all(other == 1 for other in shape[:axis])
            position.append(0 if shape[axis] == 1 else index if first else index % size)
            index = 0 if first else index // size
        return position[::-1]

    def offset(self, position: Sequence[Index], strides: Shape) -> Any:
        total: Any = 0
        for index, stride in zip(position, strides, strict=False):
            if stride != 0:
                total = total + index * self.size(stride)
        return total

    def at(self, view: View, position: Sequence[Index]) -> Pointer:
        """The address of an element. Axes that `position` leaves out are at 0."""
        return self.pointer(view.address) + self.offset(position, view.strides)

    def each_vector(self, count: Any, lanes: int, body: Callable[[Any, int], None], unroll: int = 1) -> None:
        """Call `body(start, width)` to cover `count` elements.

        What whole vectors leave is one narrower vector, or single elements if the count is open. No mask is needed,
        which NEON lacks and AVX2 is slow to store through.
        """
        f, step = self.f, lanes * unroll
        whole = count // step * step
        if not isinstance(whole, int) or whole:
            with f.loop(0, whole, step) as start:
                for offset in range(0, step, lanes):
                    body(start + offset, lanes)
        if isinstance(count, int):
            for start in range(whole, count, lanes):
                body(start, min(lanes, count - start))
            return
        if unroll > 1:
            with f.loop(whole, whole := count // lanes * lanes, lanes) as start:
                body(start, lanes)
        with f.loop(whole, count) as start:
            body(start, 1)

    def lanes_for(self, *formulas: Formula) -> int:
        return self.target.lanes(max(formula.dtype.itemsize for formula in formulas))

    def fail(self, bad: Value, site: ErrorSite, value: Value, extent: Index) -> None:
        """Stop the kernel if any lane is `bad`. The first thread to get here reports."""
        f = self.f
        with f.when(stop := f.any(bad), rarely=True), f.when((self.frame + Frame.SITE).swap_if(0, site.axis + 1)):
            value = f.select(bad, value.to(INT64), lowest(INT64))
            if value.lanes > 1:
                value = f.call(f"llvm.vector.reduce.smax.{mangled(INT64, value.lanes)}", (INT64, 1), value)
            self.frame[Frame.VALUE], self.frame[Frame.EXTENT] = value, extent
        f.finish(1, stop)


class RowEvaluator:
    """A formula at one position of all axes but the last, ready to be computed anywhere along that one."""

    def __init__(self, emitter: Emitter, formula: Formula, position: Sequence[Index]) -> None:
        self.emitter, self.formula = emitter, formula
        self.starts = {load: emitter.offset(position, load.strides[:-1]) for load in formula.loads}

    def compute(self, column: Index, lanes: int, own: Value | None = None) -> Value:
        """Terms that are the same in every lane stay scalars until they meet a vector."""
        emitter, f = self.emitter, self.emitter.f
        values: list[Value] = []
        for term in self.formula.terms:
            match term:
                case Load():
                    value = self._load(term, column, lanes, values)
                case Literal():
                    value = f.constant(term.value, scalar.register_type(term.dtype))
                case EpilogueInput():
                    assert own is not None
                    value = own
                case BoundsCheck():
                    given, extent = values[term.operand], emitter.size(term.extent)
                    value = given.to(INT64)
                    if given.dtype.kind == "i":
                        value = f.select(value < 0, value + extent, value)
                    emitter.fail(~value.within(extent), term.site, given, extent)
                case Apply():
                    value = self._apply(term, [values[number] for number in term.operands])
            values.append(value)
        return f.spread(values[-1], lanes)

    def _apply(self, term: Apply, operands: list[Value]) -> Value:
        if term.function == "cast":
            return scalar.cast(operands[0], term.dtype)
        if term.function == "bitcast":
            return scalar.bitcast(operands[0], self.formula.terms[term.operands[0]].dtype, term.dtype)
        if term.site is not None:
            self.emitter.fail(operands[1].equals(0), term.site, operands[1], -1)
        return scalar.rounded(scalar.compute(term.function, *operands), term.dtype)

    def _load(self, load: Load, column: Index, lanes: int, values: list[Value]) -> Value:
        emitter, f = self.emitter, self.emitter.f
        stride = emitter.size(load.strides[-1])
        start: Any = self.starts[load] + emitter.offset([column], load.strides[-1:])
        scattered: Any = 0
        for number, step in load.indexed:
            if values[number].lanes == 1:
                start = start + values[number] * emitter.size(step)
            else:
                scattered = scattered + values[number] * emitter.size(step)
        if not isinstance(load.source, Address):
            return f.value(start + emitter.size(load.source)) + f.ramp(lanes) * stride + scattered
        pointer = emitter.pointer(load.source) + start
        if isinstance(scattered, Value):
            value = f.vector([pointer[scattered.lane(lane) + lane * stride] for lane in range(lanes)])
        elif load.strides[-1] in (0, 1):
            value = pointer.load(lanes if stride else 1)
        elif load.strides[-1] == -1:
            value = (pointer + (1 - lanes)).load(lanes).pick(range(lanes)[::-1])
        else:
            value = f.vector([pointer[lane * stride] for lane in range(lanes)])
        return scalar.from_memory(value, load.dtype)


class EpilogueWriter:
    """A kernel's store at one position of all axes but the last."""

    def __init__(self, emitter: Emitter, store: Store, position: Sequence[Index]) -> None:
        self.emitter, self.view = emitter, store.view
        self.row = RowEvaluator(emitter, store.epilogue, position)
        self.start = emitter.pointer(store.view.address) + emitter.offset(position, store.view.strides[:-1])

    def write(self, column: Index, lanes: int, own: Value | None = None) -> None:
        value = scalar.to_memory(self.row.compute(column, lanes, own), self.view.dtype)
        stride = self.emitter.size(self.view.strides[-1])
        if self.view.is_contiguous_along(-1):
            self.start[column] = value
        else:
            for lane in range(lanes):
                self.start[(column + lane) * stride] = value.lane(lane)

    def fetch(self, column: Index, count: int) -> None:
        """Ask for the memory that writing these elements will touch, so that it arrives while they are computed."""
        places = [self.start + column] if self.view.strides[-1] == 1 else []
        for load, start in self.row.starts.items():
            is_stream = load.strides[-1] == 1 and any(stride != 0 for stride in load.strides[:-1])
            if isinstance(load.source, Address) and is_stream and not load.indexed:
                places.append(self.emitter.pointer(load.source) + start + column)
        for place in places:
            for offset in range(0, count, CACHE_LINE // place.dtype.itemsize):
                (place + offset).prefetch(locality=2)

    def copy(self, source: Pointer, column: Index, count: Any, unroll: int = 1) -> None:
        """Finish `count` results that lie at `source`, from `column` on."""
        lanes = self.emitter.target.lanes(source.dtype.itemsize)
        unroll = unroll if formula_cost(self.row.formula) < 12 else 1
        self.emitter.each_vector(count, lanes, lambda i, n: self.write(column + i, n, (source + i).load(n)), unroll)


def formula_cost(formula: Formula) -> int:
    """Rough cycles for one vector."""
    total = 1
    for term in formula.terms:
        if isinstance(term, Apply):
            total += scalar.cost(term.function)
        elif isinstance(term, Load):
            total += 1 if term.strides[-1:] in ((), (0,), (1,)) else 8
    return total


def regroup(lengths: Sequence[int], store: Store, *others: Formula) -> tuple[list[Shape], Store, list[Formula]]:
    """Merge axes within each group of `lengths` axes wherever every load allows it. Returns the groups' shapes."""
    formulas = [store.epilogue, Formula.of(store.view), *others]
    strides = [load.strides for formula in formulas for load in formula.loads]
    groups: list[Shape] = []
    merged: list[Shape] = [() for _ in strides]
    start = 0
    for length in lengths:
        part = slice(start, start := start + length)
        shape, parts = coalesced(store.view.shape[part], [each[part] for each in strides])
        groups.append(shape)
        merged = [old + new for old, new in zip(merged, parts, strict=True)]
    whole, remaining = tuple(size for group in groups for size in group), iter(merged)
    epilogue, target, *rest = [formula.with_strides(whole, remaining) for formula in formulas]
    return groups, Store(epilogue, View(store.view.address, whole, target.loads[0].strides)), rest
