"""Finding axes of a model's inputs that may vary from batch to batch, by tracing it with symbols for their sizes."""

from __future__ import annotations

import warnings
from collections import Counter
from collections.abc import Callable, Collection, Iterable, Mapping
from typing import Any, Protocol, TypeVar

from ferrule import ops
from ferrule.ir import Output, TensorType
from ferrule.ir.node import ancestors
from ferrule.ir.sizes import Symbol, substitute
from ferrule.nn.variables import Trace
from ferrule.ops.opaque import Opaque

# When a failure does not say which size it needs, each of up to this many is fixed in turn.
MOST_GUESSES = 6


class Traced(Protocol):
    trace: Trace

    @property
    def values(self) -> list[Output]: ...


T = TypeVar("T", bound=Traced)


def most_open(fixed: T, sizes: Mapping[Symbol, int], retrace: Callable[[Collection[Symbol], Trace], T]) -> T:
    """The trace that leaves open the most of `sizes`. `fixed` is one with those values, which has made the weights."""
    chosen = set(sizes)
    guesses: list[set[Symbol]] | None = None
    while chosen:
        trace, found = fixed.trace.again(sizes), None
        try:
            with warnings.catch_warnings():
                warnings.simplefilter("ignore")
                found = retrace(chosen, trace)
        except Exception:  # The model's own code worked with numbers, and may refuse a symbol in any way.
            pass
        if trace.settled & chosen:
            chosen -= trace.settled
        elif found is not None and _is_same(fixed, found, sizes):
            return found
        else:
            if guesses is None:
                guesses = [chosen - {size} for size in sizes if size in chosen] if len(chosen) <= MOST_GUESSES else []
            chosen = guesses.pop() if guesses else set()
    return fixed


def _arithmetic(values: Iterable[Output]) -> Counter[Any] | None:
    nodes = ancestors([value.node for value in values])
    if any(isinstance(node.op, Opaque) for node in nodes):
        return None
    kinds = (ops.Elementwise, ops.MatMul, ops.Conv, ops.Pool, ops.Reduce)
    return Counter(
        getattr(node.op, "function", node.op.name)
        for node in nodes
        if isinstance(node.op, kinds) and node.output().dtype.kind == "f"
    )


def _is_same(fixed: Traced, found: Traced, sizes: Mapping[Symbol, int]) -> bool:
    """A test such as `x.shape[1] == 8` is false for a symbol, and raises nothing. It shows in what was built."""
    if list(fixed.trace.values) != list(found.trace.values) or len(fixed.values) != len(found.values):
        return False
    for old, new in zip(fixed.values, found.values, strict=True):
        if isinstance(old.type, TensorType):
            if not isinstance(new.type, TensorType) or old.rank != new.rank:
                return False
            pairs = zip(old.shape, (substitute(size, sizes) for size in new.shape), strict=True)
            if any(isinstance(a, int) and isinstance(b, int) and a != b for a, b in pairs):
                return False
    before, after = _arithmetic(fixed.values), _arithmetic(found.values)
    return before is None or after is None or before == after
