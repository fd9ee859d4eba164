"""Rebuilding nodes for known input types, which resolves every deferred op and branch that those types decide."""

from __future__ import annotations

from collections.abc import Collection, Iterable, Sequence

from ferrule.backends.device import Device
from ferrule.backends.reference.interpreter import check_promise
from ferrule.errors import FerruleError, LimitError
from ferrule.ir import Graph, Node, OpaqueType, Output, Parameter, Result, TensorType, Undecided
from ferrule.ir.graph import bind_symbols
from ferrule.ir.node import ancestors, originating
from ferrule.ir.sizes import Call, Size, Symbol, product
from ferrule.ir.types import is_float
from ferrule.ops.known import UnknownValue, from_elements, is_settled, is_small, known, known_array, settle
from ferrule.ops.opaque import Deferred, If
from ferrule.ops.sources import Constant, ShapeOf

# An input this small is taken for a setting (a length, a rate, some axes) when a shape is computed from it.
SETTING_ELEMENTS = 8
MAX_DEPTH = 100


class NeedsInputValues(Exception):
    """Specialising can go further if it starts again with the elements of these inputs known."""

    def __init__(self, inputs: Iterable[Output]) -> None:
        self.inputs = set(inputs)


def is_given(value: Output) -> bool:
    return isinstance(value.op, Parameter) or is_settled(value)


class Specializer:
    """Maps old values to new ones, and old symbols to new sizes."""

    def __init__(self, device: Device, values: dict[Output, Output], sizes: dict[Symbol, Size], depth: int = 0) -> None:
        if depth > MAX_DEPTH:
            raise LimitError(f"branches and functions are nested more than {MAX_DEPTH} deep")
        self.device, self.values, self.sizes, self.depth = device, values, sizes, depth
        self.memo: dict[Call, Size] = {}

    def rebuild(self, nodes: Iterable[Node]) -> None:
        for node in nodes:
            if isinstance(node.op, Parameter | Result):
                continue
            sources = [self.values[source] for source in node.sources]
            try:
                with originating(node.origins):
                    results = self._rebuilt(node, sources)
                    for old, new in zip(node.outputs, results, strict=True):
                        self.values[old] = self._keep_promise(old, new) if node.op.opaque else new
            except FerruleError as error:
                if not node.origins or node.origins[0] in str(error):
                    raise
                raise type(error)(f"{node}: {error}") from None

    def _rebuilt(self, node: Node, sources: list[Output]) -> Sequence[Output]:
        op = node.op.with_sizes(self.sizes, self.memo)
        try:
            if isinstance(op, Deferred):
                return self._revisit(op.expand(*sources), sources)
            if isinstance(op, If) and (condition := known_array(sources[0])).size == 1:
                return self._inline(op.regions[0 if condition.item() else 1], sources[1:])
        except UnknownValue as error:
            _ask_for_inputs(error.value, insist=isinstance(op, Deferred) and all(map(is_given, sources)))
        except Undecided:
            pass
        new = Node(op, sources)
        new.rt_info = node.rt_info.copy()
        return [self._folded(output) for output in new.outputs]

    def _folded(self, value: Output) -> Output:
        node = value.node
        if isinstance(node.op, ShapeOf):
            return settle(value)
        if not node.sources:
            return value
        if not self.device.supports(node):  # Better worked out now than on the host in every run.
            sources = node.sources
            if all(isinstance(source.op, Constant) or _is_constant(source) for source in sources):
                elements = known(value)
                return value if elements is None else from_elements(elements, value)
        return settle(value) if all(map(is_settled, node.sources)) else value

    def _revisit(self, results: Sequence[Output], sources: Collection[Output]) -> list[Output]:
        """What an expansion built may itself be foldable, or hold branches and deferred ops."""
        boundary = {source.node for source in sources}
        boundary |= {node for size in _sizes_of(sources) for node in size.definers}
        values = {output: output for node in boundary for output in node.outputs}
        inner = Specializer(self.device, values, {}, self.depth + 1)
        inner.rebuild(ancestors([result.node for result in results], boundary))
        return [inner.values[result] for result in results]

    def _inline(self, region: Graph, arguments: Sequence[Output]) -> list[Output]:
        inner = Specializer(self.device, {}, {}, self.depth + 1)
        for parameter, argument in zip(region.inputs.values(), arguments, strict=True):
            inner.values[parameter] = inner._keep_promise(parameter, argument)
        inner.rebuild(region.nodes())
        return [inner.values[value] for value in region.output_values]

    def _keep_promise(self, old: Output, new: Output) -> Output:
        """`new`, with at least as much known of its type as the nodes that read `old` were built on."""
        if isinstance(old.type, TensorType) and isinstance(new.type, OpaqueType):
            new = Deferred((old.type,), "Identity", _once_ranked)(new)
        check_promise(old.node, old.type, new.type)
        bind_symbols(old.type, new.type, self.sizes)
        return new


def _once_ranked(value: Output) -> list[Output]:
    if isinstance(value.type, OpaqueType):
        raise Undecided("a tensor is expected")
    return [value]


def _sizes_of(values: Iterable[Output]) -> set[Symbol]:
    return {symbol for value in values for symbol in value.node.defined_symbols() | value.op.symbols}


def _is_constant(value: Output) -> bool:
    stack = [value.node]
    for _ in range(SETTING_ELEMENTS * 16):
        if not stack:
            return True
        node = stack.pop()
        if node.op.opaque or not node.op.pure or node.op.symbols:
            return False
        stack += [source.node for source in node.sources]
    return False


def _ask_for_inputs(value: Output, insist: bool) -> None:
    """Raise `NeedsInputValues` if `value` follows from settings alone, or if there is no later chance (`insist`)."""
    inputs, seen, stack = [], {value}, [value]
    while stack:
        current = stack.pop()
        if is_settled(current) or isinstance(current.op, ShapeOf):
            continue
        if current.op.opaque or not isinstance(current.type, TensorType):
            return
        if isinstance(current.op, Parameter):
            inputs.append(current)
        if not insist:
            if not is_small(current) or is_float(current.dtype):
                return
            if isinstance(current.op, Parameter) and (current.rank > 1 or product(current.shape) > SETTING_ELEMENTS):
                return
        stack += [source for source in current.node.sources if source not in seen]
        seen.update(current.node.sources)
    if inputs:
        raise NeedsInputValues(inputs)
