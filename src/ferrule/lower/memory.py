"""The memory plan: temporaries whose lives do not overlap share a place in one arena."""

from __future__ import annotations

from bisect import bisect
from collections.abc import Sequence

from ferrule.lower.steps import End, Repeat, Step
from ferrule.lower.views import Buffer

ALIGNMENT = 64

# True where a buffer's life starts, False where it ends.
Events = list[tuple[bool, Buffer]]


def aligned(count: int, alignment: int = ALIGNMENT) -> int:
    return -(-count // alignment) * alignment


def lifetimes(steps: Sequence[Step]) -> Events:
    first: dict[Buffer, int] = {}
    last: dict[Buffer, int] = {}
    loop_start = 0
    for position, step in enumerate(steps):
        if isinstance(step.action, Repeat):
            loop_start = position
        elif isinstance(step.action, End):  # The next trip reads again what came from before the loop.
            last.update({buffer: position for buffer in last if first[buffer] <= loop_start <= last[buffer]})
        for buffer in step.buffers:
            if buffer.kind == "temporary":
                first.setdefault(buffer, position)
                last[buffer] = position
    events = [(first[buffer], 0, buffer) for buffer in first] + [(last[buffer], 1, buffer) for buffer in first]
    return [(not ends, buffer) for _, ends, buffer in sorted(events, key=lambda event: event[:2])]


def place(events: Sequence[tuple[bool, int]], sizes: Sequence[int]) -> tuple[list[int], int]:
    """Offsets for numbered buffers, and the arena's size. The lowest gap wins, so the same memory stays in cache."""
    offsets = [0] * len(sizes)
    taken: list[tuple[int, int]] = []
    total = 0
    for starts, buffer in events:
        size = aligned(max(sizes[buffer], 1))
        if not starts:
            taken.remove((offsets[buffer], offsets[buffer] + size))
            continue
        offset = 0
        for begin, end in taken:
            if begin - offset >= size:
                break
            offset = end
        taken.insert(bisect(taken, (offset, 0)), (offset, offset + size))
        offsets[buffer], total = offset, max(total, offset + size)
    return offsets, total
