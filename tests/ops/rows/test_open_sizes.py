"""The op rows with every size left open: empty, single, around the vector width, and sizes that do not fit each other.

The reference checks each op on plain numbers, so it says both what the answer is and whether there is one.
"""

import os
import warnings

import numpy as np
import pytest
from support.comparing import compile_for, difference
from support.op_rows.building import ROWS
from support.op_rows.rows import FAMILIES

import ferrule
from ferrule import errors, ops
from ferrule.ir import Undecided

SIZES = (0, 1, 2, 15, 16, 17, 33)
LARGEST = 200_000


def open_graph(row, axes):
    """The row with a symbol of its own for each of `axes`, or None if it cannot be built so."""
    inputs = {
        position: ferrule.parameter(
            str(position), x.dtype, [None if (position, a) in axes else n for a, n in enumerate(x.shape)]
        )
        for position, x in enumerate(row.arrays)
        if position not in row.constants
    }
    try:
        result = row.build(*(inputs[n] if n in inputs else ops.constant(x) for n, x in enumerate(row.arrays)))
    except (Undecided, errors.GraphError, TypeError):
        return None
    return ferrule.Graph(inputs.values(), {"y": result})


def open_axes(row):
    """As many as the row's builder accepts."""
    axes = set()
    for position, array in enumerate(row.arrays):
        for axis in range(array.ndim) if position not in row.constants else ():
            if open_graph(row, axes | {(position, axis)}) is not None:
                axes.add((position, axis))
    return axes


def requests(row, axes, rng):
    """The row's own shapes; each of their sizes changed wherever it occurs; and single axes changed, to not fit."""
    sizes = {place: row.arrays[place[0]].shape[place[1]] for place in sorted(axes)}
    changes = [{}]
    changes += [{place: new for place in axes if sizes[place] == old} for old in set(sizes.values()) for new in SIZES]
    changes += [{place: sizes[place] + step} for place in sizes for step in (1, -1) if sizes[place] + step >= 0]
    for change in changes:
        feeds = {}
        for position, array in enumerate(row.arrays):
            shape = [change.get((position, axis), size) for axis, size in enumerate(array.shape)]
            if position not in row.constants and np.prod(shape) <= LARGEST:
                pool = array.ravel() if array.size else np.ones(1, array.dtype)
                feeds[str(position)] = np.asarray(rng.choice(pool, shape) if change else array)
        if len(feeds) + len(row.constants) == len(row.arrays):
            yield feeds


def outcome(program, feeds):
    try:
        with warnings.catch_warnings(action="ignore"):
            return program.run(feeds)["y"]
    except (errors.ShapeError, errors.RunError) as error:
        return error


def faults(row, target, monkeypatch):
    if not (axes := open_axes(row)):
        return
    graph = open_graph(row, axes)
    program, reference = compile_for(graph, target, monkeypatch), ferrule.compile(graph, "reference")
    for feeds in requests(row, axes, np.random.default_rng(0)):
        found, wanted = outcome(program, feeds), outcome(reference, feeds)
        where = f"{row.label} for {[x.shape for x in feeds.values()]}"
        if isinstance(wanted, errors.IndexRangeError) and not isinstance(found, Exception) and not found.size:
            continue  # No element is computed, so no index is looked at.
        if isinstance(found, Exception) or isinstance(wanted, Exception):
            if type(found) is not type(wanted):
                yield f"{where}: {found!r:.200} in place of {wanted!r:.200}"
        elif "multiply" in row.label and not np.isfinite(wanted.astype(np.float64)).all():
            continue  # Which partial products overflow depends on their order.
        elif fault := difference(found, wanted, "sum" if row.judged == "each" else row.judged, slack=8):
            yield f"{where}: {fault}"


@pytest.mark.parametrize("family", [family.__name__ for family in FAMILIES])
def test_rows_with_open_sizes(family, monkeypatch):
    """A fixed sample. FERRULE_ALL_ROWS=1 runs every row."""
    rows = [row for row in ROWS[family] if all(array.size <= 20_000 for array in row.arrays)]
    rows = rows[:: 1 if os.environ.get("FERRULE_ALL_ROWS") else len(rows) // 10 | 1]
    found = [fault for row in rows for fault in list(faults(row, "host", monkeypatch))[:2]]
    assert not found, "\n".join(found)
