"""Calling a model on the graph values that stand for its data."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from typing import Any, TypeVar

from ferrule.errors import FerruleError, GraphError
from ferrule.ir import Output
from ferrule.nn.graphs import Graphs, Sequences, rows_of
from ferrule.nn.open_sizes import most_open
from ferrule.nn.ports import Signature
from ferrule.nn.samples import leaves
from ferrule.nn.variables import Trace, tracing


def named_outputs(results: Any) -> dict[str, Output]:
    parts = dict(leaves(results, "" if isinstance(results, Mapping) else "output"))
    if not parts or not all(isinstance(part, Output | Graphs | Sequences) for part in parts.values()):
        raise GraphError(f"a model must return a graph value, or a tuple or dict of them, not {results!r}")
    return {name.removeprefix("."): rows_of(part) for name, part in parts.items()}


class Call:
    """A model's inputs, and what it makes of them."""

    def __init__(self, model: Callable[..., Any], signature: Signature, trace: Trace) -> None:
        self.signature, self.trace = signature, trace
        with tracing(trace):
            self.inputs, self.results = signature.call(model)
        named_outputs(self.results)

    @property
    def values(self) -> list[Output]:
        return list(named_outputs(self.results).values())


C = TypeVar("C", bound=Call)


def first_call(call: Callable[[Signature, Trace], C], signature: Signature, trace: Trace, dynamic: bool) -> C:
    """The call that the model accepts. If `dynamic`, it leaves open all sizes that it can."""
    try:
        found = call(signature.variant((), signature.stacks), trace)
    except (FerruleError, TypeError, AttributeError) as error:
        if signature.stacks or not signature.stackable:
            raise
        try:
            found = call(signature.variant((), True), trace.again())
        except FerruleError as other:
            error.add_note(f"With each list of arrays stacked into one array: {other}")
            raise error from None
    if not dynamic:
        return found
    signature = found.signature
    return most_open(
        found, signature.sizes, lambda sizes, trace: call(signature.variant(sizes, signature.stacks), trace)
    )
