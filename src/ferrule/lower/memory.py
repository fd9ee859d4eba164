"""The memory plan: temporaries whose lives do not overlap share a place.

Sizes may be open, so the plan is an order and not a list of offsets. Each buffer starts where those beneath it end.
"""

from __future__ import annotations

from bisect import bisect
from collections.abc import Iterable, Sequence

from ferrule.ir import Size
from ferrule.ir.sizes import ceil_divide, hint, larger
from ferrule.lower.markers import Next, Trip
from ferrule.lower.steps import Step
from ferrule.lower.views import Buffer

ALIGNMENT = 64

# True where a buffer's life starts, False where it ends; and the number of the step at which it does.
Event = tuple[bool, Buffer, int]


def room_for(buffer: Buffer) -> Size:
    return ceil_divide(larger(buffer.count * buffer.dtype.itemsize, 0), ALIGNMENT) * ALIGNMENT


def lifetimes(steps: Sequence[Step]) -> list[Event]:
    loop_ends: dict[int, int] = {}
    loops: list[int] = []
    for position, step in enumerate(steps):
        if isinstance(step.action, Trip):
            loops.append(position)
        elif isinstance(step.action, Next):
            loop_ends[loops.pop()] = position
    first: dict[Buffer, int] = {}
    last: dict[Buffer, int] = {}
    for position, step in enumerate(steps):
        if isinstance(step.action, Trip):
            loops.append(position)
        elif isinstance(step.action, Next):
            loops.pop()
        for buffer in step.buffers:
            if buffer.kind == "temporary":
                start = first.setdefault(buffer, position)
                # The next trip reads again what came from before the loop.
                last[buffer] = next((loop_ends[loop] for loop in loops if loop > start), position)
    events = [(True, buffer, first[buffer]) for buffer in first] + [(False, buffer, last[buffer]) for buffer in first]
    return sorted(events, key=lambda event: (event[2], not event[0]))


def stacking(events: Iterable[Event]) -> dict[Buffer, list[Buffer]]:
    """For each buffer, those that it must lie above. They all come before it.

    The order is that of first fit at the hinted sizes: the lowest gap wins, so the same memory stays in cache. Only
    neighbours are listed, which is enough to keep apart all that live at one time.
    """
    beneath: dict[Buffer, list[Buffer]] = {}
    offsets: dict[Buffer, int] = {}
    live: list[tuple[int, int, Buffer]] = []
    for starts, buffer, _ in events:
        if not starts:
            del live[bisect(live, offsets[buffer], key=lambda each: each[0]) - 1]
            continue
        size, offset, index = max(hint(room_for(buffer)), 1), 0, 0
        while index < len(live) and live[index][0] - offset < size:
            offset, index = live[index][1], index + 1
        beneath[buffer], offsets[buffer] = [live[index - 1][2]] if index else [], offset
        if index < len(live):
            beneath[live[index][2]].append(buffer)
        live.insert(index, (offset, offset + size, buffer))
    return {buffer: beneath[buffer] for buffer in sorted(beneath, key=offsets.__getitem__)}
