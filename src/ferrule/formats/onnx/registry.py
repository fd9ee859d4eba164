"""The table of ONNX ops. Versions end here: an entry builds plain ferrule ops for one range of opsets.

An entry's positional parameters are the node's inputs (None where one is left out), and its keyword-only parameters
are the attributes: ints, floats, str, tuples of those, arrays for tensors (sparse ones too), a `Body` for a graph and
a `Declared` for a type. An attribute that the signature lacks is an error. An entry that names `output_count` is told
how many outputs the node has. It returns an `Output` or a sequence of them, of which the node takes the first
`output_count`.

An entry that needs a rank, a size or the elements of an input simply asks. If the answer is not known yet the question
raises `Undecided`, the node is kept as a `Deferred` op, and the entry is called again when the model is compiled.
"""

from __future__ import annotations

import inspect
import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cache, cached_property
from importlib import import_module
from typing import Any, TypeVar

from ferrule.errors import ModelError, UnsupportedError
from ferrule.forking import no_fork
from ferrule.formats.onnx.entries import MODULES
from ferrule.ir import Output

Builder = Callable[..., Output | Sequence[Output]]
AnyBuilder = TypeVar("AnyBuilder", bound=Builder)

# What an attribute may be, by the type of its default.
_ACCEPTED: dict[type, tuple[type, ...]] = {int: (int,), float: (float, int), str: (str,), tuple: (tuple,)}


@dataclass(frozen=True)
class Entry:
    build: Builder
    since: int

    @cached_property
    def signature(self) -> inspect.Signature:
        return inspect.signature(self.build)

    @cached_property
    def _inputs(self) -> tuple[int, float]:
        """The fewest and the most."""
        kinds = [(parameter.kind, parameter.default) for parameter in self.signature.parameters.values()]
        defaults = [default for kind, default in kinds if kind < inspect.Parameter.VAR_POSITIONAL]
        is_variadic = any(kind == inspect.Parameter.VAR_POSITIONAL for kind, _ in kinds)
        return sum(default is inspect.Parameter.empty for default in defaults), math.inf if is_variadic else len(
            defaults
        )

    @cached_property
    def _attributes(self) -> dict[str, Any]:
        """Each with its default."""
        parameters = self.signature.parameters
        return {name: p.default for name, p in parameters.items() if p.kind == inspect.Parameter.KEYWORD_ONLY}

    @cached_property
    def _required_attributes(self) -> list[str]:
        return [name for name, default in self._attributes.items() if default is inspect.Parameter.empty]

    @cached_property
    def _takes_any_attribute(self) -> bool:
        return any(p.kind == inspect.Parameter.VAR_KEYWORD for p in self.signature.parameters.values())

    def apply(self, inputs: Sequence[Output | None], attributes: dict[str, Any], output_count: int) -> list[Output]:
        """Check a node against the signature, and build it."""
        fewest, most = self._inputs
        inputs = list(inputs)
        while inputs and inputs[-1] is None:
            inputs.pop()
        if not fewest <= len(inputs) <= most:
            wanted = f"at least {fewest}" if len(inputs) < fewest else f"at most {most}"
            raise ModelError(f"it takes {wanted} inputs, but has {len(inputs)}")
        # Names that start with two underscores are a tool's own notes, which ONNX's checker ignores too.
        attributes = {name: value for name, value in attributes.items() if not name.startswith("__")}
        for name, value in attributes.items():
            default = self._attributes.get(name)
            if name not in self._attributes and not self._takes_any_attribute:
                raise UnsupportedError(f"it takes no attribute {name!r} in this opset; check the model's opset")
            if type(default) in _ACCEPTED and not isinstance(value, _ACCEPTED[type(default)]):
                raise ModelError(f"its attribute {name!r} must be {type(default).__name__}, not {type(value).__name__}")
        if "output_count" in self._attributes:
            attributes["output_count"] = output_count
        for name in self._required_attributes:
            if name not in attributes:
                raise ModelError(f"it lacks the attribute {name!r}")
        results = self.build(*inputs, **attributes)
        return [results] if isinstance(results, Output) else list(results)


# What the modules that have been imported so far have registered.
ENTRIES: dict[tuple[str, str], list[Entry]] = {}


def onnx_op(*names: str, since: int = 1, domain: str = "") -> Callable[[AnyBuilder], AnyBuilder]:
    """Register an entry for the opsets from `since` up to the next entry of the same name."""

    def register(build: AnyBuilder) -> AnyBuilder:
        for name in names:
            versions = ENTRIES.setdefault((domain, name), [])
            versions.append(Entry(build, since))
            versions.sort(key=lambda entry: -entry.since)
        return build

    return register


@cache
def versions_of(domain: str, name: str) -> list[Entry]:
    """The entries of an op in `MODULES`, newest first."""
    with no_fork():
        import_module(MODULES[domain, name])
    return ENTRIES[domain, name]


def find_entry(domain: str, name: str, opset: int) -> Entry | None:
    if (domain, name) in MODULES:
        for entry in versions_of(domain, name):
            if entry.since <= opset:
                return entry
    return None
