"""Comparing a device with the reference, and finding the first node at which they part."""

from __future__ import annotations

import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import ml_dtypes
import numpy as np

from ferrule.compiler.edits import with_outputs
from ferrule.compiler.options import Options
from ferrule.compiler.program import Program
from ferrule.compiler.source import Source
from ferrule.ir import Array, Graph, Node, Output, Parameter
from ferrule.ir.types import is_float, type_of
from ferrule.ops.sources import Constant

TOLERANCE = 1e-3
# A narrow float type is allowed this many of its own rounding steps, whatever the tolerance.
ROUNDING_STEPS = 8


@dataclass(frozen=True)
class Difference:
    """`error` is the largest error over the largest expected value, or infinity where no ratio applies."""

    error: float
    agrees: bool
    detail: str = ""


@dataclass(frozen=True)
class Culprit:
    """A value that differs although every named value that it is computed from directly agrees."""

    name: str
    node: str
    difference: Difference
    # Two runs of the reference differ there too, so the difference says nothing about the device.
    is_random: bool


@dataclass(frozen=True)
class Report:
    outputs: dict[str, Difference]
    culprit: Culprit | None
    host_ops: list[str]


def check(graph: Graph, feeds: Mapping[str, Any], options: Options, tolerance: float = TOLERANCE) -> Report:
    def build(options: Options, extra: Sequence[str] = ()) -> Program:
        return Program(Source.of(with_outputs(graph.copy(), [*graph.output_names, *extra])), options).prepare()

    reference, program = Options("reference"), build(options)
    expected, results = build(reference).run(feeds), program.run(feeds)
    outputs = {name: compare(results[name], value, tolerance) for name, value in expected.items()}
    wrong = [name for name, difference in outputs.items() if not difference.agrees]
    if not wrong:
        return Report(outputs, None, program.host_ops)

    values = graph.values()
    parents = _named_parents(graph)
    expected = build(reference, list(parents)).run(feeds)
    differences = dict(outputs)

    def differs(name: str) -> bool:
        # An exposed value cannot be fused away. With one at a time, the rest compiles as it did when it went wrong.
        if name not in differences:
            differences[name] = compare(build(options, [name]).run(feeds)[name], expected[name], tolerance)
        return not differences[name].agrees

    first = _bisect(parents, next(name for name in parents if name in wrong), differs)
    is_random = not compare(build(reference, [first]).run(feeds)[first], expected[first], tolerance).agrees
    node = values[first].node
    culprit = Culprit(first, node.origins[0] if node.origins else str(node), differences[first], is_random)
    return Report(outputs, culprit, program.host_ops)


def _named_parents(graph: Graph) -> dict[str, set[str]]:
    """For each computed value that has a name, in order, the nearest such values that it is computed from."""
    names: dict[Output, list[str]] = {}
    for name, value in graph.values().items():
        if not isinstance(value.op, Parameter | Constant) or name in graph.output_names:
            names.setdefault(value, []).append(name)
    nearest: dict[Node, set[str]] = {}
    parents: dict[str, set[str]] = {}
    for node in graph.nodes():
        nearest[node] = set().union(*(names[s][:1] if s in names else nearest[s.node] for s in node.sources))
        parents.update({name: nearest[node] for value in node.outputs for name in names.get(value, ())})
    return parents


def _bisect(parents: dict[str, set[str]], wrong: str, differs: Callable[[str], bool]) -> str:
    """Walk back from a value that differs to one whose parents all agree, halving the suspects with each question."""
    # Sets of values are bit masks, since every value has one.
    bit = {name: 1 << position for position, name in enumerate(parents)}
    upstream: dict[str, int] = {}
    for name, sources in parents.items():
        upstream[name] = bit[name]
        for source in sources:
            upstream[name] |= upstream[source]
    cleared = 0
    while True:
        if suspects := upstream[wrong] & ~bit[wrong] & ~cleared:
            shares = {name: (upstream[name] & suspects).bit_count() for name in parents if bit[name] & suspects}
            half = suspects.bit_count() / 2
            middle = min((abs(share - half), name) for name, share in shares.items())[1]
            if differs(middle):
                wrong = middle
            else:
                cleared |= upstream[middle]
        # A right value can come from a wrong one, as a shape or a maximum does, so clearing was only a guess.
        elif parent := next(filter(differs, sorted(parents[wrong], key=bit.__getitem__)), None):
            wrong, cleared = parent, 0
        else:
            return wrong


def compare(result: Any, expected: Any, tolerance: float = TOLERANCE) -> Difference:
    """Floats may differ by `tolerance` times the largest expected value. All else must be equal."""
    if type_of(result) != type_of(expected):
        return Difference(math.inf, False, f"{type_of(result)} where the reference has {type_of(expected)}")
    if isinstance(expected, list | dict):
        keys = [list(value) if isinstance(value, dict) else list(range(len(value))) for value in (result, expected)]
        if keys[0] != keys[1]:
            return Difference(math.inf, False, f"the items {keys[0]} where the reference has {keys[1]}")
        parts = [compare(result[key], expected[key], tolerance) for key in keys[1]]
        return max(parts, key=lambda part: (not part.agrees, part.error), default=Difference(0, True))
    result, expected = np.asarray(result), np.asarray(expected)
    errors = _errors(result, expected)
    if not errors.any():
        return Difference(0, True)
    if is_float(expected.dtype):
        tolerance = max(tolerance, ROUNDING_STEPS * float(ml_dtypes.finfo(expected.dtype).eps))
    worst = np.unravel_index(errors.argmax(), errors.shape)
    detail = f"{result[worst]!s} at {list(map(int, worst))} where the reference has {expected[worst]!s}"
    return Difference(float(errors[worst]), bool(errors[worst] <= tolerance), detail)


def _errors(result: Array, expected: Array) -> Array:
    if not (is_float(expected.dtype) or expected.dtype.kind == "c"):
        return np.where(result == expected, 0, math.inf)
    wide = np.complex128 if expected.dtype.kind == "c" else np.float64
    result, expected = result.astype(wide), expected.astype(wide)
    scale = np.abs(expected[np.isfinite(expected)]).max(initial=0) or 1
    with np.errstate(all="ignore"):
        errors = np.nan_to_num(np.abs(result - expected) / scale, nan=math.inf, posinf=math.inf)
    return np.where((result == expected) | (np.isnan(result) & np.isnan(expected)), 0, errors)
