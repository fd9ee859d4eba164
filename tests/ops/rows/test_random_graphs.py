"""Seeded random graphs, optimised and compiled, against the reference. FERRULE_SEEDS=1000 tries more of them."""

import pytest
from support.comparing import OTHER_TARGETS, compile_for
from support.random_graphs import SEEDS, Grower, check

import ferrule
from ferrule.passes import decompose, optimize


@pytest.mark.parametrize("seed", range(SEEDS))
def test_passes_keep_the_meaning(seed):
    grower = Grower(seed)
    graph = grower.graph()
    changed = graph.copy()
    optimize(changed)
    decompose(changed, lambda node: seed % 2 == 0)
    check(grower, graph, ferrule.compile(changed, device="reference"))


@pytest.mark.parametrize("seed", range(SEEDS))
def test_compiled_graphs_agree_with_the_reference(seed, monkeypatch):
    grower = Grower(seed)
    graph = grower.graph()
    target = OTHER_TARGETS[seed // 2 % len(OTHER_TARGETS)] if seed % 2 else "host"
    check(grower, graph, compile_for(graph, target, monkeypatch))
