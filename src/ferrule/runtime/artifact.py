"""The artifact: a compiled model as plain data. It is what runs, what the cache stores and what pickles.

It holds no address and no number of threads. Sizes are given as numbers of slots (`abi.py`). A run's Python values
are in numbered *registers*: first its inputs, then arrays that kernels fill and the results of host calls.
"""

from __future__ import annotations

import json
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from itertools import accumulate
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np

from ferrule.runtime.image import Image
from ferrule.runtime.weights import Weight

if TYPE_CHECKING:
    from numpy.typing import NDArray


class Port(NamedTuple):
    """A register that holds an array, or if `dtype` is None any other value."""

    register: int
    dtype: str | None
    shape: list[int]
    # The slot for its address, or 0 if no kernel touches it.
    address: int


class Block(NamedTuple):
    """Working memory that is laid out at one time. The numbers are slots; `peak` is the most that was needed lately."""

    address: int
    capacity: int
    need: int
    peak: int
    # Whether its content must survive when it grows.
    is_kept: bool


class StepRecord(NamedTuple):
    """What profiles and errors say of a kernel. `position` is that of its record, and the sizes are slots."""

    position: int
    kernel: str
    origins: list[str]
    shape: list[int]
    operations: int
    traffic: int
    # The node and the axis of each check that the kernel makes.
    sites: list[tuple[str, int]]
    # Its name in tuning files.
    key: str


class HostGraph(NamedTuple):
    """What a host call runs: a `Graph`, or its bytes as a .ferrule file. `lower.control.HostCall` has the kinds."""

    kind: str
    label: str
    graph: Any


@dataclass
class Artifact:
    table: NDArray[np.int64]
    # The first content of a frame.
    frame: NDArray[np.int64]
    # The instructions from `prologue` on depend only on the inputs' sizes. Those from `start` on do the work.
    prologue: int
    start: int
    inputs: list[Port]
    # Arrays for kernels to fill, whose sizes the prologue gives. Their registers follow the inputs'.
    outputs: list[Port]
    registers: int
    # The register of each result, and whether the caller must get a copy of it.
    results: list[tuple[int, bool]]
    # Each is the name of a method of `Executable`, and its arguments.
    events: list[list[Any]]
    blocks: list[Block]
    steps: list[StepRecord]
    # Each with the slot for its address.
    weights: list[tuple[int, Weight]]
    # The runner and the pool's worker.
    scheduler: Image
    # The CPU's kernels, and the words of the table that need the address of one: a position and an entry.
    image: Image = field(default_factory=lambda: Image(b"", (), ()))
    functions: list[tuple[int, int]] = field(default_factory=list)
    # A GPU's kernels: the text of each, and the size of its groups.
    sources: list[tuple[str, int]] = field(default_factory=list)
    graphs: list[HostGraph] = field(default_factory=list)
    # Inputs whose elements the code was compiled for, each with the digest of those.
    pinned: list[tuple[int, str]] = field(default_factory=list)
    # Random, so that what is compiled for its host calls is never taken for another's.
    name: str = ""

    def dump(self, graph_bytes: Callable[[Any], bytes]) -> bytes:
        """A line of JSON, then the binary parts. Weights are only named."""
        graphs = [each.graph if isinstance(each.graph, bytes) else graph_bytes(each.graph) for each in self.graphs]
        parts = [self.table.tobytes(), self.frame.tobytes(), self.scheduler.content, self.image.content, *graphs]
        header = vars(self) | {
            "table": None,
            "frame": None,
            "weights": [(slot, weight.digest, len(weight.content)) for slot, weight in self.weights],
            "scheduler": self.scheduler[1:],
            "image": self.image[1:],
            "graphs": [each[:2] for each in self.graphs],
        }
        return b"".join([json.dumps([header, list(map(len, parts))]).encode(), b"\n", *parts])

    @staticmethod
    def parse(content: bytes, weights: Callable[[list[tuple[str, int]]], list[Weight]]) -> Artifact:
        """The reverse of `dump`. The caller has checked the content against its digest."""
        line, _, rest = content.partition(b"\n")
        header, sizes = json.loads(line)
        table, frame, scheduler, image, *graphs = _cut(rest, sizes)
        for name, kind in (("inputs", Port), ("outputs", Port), ("blocks", Block), ("steps", StepRecord)):
            header[name] = [kind(*row) for row in header[name]]
        slots, named = [row[0] for row in header["weights"]], [(key, size) for _, key, size in header["weights"]]
        return Artifact(
            **header
            | {
                "table": np.frombuffer(table, np.int64),
                "frame": np.frombuffer(frame, np.int64),
                "weights": list(zip(slots, weights(named), strict=True)),
                "scheduler": Image(scheduler, *map(tuple, header["scheduler"])),
                "image": Image(image, *map(tuple, header["image"])),
                "graphs": [
                    HostGraph(kind, label, x) for (kind, label), x in zip(header["graphs"], graphs, strict=True)
                ],
            }
        )


def _cut(content: bytes, sizes: list[int]) -> Iterator[bytes]:
    for end, size in zip(accumulate(sizes), sizes, strict=True):
        yield content[end - size : end]
