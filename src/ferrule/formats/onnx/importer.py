"""From records to nodes: each ONNX node is built by its entry, by a function's body, or later."""

from __future__ import annotations

import dataclasses
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from ferrule.errors import FerruleError, LimitError, ModelError, RunError, ShapeError
from ferrule.formats.onnx.records import FunctionRecord, Functions, GraphRecord, NodeRecord, Reference
from ferrule.formats.onnx.registry import find_entry
from ferrule.formats.onnx.result_types import promised_type
from ferrule.formats.onnx.schemas import function_body
from ferrule.formats.onnx.size_memo import SizeMemo
from ferrule.ir import Node, Op, OpaqueType, Output, Parameter, Undecided
from ferrule.ir.node import originating
from ferrule.ir.types import is_float, renew_symbols
from ferrule.ops.known import UnknownValue, is_settled, settle
from ferrule.ops.opaque import Deferred
from ferrule.ops.sources import Constant

Scope = dict[str, Output | None]


@dataclass(frozen=True)
class Context:
    opsets: Mapping[str, int]
    functions: Functions
    # The labels of the calls and control-flow nodes that enclose what is being built, as the end of a label.
    within: str = ""
    # How many regions enclose it. A region may never run, so a fault in one is put off until it does.
    regions: int = 0


@dataclass(frozen=True)
class Body:
    """What an entry gets for a graph attribute. All bodies of one node capture the same values."""

    graph: GraphRecord
    captured: Mapping[str, Output | None]
    context: Context

    def __call__(self, *arguments: Output) -> list[Output]:
        """Build the graph's nodes here."""
        names = [name for name, _ in self.graph.inputs]
        if len(names) != len(arguments):
            names = [name for name in names if name not in self.graph.initializers]
        if len(names) != len(arguments):
            raise ModelError(f'its graph "{self.graph.name}" takes {len(names)} inputs, but is given {len(arguments)}')
        scope = {**self.captured, **constants(self.graph), **dict(zip(names, arguments, strict=True))}
        return build_nodes(self.graph, scope, self.context)

    @property
    def variables(self) -> list[Output]:
        """The captured values that a region must be given. Constants are built again inside it."""
        return [value for value in self.captured.values() if value is not None and not isinstance(value.op, Constant)]

    def detached(self) -> Body:
        """The body for a region of its own, whose `variables` are new parameters."""
        captured = dict(self.captured)
        for name, value in captured.items():
            if value is not None and isinstance(value.op, Constant):
                captured[name] = value.op().named(name)
            elif value is not None:
                captured[name] = Parameter(f"outer {name}", renew_symbols(value.type))()
        return Body(self.graph, captured, dataclasses.replace(self.context, regions=self.context.regions + 1))


@dataclass(frozen=True, eq=False)
class Application:
    """One ONNX node as a function of graph values. `present` marks the inputs and captures that are given."""

    node: NodeRecord
    context: Context
    present: tuple[bool, ...]

    @property
    def label(self) -> str:
        return self.node.label + self.context.within

    def __call__(self, *given: Output) -> list[Output]:
        values: list[Output | None] = [*given]
        if len(given) != len(self.present):
            remaining = iter(given)
            values = [next(remaining) if present else None for present in self.present]
        try:
            results = self._build(values)
        except Undecided:
            raise
        except FerruleError as error:
            raise (error if self.label in str(error) else type(error)(f"{self.label}: {error}")) from None
        except MemoryError as error:
            raise LimitError(f"{self.label} needs more memory than there is: {error}") from None
        except Exception as error:  # Entries trust ONNX's schema, and a damaged file does not keep to it.
            found = ", ".join("nothing" if value is None else str(value.type) for value in values)
            raise ModelError(
                f"{self.label} cannot be built from its attributes and its inputs ({found}): {error}; "
                "check the model with onnx.checker"
            ) from error
        count = len(self.node.outputs)
        if len(results) < count:
            raise ModelError(f"{self.label} has {count} outputs, but the op gives {len(results)}")
        if not all(map(is_settled, given)):
            return results[:count]
        # Folding what follows a weight would cut it off from its readers, and so from its gradient.
        has_weight = any(map(_is_weight, given))
        return [value if has_weight and _is_real(value) else _settled(value) for value in results[:count]]

    def _build(self, values: list[Output | None]) -> list[Output]:
        node, context = self.node, self.context
        inputs = values[: len(node.inputs)]
        captured = dict(zip(node.captures, values[len(inputs) :], strict=True)) if node.captures else {}
        if function := context.functions.get((node.domain, node.op_type, node.overload)):
            return self._inline(function, inputs, captured)
        opset = context.opsets.get(node.domain, 1)
        if (entry := find_entry(node.domain, node.op_type, opset)) is None:
            return self._inline(function_body(node, opset, inputs), inputs, captured)
        attributes = {
            name: Body(value, captured, self._inner()) if isinstance(value, GraphRecord) else value
            for name, value in node.attributes.items()
        }
        return entry.apply(inputs, attributes, len(node.outputs))

    def _inner(self, opsets: Mapping[str, int] | None = None) -> Context:
        return dataclasses.replace(
            self.context, opsets={**self.context.opsets, **(opsets or {})}, within=f" in {self.label}"
        )

    def _inline(self, function: FunctionRecord, inputs: list[Output | None], captured: Scope) -> list[Output]:
        names = [name for name, _ in function.body.inputs]
        if len(inputs) > len(names):
            raise ModelError(f"it has {len(inputs)} inputs, but the function takes {len(names)}")
        body = with_attributes(function.body, {**function.defaults, **self.node.attributes}, len(self.node.outputs))
        own = {*names, *(name for node in body.nodes for name in node.outputs)}
        if clashing := own & captured.keys():
            raise ModelError(f'a graph passed to it reads "{min(clashing)}", a name that the function uses; rename one')
        scope = {**captured, **dict.fromkeys(names), **dict(zip(names, inputs, strict=False))}
        return build_nodes(body, scope, self._inner(function.opsets))


