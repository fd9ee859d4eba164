"""The memory plan: a temporary keeps its place from its first use to its last, and no longer."""

import numpy as np
import pytest
from support.comparing import difference
from support.models import floats

import ferrule
from ferrule import ops
from ferrule.lower.formula import Formula, apply
from ferrule.lower.memory import lifetimes, stacking
from ferrule.lower.steps import Pointwise, Step, Store
from ferrule.lower.views import Buffer, dense_view

FLOAT = np.dtype(np.float32)


def adding(target, *sources):
    formula = apply("add", FLOAT, [Formula.of(dense_view(source, (8,))) for source in sources])
    return Step(Pointwise(Store(formula, dense_view(target, (8,)))))


def live_together(steps):
    """The pairs of buffers that may not share memory. Each buffer is paired with itself too."""
    live, pairs, ended = set(), set(), set()
    for starts, buffer, _ in lifetimes(steps):
        if starts:
            assert buffer not in live | ended
            live.add(buffer)
            pairs |= {frozenset([buffer, other]) for other in live}
        else:
            live.remove(buffer)
            ended.add(buffer)
    assert not live
    return pairs


@pytest.mark.parametrize("seed", range(20))
def test_temporaries_are_kept_apart_exactly_where_their_lives_meet(seed):
    rng, written, steps, uses = np.random.default_rng(seed), [Buffer(FLOAT, 8, "input")], [], {}
    for position in range(16):
        sources = [written[n] for n in rng.integers(len(written), size=2)]
        # A buffer may be written in parts, by several steps.
        target = written[-1] if position and rng.random() < 0.2 else Buffer(FLOAT, 8)
        steps.append(adding(target, *sources))
        written.append(target)
        for buffer in {target, *sources} - {written[0]}:
            uses.setdefault(buffer, []).append(position)
    lives = {buffer: set(range(at[0], at[-1] + 1)) for buffer, at in uses.items()}
    assert live_together(steps) == {frozenset([a, b]) for a in lives for b in lives if lives[a] & lives[b]}


def test_only_temporaries_are_planned():
    x, weights, y = (Buffer(FLOAT, 8, kind) for kind in ("input", "constant", "output"))
    between = Buffer(FLOAT, 8)
    assert live_together([adding(between, x, weights), adding(y, between, x)]) == {frozenset([between])}


def skip_connections(seed):
    """Layers of many widths that read results from long before, so that the arena has gaps of many sizes."""
    rng, x = np.random.default_rng(seed), ferrule.parameter("x", FLOAT, ["n", 24])
    values = [x]
    for layer in range(10):
        joined = ops.concat([values[-1], values[rng.integers(len(values))]], 1)
        weights = floats(joined.shape[1], int(rng.choice([3, 24, 70])), seed=layer)
        values.append(ops.tanh(joined @ (weights / len(weights) ** 0.5)))
    return ferrule.Graph([x], {"y": ops.concat([values[-1], *values[1:-1:3]], 1)})


@pytest.mark.parametrize("seed", range(3))
def test_a_shared_arena_gives_right_results_as_sizes_grow_and_shrink(seed, monkeypatch):
    monkeypatch.delenv("FERRULE_GUARD", raising=False)  # With guards, no two buffers share memory.
    graph = skip_connections(seed)
    program, reference = ferrule.compile(graph), ferrule.compile(graph, "reference")
    for rows in (5, 8, 9, 10, 11, 200, 3, 64):
        feeds = {"x": floats(rows, 24, seed=rows)}
        assert difference(program.run(feeds)["y"], reference.run(feeds)["y"]) is None, rows


@pytest.mark.parametrize("seed", range(20))
def test_an_order_chosen_for_some_sizes_keeps_buffers_apart_at_any_others(seed):
    rng, written, steps = np.random.default_rng(seed), [Buffer(FLOAT, 8, "input")], []
    for _ in range(30):
        sources = [written[n] for n in rng.integers(max(len(written) - 6, 0), len(written), size=2)]
        written.append(Buffer(FLOAT, int(rng.integers(8, 200))))
        steps.append(adding(written[-1], *sources))
    sizes, spans = {buffer: int(rng.integers(1, 999)) for buffer in written}, {}
    for buffer, beneath in stacking(lifetimes(steps)).items():
        start = max((spans[each].stop for each in beneath), default=0)
        spans[buffer] = range(start, start + sizes[buffer])
    assert all(not set(spans[a]) & set(spans[b]) for a, b in (pair for pair in live_together(steps) if len(pair) == 2))
