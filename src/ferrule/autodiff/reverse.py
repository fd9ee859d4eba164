"""The walk from results back to what they depend on, which asks each node for its part of the chain rule."""

from __future__ import annotations

from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass

from ferrule import ops
from ferrule.autodiff import control, recurrence
from ferrule.autodiff.elementwise import STEPS
from ferrule.autodiff.linear import SelfAdjoint
from ferrule.autodiff.regions import require_repeatable, stand_for, stored_in_regions, with_stored_as_inputs
from ferrule.autodiff.rules import RULES
from ferrule.autodiff.values import Piece, filled_like, may_be_float, shaped_like, total
from ferrule.errors import UnsupportedError
from ferrule.ir import Node, Op, OpaqueType, Output, Parameter, Undecided
from ferrule.ir.node import ancestors, originating
from ferrule.ir.types import BOOL, is_float
from ferrule.ops.composite import Composite
from ferrule.ops.derivatives import StopGradient
from ferrule.ops.opaque import Deferred, Host, If, Loop
from ferrule.ops.recurrence import Recurrence


def pull_back(ys: Sequence[Output], seeds: Sequence[Output], xs: Sequence[Output]) -> list[Output]:
    """For each of `xs`, the gradient of the sum of all `y * seed`."""
    return _pull_back(ys, seeds, xs, ())


def _pull_back(
    ys: Sequence[Output], seeds: Sequence[Output], xs: Sequence[Output], outside: Collection[Node]
) -> list[Output]:
    order = ancestors([y.node for y in ys], outside)
    stored = stand_for(xs, order)
    # A region has its own nodes for the constants that it uses, so those count as further inputs.
    reads = {node: [*node.sources, *stored_in_regions(node.op, stored)] for node in order}
    varying, coded = _varying(reads, xs)
    parts: dict[Output, list[Output | Piece]] = {}
    for y, seed in zip(ys, seeds, strict=True):
        if y in varying:
            parts.setdefault(y, []).append(seed)

    def gradient(value: Output) -> Output:
        parts[value] = [result := total(parts[value], value)]
        return result

    for node in reversed(order):
        if _is_flat(node.op) or not any(value in parts for value in node.outputs):
            continue
        inputs = reads[node]
        _refuse_codes(node, coded)
        wanted = [i for i, value in enumerate(inputs) if value in varying and node.op.is_relevant_to_values(i)]
        if not wanted:
            continue
        with originating(f"gradient of {origin}" for origin in node.origins):
            given = {value.index: gradient(value) for value in node.outputs if value in parts}
            if len(inputs) > len(node.sources):
                node = with_stored_as_inputs(node, stored)
            for index, part in zip(wanted, _through(node, given, wanted), strict=True):
                parts.setdefault(inputs[index], []).append(part)
    return [gradient(x) if x in parts else filled_like(x) for x in xs]


def _is_flat(op: Op) -> bool:
    if isinstance(op, Deferred):
        return op.label == StopGradient().name
    return isinstance(op, StopGradient) or (isinstance(op, ops.Elementwise) and op.function in STEPS)


def _varying(reads: Mapping[Node, list[Output]], xs: Sequence[Output]) -> tuple[set[Output], dict[Output, Node]]:
    """The real values that change with `xs`; and the integers that encode such values, each with its encoder."""
    varying, coded = set(xs), dict[Output, Node]()
    for node, inputs in reads.items():
        if _is_flat(node.op):
            continue
        inputs = [value for index, value in enumerate(inputs) if node.op.is_relevant_to_values(index)]
        encoder = next((coded[value] for value in inputs if value in coded), None)
        if encoder is None and varying.isdisjoint(inputs):
            continue
        encodes = isinstance(node.op, ops.Bitcast) or "Quantize" in node.op.name  # By name, since it may be deferred.
        for value in node.outputs:
            dtype = value.type.dtype
            if dtype is None or is_float(dtype):
                varying.add(value)
            if encodes or (encoder is not None and value not in varying and dtype != BOOL):
                coded[value] = encoder or node
    return varying, coded


