"""The algebra of sizes against plain integers."""

import operator
import random

import pytest

from ferrule.ir import sizes
from ferrule.ir.conditions import at_least, equal_sizes, possibly, provably
from ferrule.ir.sizes import Undecided, as_symbol, substitute, symbol

A, B = symbol("a"), symbol("b")


def expression(rng, depth):
    """A size, and a function that works it out from the values of `a` and `b`."""
    if depth == 0:
        number = rng.randint(-3, 9)
        return rng.choice([(A, lambda a, b: a), (B, lambda a, b: b), (number, lambda a, b: number)])
    (left, f), (right, g), divisor = (
        expression(rng, depth - 1),
        expression(rng, rng.randrange(depth)),
        rng.randint(1, 6),
    )
    plain = [(each, each) for each in (operator.add, operator.sub, operator.mul)]
    divided = [(each, each) for each in (lambda x, _: x // divisor, lambda x, _: x % divisor)]
    symbolic, exact = rng.choice([*plain, *divided, (sizes.smaller, min), (sizes.larger, max)])
    return symbolic(left, right), lambda a, b: exact(f(a, b), g(a, b))


@pytest.mark.parametrize("seed", range(4))
def test_simplifying_keeps_the_value_and_the_bounds(seed):
    rng = random.Random(seed)
    for _ in range(150):
        size, exact = expression(rng, 4)
        low, high = sizes.bounds(size)
        for a, b in [(0, 0), (1, 7), (12, 5), (100, 33)]:
            assert low <= substitute(size, {as_symbol(A): a, as_symbol(B): b}) == exact(a, b) <= high, size


def test_a_question_has_no_answer_unless_it_holds_for_all_sizes():
    assert A + 1 > 0
    with pytest.raises(Undecided):
        bool(A > B)
    assert provably(at_least(A + B, A)) and not provably(at_least(A, B)) and possibly(at_least(A, B))
    assert not possibly(equal_sizes(A + 1, A))
    with pytest.raises(TypeError, match="no truth"):
        bool(equal_sizes(A, B))
