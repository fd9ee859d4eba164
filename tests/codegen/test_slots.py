"""Sizes as the runner works them out, against the algebra's own arithmetic."""

import numpy as np
import pytest

import ferrule
from ferrule.ir.sizes import as_symbol, if_zero, larger, smaller, substitute
from ferrule.ops.sources import size_tensor


def random_size(rng, symbols, depth):
    if not depth:
        return symbols[rng.integers(len(symbols))] if rng.random() < 0.7 else int(rng.integers(-9, 10))
    a, b, c = (random_size(rng, symbols, depth - 1) for _ in range(3))
    choices = [
        a + b,
        a - b,
        a * b,
        a // 3,
        a // -4,
        a // larger(b, 1),
        a % 5,
        smaller(a, b),
        larger(a, b),
        if_zero(a, b, c),
    ]
    return choices[rng.integers(len(choices))]


@pytest.mark.parametrize("seed", range(4))
def test_random_sizes(seed):
    rng, x = np.random.default_rng(seed), ferrule.parameter("x", np.uint8, ["a", "b", "c"])
    sizes = [random_size(rng, x.shape, 3) for _ in range(25)]
    program = ferrule.compile(ferrule.Graph([x], {"y": size_tensor(sizes)}))
    for shape in rng.integers(0, 9, (40, 3)).tolist():
        values = dict(zip(map(as_symbol, x.shape), shape, strict=True))
        assert program.run({"x": np.empty(shape, np.uint8)})["y"].tolist() == [substitute(n, values) for n in sizes]
    assert program.compilations == 1
