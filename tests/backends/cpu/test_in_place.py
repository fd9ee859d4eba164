"""A large softmax takes no memory of its own, unless its input is read again."""

import numpy as np
import pytest
from support.comparing import difference
from support.models import floats

import ferrule
from ferrule import ops


@pytest.mark.parametrize(("is_read_again", "copies"), [(False, 1), (True, 2)])
def test_a_softmax_overwrites_only_what_nobody_needs(is_read_again, copies):
    x, feeds = ferrule.parameter("x", np.float32, (1024, 8)), {"x": floats(1024, 8)}
    logits = x @ floats(8, 4096)
    results = {"top": ops.reduce_max(logits, 0), "shares": ops.reduce_sum(shares := ops.softmax(logits), 0)}
    if is_read_again:
        results["mean"] = ops.reduce_sum(logits * ops.reduce_max(shares, 0), 0)
    graph = ferrule.Graph([x], results)
    program = ferrule.compile(graph, threads=2)
    found, wanted = program.run(feeds), ferrule.compile(graph, "reference").run(feeds)
    assert not any(difference(found[name], wanted[name]) for name in wanted)
    assert program.statistics["working_bytes"] // (1024 * 4096 * 4) == copies
