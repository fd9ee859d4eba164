"""Recognising GELU. Its arithmetic is multiplied out, so the order in which an exporter wrote it does not matter."""

from __future__ import annotations

import math
from collections.abc import Iterator
from typing import TypeAlias

from ferrule.ir import Output
from ferrule.ir.types import is_float
from ferrule.ops.known import constant_scalar
from ferrule.ops.layers import Gelu
from ferrule.ops.movement import broadcast_to
from ferrule.passes.queries import function_of, is_close, source_of
from ferrule.rewrite import Declined, either, of, rule

# Coefficients by the powers of `x` and of the curve.
Polynomial: TypeAlias = dict[tuple[int, int], float]

_ARGUMENTS: dict[str | None, Polynomial] = {
    "erf": {(1, 0): math.sqrt(0.5)},
    "tanh": {(1, 0): math.sqrt(2 / math.pi), (3, 0): 0.044715 * math.sqrt(2 / math.pi)},
}
_WHOLE: Polynomial = {(1, 0): 0.5, (1, 1): 0.5}
_ARITHMETIC = ("add", "multiply", "divide", "power")
_OUTER_DEPTH, _INNER_DEPTH = 3, 5


def _operands(value: Output, depth: int) -> Iterator[Output]:
    """What `value` is computed from by at most `depth` steps of arithmetic."""
    if depth and function_of(value) in _ARITHMETIC:
        for source in value.node.sources:
            yield source
            yield from _operands(source, depth - 1)


def _times(left: Polynomial, right: Polynomial) -> Polynomial:
    result: Polynomial = {}
    for (i, j), a in left.items():
        for (k, m), b in right.items():
            result[i + k, j + m] = result.get((i + k, j + m), 0) + a * b
    return result


def _multiplied_out(value: Output, x: Output, curve: Output, depth: int) -> Polynomial | None:
    if value in (x, curve):
        return {(1, 0) if value == x else (0, 1): 1}
    if (number := constant_scalar(value)) is not None:
        return {(0, 0): number}
    if not depth or (function := function_of(value)) not in _ARITHMETIC:
        return None
    left, right = (_multiplied_out(source, x, curve, depth - 1) for source in value.node.sources)
    if left is None or right is None:
        return None
    if function == "add":
        return {powers: left.get(powers, 0) + right.get(powers, 0) for powers in left | right}
    if function == "multiply":
        return _times(left, right)
    number = constant_scalar(value.node.sources[1])
    if function == "divide":
        return _times(left, {(0, 0): 1 / number}) if number else None
    return _times(left, left) if number == 2 else _times(left, _times(left, left)) if number == 3 else None


def _fits(found: Polynomial | None, wanted: Polynomial, x: Output) -> bool:
    # Models spell these constants with as few as five digits.
    return (
        found is not None
        and found.keys() == wanted.keys()
        and all(is_close(found[powers], wanted[powers], x.dtype, 2e-5) for powers in wanted)
    )


@rule(either(of("multiply"), of("divide"), of("add")).where(lambda value: is_float(value.dtype)))
def recognize_gelu(root: Output) -> Output | Declined:
    operands = dict.fromkeys(_operands(root, _OUTER_DEPTH))
    curves = [operand for operand in operands if function_of(operand) in _ARGUMENTS]
    for curve in curves:
        argument = _ARGUMENTS[function_of(curve)]
        for x in _operands(source_of(curve), _INNER_DEPTH):
            if (
                x in operands
                and _fits(_multiplied_out(root, x, curve, _OUTER_DEPTH), _WHOLE, x)
                and _fits(_multiplied_out(source_of(curve), x, curve, _INNER_DEPTH), argument, x)
            ):
                return broadcast_to(Gelu(approximate=function_of(curve) == "tanh")(x), root.shape)
    return Declined("the coefficients are not those of GELU") if curves else root
