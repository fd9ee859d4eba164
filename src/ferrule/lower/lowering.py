"""The walk over a graph that turns cheap ops into formulas and asks a device's rules for the kernels between them."""

from __future__ import annotations

from collections.abc import Callable, Hashable, Iterable, Mapping, Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from ferrule import ops
from ferrule.ir import Array, DType, Node, Output, Shape, Size, TensorType
from ferrule.ir.conditions import at_least
from ferrule.ir.constraints import Constraints
from ferrule.ir.node import ancestors, originating
from ferrule.ir.sizes import hint, known_facts, product, symbols_in
from ferrule.ir.types import INT64, NATIVE_TYPES, is_float, is_integer
from ferrule.lower.factored import Factored, factored
from ferrule.lower.formula import ErrorSite, Formula, Load, apply
from ferrule.lower.markers import Marker, Register
from ferrule.lower.steps import SHORTEST_RUN, Kernel, Pointwise, Step, Store, gathers_across
from ferrule.lower.views import Address, Buffer, View, dense_strides, dense_view, merged_axes, temporary
from ferrule.ops.composite import Composite
from ferrule.ops.layers import Gelu
from ferrule.ops.sources import Iota, ShapeOf, Sizes
from ferrule.ops.state import Append

# A rule emits kernels for a node and returns its result, or None to have a composite decomposed.
LoweringRule = Callable[["Lowering", Node], Formula | None]
# One for control flow or a host call returns all results, with None for each that only Python can hold.
RegionRule = Callable[["Lowering", Node], Sequence[Formula | None]]

# Longer bodies spill registers and compile slowly, and save little more traffic.
MAX_TERMS = 96
# A gather that reads one element in this many touches most cache lines of its source.
GATHERED_SHARE = 8

_FUSIBLE = (
    ops.Elementwise,
    Gelu,
    ops.Cast,
    ops.Bitcast,
    ops.Reshape,
    ops.Transpose,
    ops.Broadcast,
    ops.Slice,
    ops.Gather,
)
_KEEP_FACTORS = (ops.Elementwise, ops.Cast, ops.Reshape, ops.Transpose)


def _stays_factored(value: Output, kept: Factored) -> bool:
    """Whether its one reader can take it so, and it would otherwise be copied."""
    (reader, *others), terms = value.consumers, len(kept.formula.terms)
    if others or not isinstance(reader.node.op, _KEEP_FACTORS) or 0 in reader.node.output().shape or terms > MAX_TERMS:
        return False
    is_repeated = isinstance(reader.node.op, ops.Elementwise) and reader.node.output().shape != value.shape
    return not is_repeated and kept.formula.reshaped(kept.shape) is None


def _shared_values(nodes: Sequence[Node], results: Sequence[Output]) -> set[Output]:
    """The values that more than one kernel reads. Those are stored, and the others are computed where they are used."""
    homes: dict[Output, set[Hashable]] = {}
    for position, value in enumerate(results):
        homes.setdefault(value, set()).add(position)
    for node in reversed(nodes):
        own = homes.get(node.output(), set())
        for index, source in enumerate(node.sources):
            home = (node, index) if not isinstance(node.op, _FUSIBLE) else next(iter(own)) if len(own) == 1 else node
            homes.setdefault(source, set()).add(home)
    return {value for value, readers in homes.items() if len(readers) > 1}