def _is_real(value: Output) -> bool:
    return value.type.dtype is not None and is_float(value.type.dtype)


def _is_weight(value: Output) -> bool:
    return _is_real(value) and any(origin.startswith("initializer") for origin in value.node.origins)


def _settled(value: Output) -> Output:
    try:
        return value if is_settled(value) else settle(value)
    except RunError:
        return value  # Such as an index out of range: a run reports it, if it gets there.


def with_attributes(graph: GraphRecord, given: Mapping[str, Any], output_count: int | None = None) -> GraphRecord:
    """A function's body for one call."""
    nodes = []
    for node in graph.nodes:
        attributes = {}
        for name, value in node.attributes.items():
            if not isinstance(value, Reference):
                attributes[name] = with_attributes(value, given) if isinstance(value, GraphRecord) else value
            elif value.name in given:
                attributes[name] = given[value.name]
        nodes.append(dataclasses.replace(node, attributes=attributes))
    return dataclasses.replace(graph, nodes=nodes, outputs=graph.outputs[:output_count])


def _source(op: Op, origin: str) -> Output:
    node = Node(op)
    node.origins = (origin,)
    return Output(node, 0)


def constants(graph: GraphRecord) -> Scope:
    scope: Scope = {}
    for name, array in graph.initializers.items():
        scope[name] = _source(Constant(array), f'initializer "{name}"')
    return scope


def build_nodes(graph: GraphRecord, scope: Scope, context: Context) -> list[Output]:
    """The graph's outputs. Every value that it defines is added to `scope`."""
    memo = SizeMemo()
    for node in graph.nodes:
        values = [scope[name] if name else None for name in (*node.inputs, *node.captures)]
        label, key = node.label + context.within, memo.key(node, values)
        if op := memo.get(key):
            scope[node.outputs[0]] = _source(op, label)
            continue
        application = Application(node, context, tuple([value is not None for value in values]))
        with originating((label,)):
            results = _now_or_later(application, values)
        memo.remember(key, values, results)
        scope.update(zip(node.outputs, results, strict=True))
    outputs = []
    for name, _ in graph.outputs:
        if (value := scope[name]) is None:
            raise ModelError(f'graph "{graph.name}" returns "{name}", an input that it was not given')
        outputs.append(value)
    return outputs


def _now_or_later(application: Application, values: Sequence[Output | None]) -> list[Output]:
    node = application.node
    given = [value for value in values if value is not None]
    deciding: tuple[int, ...] = ()
    try:
        return application(*given)
    except Undecided as question:
        type = promised_type(node, values)
        if isinstance(question, UnknownValue):
            deciding = tuple(index for index, value in enumerate(given) if value == question.value)
    except (ShapeError, RunError, LimitError):
        if not application.context.regions:
            raise
        type = OpaqueType()
    return Node(Deferred((type,) * len(node.outputs), node.op_type, application, deciding), given).outputs
