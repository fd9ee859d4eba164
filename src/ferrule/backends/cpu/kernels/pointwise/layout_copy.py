"""A copy between two layouts, by vector loads, shuffles and stores.

A `CopyBlock` is a few positions of one long axis with all of a few short axes, chosen so that it lies in long
contiguous runs in both layouts. So pixels with three channels, or every other column, move as quickly as rows do.

    for each block, in the source's memory order (parallel):
        load its runs, shuffle them into the destination's runs, and store those
"""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any

from ferrule.backends.cpu.emitter import CpuEmitter
from ferrule.ir import Shape, Size
from ferrule.ir.sizes import hint, product
from ferrule.llvm.builder import Pointer, Value
from ferrule.lower.views import View

# Limits on a `CopyBlock`, whose code is unrolled.
MAX_VECTORS = 16
MAX_SHUFFLES = 256
# The most bytes of the destination's fastest axes that are taken whole.
SHORT_BYTES = 128

# A place in memory: what only the run can work out, such as a position along open strides, and a fixed offset.
Place = tuple[tuple[int, ...], int]


class ShuffleNetwork:
    """Loads, shuffles and stores that fill each place among the keys of `sources` from the place that is its value."""

    def __init__(self, sources: Mapping[Place, Place], lanes: int) -> None:
        self.loads, stores = _vectors(sorted(set(sources.values())), lanes), _vectors(sorted(sources), lanes)
        homes = {place: (number, lane) for number, load in enumerate(self.loads) for lane, place in enumerate(load)}
        # Where each vector goes, with the load and the lane that each of its elements comes from.
        self.stores = [(store[0], [homes[sources[place]] for place in store]) for store in stores]
        self.shuffles = sum(
            max(len({number for number, _ in origins}) - 1, 1)
            for _, origins in self.stores
            if not _is_whole(origins, len(self.loads[origins[0][0]]))
        )
        # Rough instructions. A vector whose length is not a power of two is moved in several parts.
        self.cost = 2 + self.shuffles + sum(2 * len(vector).bit_count() - 1 for vector in (*self.loads, *stores))

    def emit(self, source: Callable[[Place], Pointer], destination: Callable[[Place], Pointer]) -> None:
        vectors = [source(load[0]).load(len(load)) for load in self.loads]
        for place, origins in self.stores:
            destination(place).store(_shuffled(vectors, origins))


@dataclass(frozen=True)
class CopyBlock:
    """`steps` of the axis `long`, and all of the axes `short`."""

    source: View
    destination: View
    long: int
    short: tuple[int, ...]
    steps: int
    lanes: int

    @property
    def axes(self) -> tuple[int, ...]:
        return (self.long, *self.short)

    @property
    def elements_in_a_step(self) -> int:
        return math.prod(hint(self.source.shape[axis]) for axis in self.short)

    def _places(self, view: View) -> list[Place]:
        places: list[Place] = [((), 0)]
        for axis in self.axes:
            stride, count = view.strides[axis], self.steps if axis == self.long else hint(view.shape[axis])
            places = [
                (key, offset + index * stride) if isinstance(stride, int) else ((*key, index), offset)
                for key, offset in places
                for index in range(count)
            ]
        return places

    @cached_property
    def moves(self) -> ShuffleNetwork:
        return ShuffleNetwork(
            dict(zip(self._places(self.destination), self._places(self.source), strict=True)), self.lanes
        )

    def emit(self, emitter: CpuEmitter, position: Sequence[Any]) -> None:
        def places_in(view: View) -> Callable[[Place], Pointer]:
            open_strides = tuple(view.strides[axis] for axis in self.axes if not isinstance(view.strides[axis], int))
            start = emitter.at(view, position)
            return lambda place: start + emitter.offset(place[0], open_strides) + place[1]

        self.moves.emit(places_in(self.source), places_in(self.destination))


def _vectors(places: Sequence[Place], lanes: int) -> list[list[Place]]:
    vectors: list[list[Place]] = []
    for key, offset in places:
        if not vectors or len(vectors[-1]) == lanes or vectors[-1][-1] != (key, offset - 1):
            vectors.append([])
        vectors[-1].append((key, offset))
    return vectors


def _is_whole(origins: Sequence[tuple[int, int]], lanes: int) -> bool:
    return list(origins) == [(origins[0][0], lane) for lane in range(lanes)]


def _shuffled(vectors: Sequence[Value], origins: Sequence[tuple[int, int]]) -> Value:
    numbers = sorted({number for number, _ in origins})
    if _is_whole(origins, vectors[numbers[0]].lanes):
        return vectors[numbers[0]]
    width = max(2, len(origins), *(vectors[number].lanes for number in numbers))

    def widened(vector: Value) -> Value:
        if vector.lanes in (1, width):
            return vector.builder.spread(vector, width)
        return vector.pick([lane if lane < vector.lanes else None for lane in range(width)])

    # Each part is a vector, and the lane in which it holds each element of the result that it has.
    parts = [
        (widened(vectors[number]), {index: lane for index, (home, lane) in enumerate(origins) if home == number})
        for number in numbers
    ]
    while len(parts) > 1:
        (first, in_first), (second, in_second), *parts = parts
        lanes = in_first | {index: width + lane for index, lane in in_second.items()}
        parts.append(
            (first.pick([lanes.get(index) for index in range(width)], second), {index: index for index in lanes})
        )
    result, lanes = parts[0]
    return result.pick([lanes[index] for index in range(len(origins))])


def _is_short(size: Size, most: int) -> bool:
    return isinstance(size, int) and size <= most


def _candidates(source: View, destination: View, lanes: int) -> Iterator[CopyBlock]:
    shape: Shape = source.shape
    for long in reversed(range(len(shape))):
        inner = range(long + 1, len(shape))
        if not _is_short(product(shape[long + 1 :]), SHORT_BYTES // source.dtype.itemsize):
            return
        # Axes that lie within one step of the long axis in the source fill the gaps that it would leave there.
        reach = abs(hint(source.strides[long]))
        between = [axis for axis in range(long) if 0 < abs(hint(source.strides[axis])) < reach]
        if not _is_short(product(shape[axis] for axis in between), MAX_VECTORS):
            continue
        most = size if isinstance(size := shape[long], int) else 2 * lanes
        for steps in {min(1 << power, most) for power in range(lanes.bit_length() + 1)}:
            block = CopyBlock(source, destination, long, (*between, *inner), steps, lanes)
            if lanes // 4 <= steps * block.elements_in_a_step <= MAX_VECTORS * lanes:
                yield block


def choose_copy_block(source: View, destination: View, vector_bytes: int) -> CopyBlock | None:
    """For views whose axes are in the destination's order. None if no block beats moving single elements."""
    blocks = [
        block
        for block in _candidates(source, destination, vector_bytes // source.dtype.itemsize)
        if block.moves.shuffles <= MAX_SHUFFLES
    ]

    def cost_of_an_element(block: CopyBlock) -> float:
        return block.moves.cost / (block.steps * block.elements_in_a_step)

    # Longer code must earn the time that it takes to compile.
    best = min(blocks, key=lambda block: cost_of_an_element(block) * (MAX_SHUFFLES + block.moves.cost), default=None)
    return best if best is not None and cost_of_an_element(best) < 2 else None
