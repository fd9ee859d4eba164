"""Compiles a model for a library, and refuses what would need Python."""

from __future__ import annotations

from dataclasses import dataclass, replace
from typing import Any, NamedTuple

from ferrule.backends.cpu import Cpu
from ferrule.c_library.layout import ELEMENT_TYPES, MAX_RANK
from ferrule.collector import collector_paused
from ferrule.compiler import pipeline
from ferrule.compiler.feeds import check_shapes, unknown_name
from ferrule.compiler.log import ProgressLine
from ferrule.compiler.request import NeedsInputs, Observer, Request
from ferrule.compiler.source import Source
from ferrule.compiler.state import links_of
from ferrule.errors import UnsupportedError
from ferrule.ir import Array, TensorType
from ferrule.ir.types import STRING
from ferrule.lower.steps import Plan
from ferrule.runtime.artifact import Artifact, Port

MOST_NAMED = 12


class Endpoint(NamedTuple):
    """An input or an output."""

    name: str
    type: TensorType
    port: Port


class State(NamedTuple):
    """If it grows along `axis`, the output is only what is new, and the marker's first size is its length."""

    input: Endpoint
    output: Endpoint
    axis: int | None
    marker: Endpoint | None
    stored: Array | None

    @property
    def first_shape(self) -> list[int]:
        if self.stored is not None:
            return list(self.stored.shape)
        return [n if isinstance(n, int) else int(axis != self.axis) for axis, n in enumerate(self.input.type.shape)]


@dataclass(frozen=True)
class CompiledModel:
    artifact: Artifact
    inputs: list[Endpoint]
    outputs: list[Endpoint]
    states: list[State]


class _LastPlan(Observer):
    def planned(self, plan: Plan) -> None:
        self.plan = plan


def compile_model(source: Source, has_state: bool, device: Cpu, request: Request) -> CompiledModel:
    declared, shapes = source.interface.inputs, request.shapes
    for name in shapes:
        if name not in declared:
            raise unknown_name("input", name, declared)
    check_shapes(declared, shapes)
    links = links_of(source) if has_state else []
    if skipping := [link.output for link in links if link.skips_empty]:
        raise UnsupportedError(f"a branch leaves the state {skipping[0]!r} empty; feed it by hand in place of state=")
    growing = {link.input: link.marker for link in links if link.axis is not None}
    request = replace(request, shapes={name: shape for name, shape in shapes.items() if name not in growing})
    fed = {*shapes, *(link.input for link in links)}
    if stored := [name for name, type in declared.items() if type.is_stored and name not in fed]:
        source = source.derived("with_constants", stored)

    graph, observer, progress = source.open(), _LastPlan(), ProgressLine()
    try:
        with collector_paused():
            artifact = pipeline.build(graph, device, request, observer, progress)
    except NeedsInputs as need:
        raise UnsupportedError(
            f"the model cannot be built as a library, since its code depends on a run's inputs: {need}; "
            "fix the sizes with shapes= or --shape, or replace such an input with a constant"
        ) from None
    finally:
        progress.close()
    _refuse_host_calls(artifact)

    made = {port.register: port for port in artifact.outputs}
    made |= {details[0].register: details[0] for name, *details in artifact.events if name == "allocate"}
    results = [made.get(register) for register, _ in artifact.results]
    inputs = _endpoints("input", list(graph.inputs), observer.plan.inputs, artifact.inputs)
    outputs = _endpoints("output", graph.output_names, observer.plan.outputs, results)
    by_name, shown = {each.name: each for each in inputs}, len(outputs) - len(links)
    states = []
    for link, new in zip(links, outputs[shown:], strict=True):
        old, marker = by_name.pop(link.input), by_name.pop(link.marker) if link.input in growing else None
        if (old.type.dtype, old.type.rank) != (new.type.dtype, new.type.rank):
            raise UnsupportedError(f"the state {old.name!r} is {old.type}, but its next value is {new.type}")
        states.append(State(old, new, link.axis, marker, getattr(graph.inputs[link.input].op, "default", None)))
    return CompiledModel(artifact, list(by_name.values()), outputs[:shown], states)


def _refuse_host_calls(artifact: Artifact) -> None:
    if labels := list(dict.fromkeys(graph.label for graph in artifact.graphs)):
        more = f" and {len(labels) - MOST_NAMED} more" if len(labels) > MOST_NAMED else ""
        raise UnsupportedError(
            f"the model cannot be built as a library, since it has host ops, which need Python: "
            f"{', '.join(labels[:MOST_NAMED])}{more}; leave them out with outputs=, or try fixed shapes"
        )


def _endpoints(kind: str, names: list[str], registers: Any, ports: Any) -> list[Endpoint]:
    endpoints = [Endpoint(name, x.type, port) for name, x, port in zip(names, registers, ports, strict=True)]
    for name, type, port in endpoints:
        if port is None or port.dtype not in ELEMENT_TYPES or len(port.shape) > MAX_RANK:
            found = "string data" if type.dtype == STRING else type
            raise UnsupportedError(
                f"the {kind} {name!r} is {found}, and a library has only tensors of up to {MAX_RANK} axes "
                f"whose elements are {', '.join(ELEMENT_TYPES)}; change the model's {kind}s"
            )
    return endpoints