def _refuse_codes(node: Node, coded: Mapping[Output, Node]) -> None:
    for value in node.sources:
        if value in coded:
            raise _no_gradient(coded[value])


def _no_gradient(node: Node) -> UnsupportedError:
    return UnsupportedError(
        f"{node} has no gradient, but lies between the result and a value that is differentiated; "
        "put ferrule.autodiff.stop_gradient after it, or differentiate only values that come later"
    )


def _through(node: Node, given: Mapping[int, Output], wanted: Sequence[int]) -> Sequence[Output | Piece]:
    """The gradients of the `wanted` inputs, `given` those of some results."""
    op = node.op
    if not all(may_be_float(node.sources[index]) for index in wanted):
        raise _no_gradient(node)
    if not isinstance(op, Deferred):
        try:
            return _by_rule(node, given, wanted)
        except Undecided:
            pass
    elif not set(op.deciding).isdisjoint(i for i in wanted if node.sources[i].type.dtype is not None):
        raise _no_gradient(node)
    if op.symbols:  # They would go stale inside a deferred node.
        raise UnsupportedError(f"the gradient of {node} depends on sizes that are open; give the inputs fixed sizes")
    types = tuple(node.sources[index].type for index in wanted)
    later = _Later(op, tuple(given), tuple(wanted))
    deferred = Deferred(types, f"Gradient of {op.name}", later, getattr(op, "deciding", ()))
    return Node(deferred, [*node.sources, *given.values()]).outputs


def _by_rule(node: Node, given: Mapping[int, Output], wanted: Sequence[int]) -> Sequence[Output | Piece]:
    op = node.op
    learns_mask = isinstance(op, ops.Attention) and 3 in wanted
    if (rule := RULES.get(type(op))) and not learns_mask:
        return [rule(op, index, given[0], node.output(), *node.sources) for index in wanted]
    if isinstance(op, Host) and isinstance(op.function, SelfAdjoint):
        return [op(given[0])]
    if isinstance(op, Recurrence):
        return recurrence.through_recurrence(pull_back, node, given, wanted)
    if isinstance(op, If):
        return control.through_if(pull_back, node, given, wanted)
    if isinstance(op, Loop):
        return control.through_loop(pull_back, node, given, wanted)
    if isinstance(op, Composite):
        return _Later(op, tuple(given), tuple(wanted))(*node.sources, *given.values())
    raise _no_gradient(node)


@dataclass(frozen=True)
class _Later:
    """From an op's inputs and the gradients of its `given` results to those of its `wanted` inputs.

    It builds the op's expansion once more. The compiler merges that with the first one.
    """

    op: Op
    given: tuple[int, ...]
    wanted: tuple[int, ...]

    def __call__(self, *arguments: Output) -> list[Output]:
        op, real, seeds = self.op, arguments[: -len(self.given)], arguments[-len(self.given) :]
        if not isinstance(op, Deferred) and any(isinstance(value.type, OpaqueType) for value in arguments):
            raise Undecided("a gradient needs tensors of known rank")
        # Stand-ins keep apart two inputs that are one value, and keep a constant from being folded away.
        stand_ins = {i: Parameter("", real[i].type)() for i in self.wanted if may_be_float(real[i])}
        inputs = [stand_ins.get(index, value) for index, value in enumerate(real)]
        if isinstance(op, Composite):
            results: Sequence[Output] = [op.decompose(*inputs)]
        else:
            results = op.expand(*inputs) if isinstance(op, Deferred) else Node(op, inputs).outputs
        ys = [results[index] for index in self.given]
        outside = {value.node for value in arguments}
        outside |= {node for value in arguments for size in value.node.defined_symbols() for node in size.definers}
        require_repeatable(ancestors([y.node for y in ys], outside))
        found = _pull_back(ys, list(map(shaped_like, seeds, ys)), list(stand_ins.values()), outside)
        for index, stand_in in stand_ins.items():
            for reader in stand_in.consumers:
                reader.node.connect(reader.index, real[index])
        by_index = dict(zip(stand_ins, found, strict=True))
        return [by_index[index] if index in by_index else filled_like(real[index]) for index in self.wanted]
