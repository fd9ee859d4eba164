"""Code for formulas: evaluating one on vectors, and running a kernel's results through its epilogue."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from typing import Any

from ferrule.codegen import scalar
from ferrule.codegen.emitter import Emitter
from ferrule.ir.sizes import Size, bounds
from ferrule.ir.types import INT64, register_type
from ferrule.llvm.builder import Index, Pointer, Value
from ferrule.lower.formula import Apply, BoundsCheck, EpilogueInput, Formula, Literal, Load
from ferrule.lower.steps import Store
from ferrule.lower.views import Address

CACHE_LINE = 64


class RowEvaluator:
    """Emits code that evaluates a formula along one row, which is the last axis at a fixed position of the others."""

    def __init__(self, emitter: Emitter, formula: Formula, position: Sequence[Index]) -> None:
        self.emitter, self.formula = emitter, formula
        self.starts = {load: emitter.offset(position, load.strides[:-1]) for load in formula.loads}
        self.hoisted: dict[int, Value] = {}

    def compute(self, column: Index, lanes: int, computed: Value | None = None) -> Value:
        """The values of `lanes` elements from `column` on. In an epilogue, `computed` is the kernel's result for them.

        Terms that are the same in every lane stay scalars until they meet a vector.
        """
        values = self._terms(range(len(self.formula.terms)), column, lanes, computed)
        return self.emitter.builder.spread(values[len(self.formula.terms) - 1], lanes)

    def hoist(self) -> None:
        """Compute here, once, the terms that are the same all along the row. LLVM would not move their loads."""
        steady: list[int] = []
        for number, term in enumerate(self.formula.terms):
            match term:
                case Load(_, strides, indexed) if strides[-1] == 0:
                    needs = [index for index, _ in indexed]
                case Apply() | BoundsCheck():
                    needs = list(term.operands) if isinstance(term, Apply) else [term.operand]
                case _:
                    needs = [] if isinstance(term, Literal) else [number]
            steady += [number] * set(needs).issubset(steady)
        self.hoisted = self._terms(steady, 0, 1, None)

    def _terms(self, numbers: Iterable[int], column: Index, lanes: int, computed: Value | None) -> dict[int, Value]:
        emitter, builder, values = self.emitter, self.emitter.builder, dict(self.hoisted)
        for number in (number for number in numbers if number not in values):
            match term := self.formula.terms[number]:
                case Load():
                    value = self._load(term, column, lanes, values)
                case Literal():
                    value = builder.constant(term.value, register_type(term.dtype))
                case EpilogueInput():
                    assert computed is not None
                    value = computed
                case BoundsCheck():
                    given, extent = values[term.operand], emitter.size(term.extent)
                    value = given.to(INT64)
                    if given.dtype.kind == "i":
                        value = builder.select(value < 0, value + extent, value)
                    emitter.fail(~value.within(extent), term.site, given, extent)
                case Apply():
                    value = self._apply(term, [values[operand] for operand in term.operands])
            values[number] = value
        return values

    def _apply(self, term: Apply, operands: list[Value]) -> Value:
        if term.function == "cast":
            return scalar.cast(operands[0], term.dtype)
        if term.function == "bitcast":
            return scalar.bitcast(operands[0], self.formula.terms[term.operands[0]].dtype, term.dtype)
        if term.site is not None:
            self.emitter.fail(operands[1].equals(0), term.site, operands[1], -1)
        return scalar.rounded(scalar.compute(term.function, *operands), term.dtype)

    def _load(self, load: Load, column: Index, lanes: int, values: dict[int, Value]) -> Value:
        emitter, builder = self.emitter, self.emitter.builder
        stride = emitter.size(load.strides[-1])
        start: Any = self.starts[load] + emitter.offset([column], load.strides[-1:])
        scattered: Any = 0
        for number, step in load.indexed:
            if values[number].lanes == 1:
                start = start + values[number] * emitter.size(step)
            else:
                scattered = scattered + values[number] * emitter.size(step)
        if not isinstance(load.source, Address):
            return builder.value(start + emitter.size(load.source)) + builder.ramp(lanes) * stride + scattered
        pointer = emitter.pointer(load.source) + start
        if isinstance(scattered, Value):
            value = builder.vector([pointer[scattered.lane(lane) + lane * stride] for lane in range(lanes)])
        elif load.strides[-1] in (0, 1):
            value = pointer.load(lanes if stride else 1)
        elif load.strides[-1] == 2 and lanes > 2:  # The second load overlaps the first, so as not to pass the end.
            picked = [2 * lane + (2 * lane >= lanes) for lane in range(lanes)]
            value = pointer.load(lanes).pick(picked, (pointer + (lanes - 1)).load(lanes))
        elif load.strides[-1] == -1:
            value = (pointer + (1 - lanes)).load(lanes).pick(range(lanes)[::-1])
        elif lanes > 1 and _is_zero_or_one(load.strides[-1]):
            loaded = builder.variable(builder.spread(pointer.load(), lanes))
            with builder.when(stride.differs(0)):
                loaded.value = pointer.load(lanes)
            value = loaded.value
        else:
            value = builder.vector([pointer[lane * stride] for lane in range(lanes)])
        return scalar.from_memory(value, load.dtype)


class EpilogueWriter:
    """Emits code that passes one row of a kernel's results through its epilogue and stores them."""

    def __init__(self, emitter: Emitter, store: Store, position: Sequence[Index]) -> None:
        self.emitter, self.view = emitter, store.view
        self.row = RowEvaluator(emitter, store.epilogue, position)
        self.start = emitter.pointer(store.view.address) + emitter.offset(position, store.view.strides[:-1])

    def write(self, column: Index, lanes: int, computed: Value | None = None) -> None:
        value = scalar.to_memory(self.row.compute(column, lanes, computed), self.view.dtype)
        stride = self.emitter.size(self.view.strides[-1])
        if self.view.is_contiguous_along(-1):
            self.start[column] = value
        else:
            for lane in range(lanes):
                self.start[(column + lane) * stride] = value.lane(lane)

    def fetch(self, column: Index, count: int) -> None:
        """Prefetch what writing these elements will touch, so that it arrives while they are computed."""
        places = [self.start + column] if self.view.strides[-1] == 1 else []
        for load, start in self.row.starts.items():
            is_stream = load.strides[-1] == 1 and any(stride != 0 for stride in load.strides[:-1])
            if isinstance(load.source, Address) and is_stream and not load.indexed:
                places.append(self.emitter.pointer(load.source) + start + column)
        for place in places:
            for offset in range(0, count, CACHE_LINE // place.dtype.itemsize):
                (place + offset).prefetch(locality=2)

    def copy(self, source: Pointer, column: Index, count: Any, unroll: int = 1) -> None:
        """Write `count` results that lie in memory at `source`, from `column` on."""
        lanes = self.emitter.target.lanes(source.dtype.itemsize)
        self.row.hoist()
        unroll = unroll if formula_cost(self.row.formula) < 12 else 1
        self.emitter.each_vector(count, lanes, lambda i, n: self.write(column + i, n, (source + i).load(n)), unroll)


def _is_zero_or_one(stride: Size) -> bool:
    """As that of a contiguous axis is, if it is broadcast in some runs only."""
    low, high = bounds(stride)
    return low >= 0 and high <= 1


def formula_cost(formula: Formula) -> int:
    """Rough cycles for one vector."""
    total = 1
    for term in formula.terms:
        if isinstance(term, Apply):
            total += scalar.cost(term.function)
        elif isinstance(term, Load):
            total += 1 if term.strides[-1:] in ((), (0,), (1,)) else 8
    return total
