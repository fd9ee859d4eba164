"""Every row of the table on the reference and the CPU. Several rows share a graph, to save compilations."""

import os
import warnings

import numpy as np
import pytest
from support.arm.emulator import PROCESSORS, on_arm
from support.comparing import OTHER_TARGETS, compile_for, difference
from support.op_rows.building import ROWS, build
from support.op_rows.rows import FAMILIES

import ferrule
from ferrule import ops
from ferrule.ir import Op
from ferrule.ir.node import ancestors

ROWS_IN_A_GRAPH = 12
GROUPS = {
    f"{name}-{start}": rows[start : start + ROWS_IN_A_GRAPH]
    for name, rows in ROWS.items()
    for start in range(0, len(rows), ROWS_IN_A_GRAPH)
}


def check(rows, target, monkeypatch):
    inputs, feeds = [], {}
    built = [build(row, str(number), inputs, feeds) for number, row in enumerate(rows)]
    graph = ferrule.Graph(inputs, {str(number): value for number, (value, _) in enumerate(built)})
    program = compile_for(graph, target, monkeypatch)
    faults = []
    for row, (value, arrays), found in zip(rows, built, program.run(feeds).values(), strict=True):
        with warnings.catch_warnings(action="ignore"):
            wanted = np.asarray(row.oracle(*arrays)).astype(value.dtype)
        if fault := difference(found, wanted, row.judged):
            faults.append(f"{row.label}: {fault}")
    assert not faults, "\n".join(faults)
    assert program.host_ops == []


@pytest.mark.parametrize("target", ["reference", "host"])
@pytest.mark.parametrize("group", GROUPS)
def test_rows(group, target, monkeypatch):
    check(GROUPS[group], target, monkeypatch)


@pytest.mark.parametrize("target", OTHER_TARGETS)
@pytest.mark.parametrize("family", [family.__name__ for family in FAMILIES])
def test_a_sample_on_other_targets(family, target, monkeypatch):
    rows = ROWS[family]
    step = max(len(rows) // 16, 1) | 1
    check(rows[OTHER_TARGETS.index(target) % step :: step], target, monkeypatch)


@pytest.mark.parametrize("target", on_arm())
@pytest.mark.parametrize("family", ROWS)
def test_rows_on_arm(family, target, monkeypatch):
    """A fixed sample, which differs between the processors. FERRULE_ALL_ROWS=1 runs every row on each."""
    rows = ROWS[family]
    step = 1 if os.environ.get("FERRULE_ALL_ROWS") else len(rows) // 6 | 1
    rows = rows[list(PROCESSORS).index(target) % step :: step]
    for start in range(0, len(rows), 4 * ROWS_IN_A_GRAPH):
        with monkeypatch.context() as patch:
            check(rows[start : start + 4 * ROWS_IN_A_GRAPH], target, patch)


def test_every_op_has_a_row():
    results = [build(row, "", [], {})[0].node for family in FAMILIES for row in ROWS[family.__name__]]
    public = {kind for kind in vars(ops).values() if isinstance(kind, type) and issubclass(kind, Op)}
    assert public <= {type(node.op) for node in ancestors(results)}
