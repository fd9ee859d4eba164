"""Places the boxes of a graph on a grid, with edges that lead down."""

from __future__ import annotations

from collections.abc import Sequence
from statistics import median


def _ordered(sources: Sequence[Sequence[int]]) -> list[int]:
    """Each box after its sources, apart from an edge that would close a cycle."""
    order, seen = [], set()
    stack = [(box, False) for box in reversed(range(len(sources)))]
    while stack:
        box, is_leaving = stack.pop()
        if is_leaving:
            order.append(box)
        elif box not in seen:
            seen.add(box)
            stack += [(box, True), *((source, False) for source in sources[box])]
    return order


def _rows(sources: Sequence[Sequence[int]]) -> dict[int, int]:
    """As low as a box can go, so that what is computed early for one late use lies beside that use."""
    rows: dict[int, int] = {}
    readers: dict[int, list[int]] = {}
    for box in _ordered(sources):
        above = [source for source in sources[box] if source in rows]
        rows[box] = max((rows[source] + 1 for source in above), default=0)
        for source in above:
            readers.setdefault(source, []).append(box)
    for box in reversed(rows):
        rows[box] = min((rows[reader] - 1 for reader in readers.get(box, ())), default=rows[box])
    return rows


def place(sources: Sequence[Sequence[int]], most_columns: int = 6) -> list[tuple[float, int]]:
    """The column and the row of each box, given the boxes that each reads. A row that is too wide is wrapped."""
    by_row: dict[int, list[int]] = {}
    for box, row in _rows(sources).items():
        by_row.setdefault(row, []).append(box)
    places: dict[int, tuple[float, int]] = {}
    line = 0
    for _, boxes in sorted(by_row.items()):
        wishes = {box: median([places[s][0] for s in sources[box] if s in places] or [0]) for box in boxes}
        boxes.sort(key=wishes.__getitem__)
        for start in range(0, len(boxes), most_columns):
            side_by_side = boxes[start : start + most_columns]
            places |= {box: (n - (len(side_by_side) - 1) / 2, line) for n, box in enumerate(side_by_side)}
            line += 1
    return [places[box] for box in range(len(sources))]