class Lowering:
    """The state of lowering one graph: the steps so far, and a formula for each value.

    A rule reads its operands from `formulas`, asks for the layouts that it needs, and calls `emit`.
    """

    def __init__(
        self, rules: Mapping[type, LoweringRule], region_rules: Mapping[type, RegionRule], device: Any
    ) -> None:
        self.rules, self.region_rules, self.device = rules, region_rules, device
        self.steps: list[Step] = []
        self.formulas: dict[Output, Formula] = {}
        # The model's nodes that a formula stands for, until a step takes them.
        self.unclaimed: dict[Output, tuple[str, ...]] = {}
        self.origins: tuple[str, ...] = ()
        self.factored: dict[Output, Factored] = {}
        self.copies: dict[Hashable, View] = {}
        self.registers: dict[Output, Register] = {}

    def receive(self, value: Output, type: Any) -> Register:
        """Take note that Python gives this value. `type` is its type with sizes as they were before any was unified."""
        address = None
        if isinstance(type, TensorType) and type.dtype in NATIVE_TYPES:
            address = Address(Buffer(value.dtype, product(value.shape), "input"))
            self.formulas[value] = Formula.of(dense_view(address.buffer, value.shape))
        self.registers[value] = register = Register(type, address)
        return register

    def hand_over(self, value: Output) -> Register:
        """A register that holds this value, for Python to read."""
        if value not in self.registers:
            view = self._as_output(self.formulas[value])
            return Register(TensorType(view.dtype, view.shape), view.address)
        return self.registers[value]

    def walk(self, results: Sequence[Output], given: Iterable[Output]) -> list[Any]:
        nodes = ancestors([value.node for value in results], {value.node for value in given})
        shared = _shared_values(nodes, results)
        outer = self.origins
        for node in nodes:
            inherited = [origin for source in node.sources for origin in self.unclaimed.get(source, ())]
            self.origins, steps = tuple(dict.fromkeys([*inherited, *node.origins])), len(self.steps)
            with known_facts().recording(str(node)):
                if (kept := self._in_factors(node)) is None:
                    formulas = self._lower(node)
                elif node.output() in shared or node.output() in results or not _stays_factored(node.output(), kept):
                    formulas = [self.reshaped(kept.formula, kept.shape)]
                else:
                    self.factored[node.output()], self.unclaimed[node.output()] = kept, self.origins
                    continue
            for value, formula in zip(node.outputs, formulas, strict=True):
                if formula is None:
                    continue
                is_reread = value in shared and not (formula.looks_up_rows and hint(formula.shape[-1]) >= SHORTEST_RUN)
                if len(formula.unwidened().terms) > (1 if is_reread else MAX_TERMS):
                    formula = Formula.of(self.stored(formula))
                self.formulas[value] = formula
                # What has been stored on the way is some step's work already.
                pending = self.origins if len(self.steps) == steps else node.origins
                self.unclaimed[value] = pending if len(formula.terms) > 1 else ()
        self.origins = outer + tuple(origin for value in results for origin in self.unclaimed.get(value, ()))[:8]
        return [self.formulas.get(value) for value in results]

    # What rules use

    def emit(self, action: Kernel | Marker) -> None:
        self.steps.append(Step(action, self.origins))

    def write(self, formula: Formula, view: View) -> None:
        """Emit a pointwise step that stores a formula into a view of the same shape."""
        if 0 not in view.shape:
            if gathers_across(Store(formula, view)):
                formula = Formula.of(self.stored(formula))
            self.emit(Pointwise(Store(formula, view)))

    def stored(self, formula: Formula, order: Sequence[int] | None = None, slack: int = 0) -> View:
        """The formula's values in a new buffer, with axes in this memory order or else in its natural one.

        `slack` more elements may be read past its end.
        """
        key = (formula, tuple(formula.natural_order() if order is None else order), slack)
        if key not in self.copies:
            self.copies[key] = dense_view(Buffer(formula.dtype, product(formula.shape) + slack), formula.shape, key[1])
            self.write(formula, self.copies[key])
        return self.copies[key]

    def view(self, formula: Formula, contiguous: int | None = None) -> View:
        """The formula's values in memory, with stride 1 along the axis `contiguous`. It copies only if it must."""
        view = formula.as_view()
        if view is not None and (contiguous is None or view.is_contiguous_along(contiguous)):
            return view
        if contiguous is None:
            return self.stored(formula)
        return self.stored(formula, formula.order_ending_in(contiguous))

    def padded(self, formula: Formula, before: Shape, after: Shape, fill: Any = 0) -> View:
        """A row-major copy with a border."""
        key = (formula, before, after, fill)
        if key not in self.copies:
            shape = tuple(low + size + high for low, size, high in zip(before, formula.shape, after, strict=True))
            inner = self.copies[key] = temporary(formula.dtype, shape)
            for axis, size in enumerate(formula.shape):
                for start, count in ((0, before[axis]), (before[axis] + size, after[axis])):
                    border = inner.narrowed(axis, start, count)
                    self.write(Formula.filled(border.shape, fill, border.dtype), border)
                inner = inner.narrowed(axis, before[axis], size)
            self.write(formula, inner)
        return self.copies[key]

    def reshaped(self, formula: Formula, shape: Shape) -> Formula:
        """The formula in another shape. It copies only if strides cannot express that shape."""
        if (result := formula.reshaped(shape)) is not None:
            return result
        # The copy stays as near to the present layout as it can: axes that must become one move together.
        natural, runs = formula.natural_order(), merged_axes(formula.shape, shape)
        runs.sort(key=lambda run: max((natural.index(axis) for axis in run if formula.shape[axis] != 1), default=-1))
        for order in (natural, [axis for run in runs for axis in run]):
            if temporary(formula.dtype, formula.shape, order).reshaped(shape):
                view = self.stored(formula, order).reshaped(shape)
                assert view is not None
                return Formula.of(view)
        return Formula.of(dense_view(self.stored(formula, range(len(formula.shape))).address.buffer, shape))

    def broadcast(self, formula: Formula, shape: Shape) -> Formula:
        return self._ready_to_repeat(formula, shape).broadcast(shape)

    def _ready_to_repeat(self, formula: Formula, shape: Shape) -> Formula:
        """Stored, if `shape` has more elements and each would otherwise be computed several times."""
        grows = formula.computes and shape != formula.shape and hint(product(shape) - product(formula.shape)) > 0
        return Formula.of(self.stored(formula)) if grows else formula

    def _ready_to_gather(self, formula: Formula, axes: range, shape: Shape) -> Formula:
        """If much of it is read in whole rows that lie across memory, a transposed copy lets vectors load them."""
        is_in_rows = axes.stop < len(formula.shape) and hint(shape[-1]) >= SHORTEST_RUN
        if is_in_rows and GATHERED_SHARE * hint(product(shape)) >= hint(product(formula.shape)):
            fastest = [axis for axis in formula.natural_order() if formula.shape[axis] != 1][-1]
            if fastest in axes and self.constant_array(formula) is None:
                return Formula.of(self.stored(formula, range(len(formula.shape))))
        return self._ready_to_repeat(formula, shape)

    def constant_array(self, formula: Formula) -> Array | None:
        """The elements of a formula that only reads a constant. Float16 and bfloat16 ones are not widened."""
        view = formula.unwidened().as_view()
        if view is None or (array := view.address.buffer.array) is None:
            return None
        sizes = (view.address.offset, *view.shape, *view.strides)
        if not all(isinstance(size, int) for size in sizes):
            return None
        if view.address.offset == 0 and (view.shape, view.strides) == (array.shape, _element_strides(array)):
            return array
        # A buffer's address is that of its array's first element, so the same arithmetic holds in NumPy.
        start = np.lib.stride_tricks.as_strided(array, (2,), (hint(view.address.offset) * array.itemsize,))[1:]
        strides = [hint(stride) * array.itemsize for stride in view.strides]
        return np.lib.stride_tricks.as_strided(start, [hint(size) for size in view.shape], strides, writeable=False)

    def _as_output(self, formula: Formula) -> View:
        view = formula.as_view()
        if view is not None and (buffer := view.address.buffer).kind == "temporary":
            is_whole = view == dense_view(buffer, view.shape) and buffer.count == product(view.shape)
            if is_whole and symbols_in(view.shape) <= symbols_in([buffer.count]):
                buffer.kind = "output"
                return view
        view = dense_view(Buffer(formula.dtype, product(formula.shape), "output"), formula.shape)
        self.write(formula, view)
        return view

    # One node

    def _in_factors(self, node: Node) -> Factored | None:
        """The node's result, if it is a reshape that would copy, or has an input that is still in factors.

        Otherwise its inputs all have formulas afterwards.
        """
        op, waiting = node.op, [source for source in node.sources if source in self.factored]
        if not isinstance(op, _KEEP_FACTORS) or not (waiting or isinstance(op, ops.Reshape)):
            return None
        shape, kept = node.output().shape, self.factored[waiting[0]] if waiting else None
        if isinstance(op, ops.Reshape):
            formula = kept.formula if kept else self.formulas[node.sources[0]]
            kept = factored(formula, shape) if 0 not in shape and (kept or not formula.reshaped(shape)) else None
        elif kept and isinstance(op, ops.Transpose):
            kept = kept.transposed(op.order)
        elif kept:
            operands = [self._like(source, kept) for source in node.sources]
            kept = replace(kept, formula=self._elementwise(node, operands))
        if kept is None and waiting:
            self._join_factors(waiting[0])
        return kept

    def _like(self, value: Output, like: Factored) -> Formula:
        """A value that broadcasts to `like`, in the same factors."""
        if value in self.factored and (same := self.factored[value].formula.reshaped(like.formula.shape)):
            return same
        self._join_factors(value)
        return self.reshaped(self.broadcast(self.formulas[value], like.shape), like.formula.shape)

    def _join_factors(self, value: Output) -> None:
        if (kept := self.factored.pop(value, None)) is not None:
            self.formulas[value] = self.reshaped(kept.formula, kept.shape)

    def _elementwise(self, node: Node, operands: Sequence[Formula]) -> Formula:
        op, dtype = node.op, node.output().dtype
        if not isinstance(op, ops.Elementwise):
            return apply("cast" if isinstance(op, ops.Cast) else "bitcast", dtype, operands)
        divides = op.function in ("divide", "remainder", "modulo") and is_integer(dtype)
        return apply(op.function, dtype, operands, ErrorSite(str(node)) if divides else None)

    def _lower(self, node: Node) -> Sequence[Formula | None]:
        op, value = node.op, node.output()
        if type(op) in self.region_rules:
            return self.region_rules[type(op)](self, node)
        if 0 in value.shape:
            return [Formula.filled(value.shape, 0, value.dtype)]
        rule = self.rules.get(type(op))
        result = rule(self, node) if rule else self._describe(node, value.shape, value.dtype)
        if result is None:
            assert isinstance(op, Composite), f"no rule for {node}"
            with originating(node.origins):
                return self.walk([op.decompose(*node.sources)], node.sources)
        return [result]

    def _describe(self, node: Node, shape: Shape, dtype: DType) -> Formula | None:
        op, inputs = node.op, [self.formulas[source] for source in node.sources]
        match op:
            case ops.Constant():
                return constant_formula(op.value)
            case Iota():
                return Formula(shape, (Load(0, dense_strides(shape)),))
            case Sizes() | ShapeOf():
                return self._sizes(op.values if isinstance(op, Sizes) else inputs[0].shape, shape)
            case ops.Elementwise() | ops.Cast() | ops.Bitcast():
                return self._elementwise(node, [self.broadcast(formula, shape) for formula in inputs])
            case ops.Reshape():
                return self.reshaped(inputs[0], shape)
            case ops.Transpose():
                return inputs[0].transposed(op.order)
            case ops.Broadcast():
                return self.broadcast(inputs[0], shape)
            case ops.Slice():
                return inputs[0].sliced(op.axis, op.start, op.count, op.step)
            case ops.Gather() if (repeated := self._repeated(inputs, op.axis, shape)) is not None:
                return repeated
            case ops.Gather():
                selection = shape[op.axis : len(shape) - (len(inputs[0].shape) - op.axis - len(inputs) + 1)]
                if 0 in inputs[0].shape[op.axis : op.axis + len(inputs) - 1]:
                    inputs[0] = Formula.filled(inputs[0].shape, 0, dtype)  # Every index fails, and nothing is read.
                indices = [self.broadcast(self._ready_to_repeat(index, shape), selection) for index in inputs[1:]]
                source = self._ready_to_gather(inputs[0], range(op.axis, op.axis + len(indices)), shape)
                return source.gathered(op.axis, indices, shape, str(node))
            case ops.Concat():
                return self._concat(inputs, op.axis, shape)
        return None

    def _repeated(self, inputs: Sequence[Formula], axis: int, shape: Shape) -> Formula | None:
        """A gather that repeats each element of the fastest axis is a copy, which shuffles whole vectors."""
        (source, index, *others), size = inputs, inputs[0].shape[axis]
        places = None if others or source.natural_order()[-1] != axis else self.constant_array(index)
        if places is None or not isinstance(size, int) or not 0 < size < places.size or places.ndim != 1:
            return None
        if not np.array_equal(places, np.arange(size).repeat(count := places.size // size)):
            return None
        single = Formula.of(self.view(source)).split(axis, size, 1)
        return self.reshaped(single.broadcast((*shape[:axis], size, count, *shape[axis + 1 :])), shape)

    def _sizes(self, values: Shape, shape: Shape) -> Formula:
        if len(values) == 1:
            return Formula(shape, (Load(values[0], (0,) * len(shape)),))
        view = temporary(INT64, (len(values),))
        for position, size in enumerate(values):
            self.write(Formula((1,), (Load(size, (0,)),)), view.narrowed(0, position, 1))
        return Formula.of(dense_view(view.address.buffer, shape))

    def _concat(self, parts: Sequence[Formula], axis: int, shape: Shape) -> Formula:
        largest = max(parts, key=lambda part: (bool(part.loads), hint(part.shape[axis])))
        view = temporary(parts[0].dtype, shape, largest.natural_order())
        start: Size = 0
        for part in parts:
            target = view.narrowed(axis, start, part.shape[axis])
            self.write(Formula(target.shape, part.terms), target)
            start += part.shape[axis]
        return Formula.of(view)


def lower_append(lowering: Lowering, node: Node) -> Formula | None:
    """Write new entries in place into the spare room of an input buffer, such as a KV cache."""
    op, shape = node.op, node.output().shape
    assert isinstance(op, Append)
    buffer, new = (lowering.formulas[source] for source in node.sources)
    view = buffer.as_view()
    if view is None or view.address.buffer.kind != "input":
        return None
    facts = known_facts()
    assert isinstance(facts, Constraints)
    facts.record(at_least(view.shape[op.axis], shape[op.axis]), "room", ("its buffer needs room for ", shape[op.axis]))
    target = view.narrowed(op.axis, op.length, new.shape[op.axis])
    lowering.write(Formula(target.shape, new.terms), target)
    return Formula(shape, Formula.of(view.narrowed(op.axis, 0, shape[op.axis])).terms)


def _element_strides(array: Array) -> Shape:
    return tuple(
        0 if size == 1 else step // array.itemsize for size, step in zip(array.shape, array.strides, strict=True)
    )


def constant_view(array: Array) -> View:
    if not array.flags.aligned or any(step % array.itemsize for step in array.strides):
        array = array.copy()
    return View(Address(Buffer(array.dtype, array.size, "constant", array)), array.shape, _element_strides(array))


def constant_formula(array: Array) -> Formula:
    if array.size == 1 and _is_plain(array):
        return Formula.filled(array.shape, array.ravel()[0], array.dtype)
    return Formula.of(constant_view(array))


def _is_plain(number: Array) -> bool:
    """Whether to write a number into the code. A learnt one is loaded, so that layers can share a kernel."""
    with np.errstate(all="ignore"):
        return not is_float(number.dtype) or bool(number.astype(np.float32).view(np.uint32) & 0xFFFF == 0)
