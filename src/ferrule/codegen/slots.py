"""Instructions that work out sizes, each placed as early as its operands allow and made only once.

A *scope* starts wherever new symbols get values, and at each branch and loop. It begins with a list of instructions.
Nothing is moved out of a scope that may not run, since its sizes may make no sense unless it does.
"""

from __future__ import annotations

import math
from dataclasses import dataclass
from functools import reduce
from typing import Any, TypeAlias

from ferrule.codegen.runner import LARGEST
from ferrule.ir.sizes import Call, Expression, Size, Symbol, fresh_symbol
from ferrule.runtime.abi import Frame, Opcode

# The most threads that the run may use. A kernel may shape its grid by it.
THREADS = fresh_symbol("threads")


class Scope:
    """Scopes are numbered as they start, so those inside this one have the numbers from `number` to `last`."""

    def __init__(self, number: int, parent: Scope | None, is_conditional: bool) -> None:
        self.number, self.parent, self.last = number, parent, math.inf
        # The outermost scope that is sure to run only if this one does.
        self.floor: Scope = self if parent is None or is_conditional else parent.floor
        self.code: list[tuple[Any, ...]] = []

    def encloses(self, other: Scope) -> bool:
        return self.number <= other.number <= self.last


@dataclass(eq=False)
class Slot:
    """A word of the frame, which has its value from the start of `scope` on."""

    number: int
    scope: Scope


Operand: TypeAlias = int | Slot


def innermost(*scopes: Scope) -> Scope:
    return max(scopes, key=lambda scope: scope.number)


class Slots:
    def __init__(self) -> None:
        self.frame = [0] * Frame.SLOTS
        self.symbols: dict[Symbol, Slot] = {}
        self.literals: dict[int, int] = {}
        self.made: dict[tuple[Any, ...], Operand] = {}

    def new(self, scope: Scope, first: int = 0) -> Slot:
        self.frame.append(first)
        return Slot(len(self.frame) - 1, scope)

    def new_address(self, scope: Scope) -> Slot:
        """It holds its own number at first. A GPU's buffers have no addresses, and go by that number."""
        return self.new(scope, len(self.frame))

    def number(self, operand: Operand) -> int:
        if isinstance(operand, Slot):
            return operand.number
        if operand not in self.literals:
            self.literals[operand] = len(self.frame)
            self.frame.append(max(min(int(operand), LARGEST), -LARGEST - 1))
        return self.literals[operand]

    def home(self, symbols: frozenset[Symbol], at: Scope) -> Scope:
        """Where what depends on these symbols is worked out, if it is needed in the scope `at`."""
        return innermost(at.floor, *(self.symbols[symbol].scope for symbol in symbols))

    def of(self, size: Size, at: Scope) -> int:
        """The number of a slot that holds `size` throughout the scope `at`."""
        return self.number(self.value(size, at))

    def value(self, size: Size, at: Scope) -> Operand:
        if not isinstance(size, Expression):
            return int(size)
        if (total := self.made.get(key := (size, at.floor))) is None:
            total = 0
            # What changes least comes first, so that its part of the sum is made outside a loop.
            terms = [
                (sorted([self._atom(atom, at) for atom, power in monomial for _ in range(power)], key=_age), scale)
                for monomial, scale in size.terms
            ]
            for factors, scale in sorted(terms, key=lambda term: _age(term[0][-1]) if term[0] else (-1, -1)):
                partial: Operand = scale
                for factor in factors[:-1]:
                    partial = self.apply(Opcode.MULTIPLY_ADD, at, partial, factor, 0)
                total = self.apply(Opcode.MULTIPLY_ADD, at, partial, factors[-1] if factors else 1, total)
            self.made[key] = total
        assert not isinstance(total, Slot) or total.scope.encloses(at), f"{size} is used where it has no value"
        return total

    def _atom(self, atom: Symbol | Call, at: Scope) -> Operand:
        if isinstance(atom, Symbol):
            return self.symbols[atom]
        operands = [self.value(argument, at) for argument in atom.arguments]
        if atom.function == "broadcast":
            return reduce(lambda a, b: self.apply(Opcode.IF_ZERO, at, self.add(a, -1, at), b, a), operands)
        if atom.function == "if_zero":
            return self.apply(Opcode.IF_ZERO, at, *operands)
        opcode = {"floor_divide": Opcode.DIVIDE, "min": Opcode.MIN, "max": Opcode.MAX}[atom.function]
        return reduce(lambda a, b: self.apply(opcode, at, a, b), operands)

    def add(self, a: Operand, b: Operand, at: Scope) -> Operand:
        return a if b == 0 else self.apply(Opcode.MULTIPLY_ADD, at, 1, b, a)

    def greatest(self, operands: list[Operand], at: Scope) -> Operand:
        """Of operands that are not negative."""
        slots = sorted({each for each in operands if isinstance(each, Slot)}, key=_age)
        number = max((each for each in operands if not isinstance(each, Slot)), default=0)
        rest: list[Operand] = [number, *slots] if number or not slots else [*slots]
        return reduce(lambda a, b: self.apply(Opcode.MAX, at, a, b), rest)

    def apply(self, opcode: Opcode, at: Scope, *operands: Any) -> Operand:
        scopes = [each.scope for each in operands if isinstance(each, Slot)]
        if opcode == Opcode.MULTIPLY_ADD:
            if not scopes:
                return operands[0] * operands[1] + operands[2]
            if operands[0] == 1 and operands[2] == 0:
                return operands[1]
        home = innermost(at.floor, *scopes)
        if (slot := self.made.get(key := (opcode, home, *operands))) is None:
            slot = self.made[key] = self.new(home)
            home.code.append((opcode, slot.number, *map(self.number, operands)))
        return slot


def _age(operand: Operand) -> tuple[int, int]:
    return (operand.scope.number, operand.number) if isinstance(operand, Slot) else (-1, 0)
