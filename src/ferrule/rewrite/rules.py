"""A rule is a pattern and a function that returns the replacement, or the reason why there is none."""

from __future__ import annotations

import inspect
from collections.abc import Callable
from dataclasses import dataclass

from ferrule.errors import GraphError
from ferrule.ir import Output, Undecided
from ferrule.rewrite.patterns import Bindings, Pattern, as_pattern


@dataclass(frozen=True)
class Declined:
    """What a rule returns when its pattern fits but the rewrite does not apply."""

    reason: str


@dataclass(frozen=True)
class Refusal:
    """A record that the rule of this name declined the node that is so described."""

    rule: str
    node: str
    reason: str


@dataclass(frozen=True)
class Rule:
    """Made by `rule`."""

    name: str
    pattern: Pattern
    function: Callable[..., Output | Declined]
    parameters: tuple[str, ...]

    def apply(self, bound: Bindings) -> Output | Declined:
        try:
            result = self.function(**{name: bound[name] for name in self.parameters if name in bound})
        except Undecided as error:
            return Declined(str(error))
        if not isinstance(result, Output | Declined):
            raise GraphError(f"the rule {self.name} returned {result!r}; return a graph value, or Declined(reason)")
        return result


def rule(pattern: Pattern) -> Callable[[Callable[..., Output | Declined]], Rule]:
    """Make a rule of a function. Its parameters receive the values bound to their names, and `root` the whole match.

    The function builds new nodes and never edits old ones. A name that only one side of an `either` binds needs a
    default.
    """
    pattern = as_pattern(pattern)

    def make(function: Callable[..., Output | Declined]) -> Rule:
        name = getattr(function, "__name__", repr(function))
        parameters = inspect.signature(function).parameters
        required = {key for key, parameter in parameters.items() if parameter.default is parameter.empty}
        if unbound := required - pattern.names() - {"root"}:
            raise GraphError(f"the rule {name} takes {', '.join(sorted(unbound))}, which its pattern does not name")
        return Rule(name, pattern, function, tuple(parameters))

    return make
