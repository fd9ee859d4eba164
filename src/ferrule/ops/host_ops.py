"""An importer's way to put a NumPy function into the graph."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from types import MethodType
from typing import Any

from ferrule.errors import FerruleError, RunError
from ferrule.ir import Node, Output, Type
from ferrule.ir.types import type_of
from ferrule.ops.opaque import Host


@dataclass(frozen=True, eq=False)
class HostCall:
    """A function with its keyword arguments. It reports NumPy's errors as a `RunError`."""

    function: Callable[..., Any]
    settings: dict[str, Any]

    def __call__(self, *values: Any) -> tuple[Any, ...]:
        try:
            results = self.function(*values, **self.settings)
        except FerruleError:
            raise
        except (ArithmeticError, AttributeError, LookupError, TypeError, ValueError) as error:
            # Nothing checks a container's content before this, and NumPy has the last word on a tensor's.
            found = ", ".join(str(type_of(value)) for value in values)
            raise RunError(f"it does not apply to its inputs ({found}): {error}") from error
        return results if isinstance(results, tuple) else (results,)


def on_host(
    label: str, function: Callable[..., Any], inputs: Sequence[Output], *types: Type, **settings: Any
) -> list[Output]:
    """The results of `function(*inputs, **settings)`: one value, or a tuple of them. The function must pickle."""
    return Node(Host(types, label, HostCall(function, settings)), inputs).outputs


def as_partial(function: Callable[..., Any]) -> partial[Any]:
    """The plain function behind a host op's or a deferred op's, with the arguments that are bound to it."""
    bound = partial(function.function, **function.settings) if isinstance(function, HostCall) else partial(function)
    return partial(bound.func.__func__, bound.func.__self__) if isinstance(bound.func, MethodType) else bound
