"""What a compiled variant assumes of its inputs, and which of those numbers to leave open in the next one."""

from __future__ import annotations

from collections.abc import Collection, Hashable, Sequence
from dataclasses import dataclass

from ferrule.ir.sizes import Assumptions, Guard, Size, Symbol, as_symbol, fresh_symbol


@dataclass(frozen=True)
class Observation:
    """One call's inputs: `form` must match a variant exactly, while each of `numbers` may be left open."""

    form: Hashable
    numbers: tuple[int, ...]


@dataclass(frozen=True)
class Signature:
    form: Hashable
    # For each observed number: itself, a symbol, or a symbol negated.
    sizes: tuple[Size, ...]
    assumptions: Assumptions

    def match(self, observation: Observation) -> dict[Symbol, int] | None:
        """The values of the symbols, if the variant is right for this call."""
        if observation.form != self.form:
            return None
        values: dict[Symbol, int] = {}
        for size, number in zip(self.sizes, observation.numbers, strict=True):
            if isinstance(size, int):
                if size != number:
                    return None
                continue
            symbol = as_symbol(size)
            if symbol is None:
                symbol, number = as_symbol(-size), -number
            assert symbol is not None
            if number < 0 or values.setdefault(symbol, number) != number:
                return None
        return values if all(guard.holds(values) for guard in self.assumptions.guards) else None


def generalize(
    observation: Observation, earlier: Sequence[Observation], expected_to_vary: Collection[int]
) -> Signature:
    """Leave open each number that has changed. Numbers that have always been equal share one symbol."""
    history = [other.numbers for other in earlier if other.form == observation.form]
    shared: dict[Hashable, Size] = {}
    assumptions = Assumptions({})
    sizes: list[Size] = []
    for position, number in enumerate(observation.numbers):
        column = (number, *(numbers[position] for numbers in history))
        changed = len(set(column)) > 1
        # Code for a size of 1, such as one new token, is quicker by enough to be worth a variant of its own.
        if (number == 1 and position not in expected_to_vary) or (
            not changed and (position not in expected_to_vary or number < 0)
        ):
            sizes.append(number)
            continue
        size = shared.setdefault(column if changed else position, fresh_symbol(f"s{len(shared)}"))
        symbol = as_symbol(size)
        assert symbol is not None
        assumptions.examples[symbol] = abs(number)
        if number >= 0 and position not in expected_to_vary:
            assumptions.guards[Guard(size - 1, is_equality=True, answer=False)] = None
        sizes.append(size if number >= 0 else -size)
    return Signature(observation.form, tuple(sizes), assumptions)
