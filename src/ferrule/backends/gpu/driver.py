"""What the shared run loop asks of OpenCL or CUDA."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, Protocol, TypeAlias

from ferrule.backends.gpu.builder import GpuBuilder
from ferrule.backends.gpu.target import GpuTarget
from ferrule.ir import Array, DType

# A driver's allocation. It is freed once nothing refers to it and the queue has finished with it.
Memory: TypeAlias = Any


@dataclass(frozen=True)
class Code:
    """One printed kernel, and the work-items in each of its groups."""

    text: str
    group: int


@dataclass(frozen=True)
class Command:
    """One launch, which does nothing if it has 0 groups.

    An argument is an int64, or a place: the number of one of the run's bases, and bytes past it.
    """

    function: Any
    groups: int
    arguments: tuple[int | tuple[int, int], ...]


@dataclass(frozen=True)
class Rows:
    """Evenly spaced runs of bytes in an allocation."""

    memory: Memory
    offset: int
    pitch: int


class GroupTooLarge(Exception):
    """A kernel, once built, cannot run in groups as large as the device's limit."""

    def __init__(self, limit: int) -> None:
        self.limit = limit


class Driver(Protocol):
    """One device and one in-order queue. Only `read` and `finish` wait. Failures are `FerruleError`s."""

    # Tells apart the devices, and the drivers, for which tuning results and plans are kept.
    name: str
    target: GpuTarget

    def builder(self, target: GpuTarget) -> GpuBuilder: ...

    def load(self, codes: Sequence[Code]) -> list[Any]:
        """A function for each, through the cache. May raise `GroupTooLarge`."""

    def allocate(self, size: int) -> Memory:
        """Any size, 0 too."""

    def upload(self, array: Array) -> Memory:
        """A copy of a row-major array, which the caller may change as soon as this returns."""

    def read(self, memory: Memory, array: Array) -> None:
        """Fill a row-major array, after all that was enqueued before."""

    def copy(self, target: Rows, source: Rows, row_bytes: int, rows: int) -> None: ...

    def prepare(self, commands: Sequence[Command], like: Any = None) -> Callable[[Sequence[Memory]], None]:
        """Something that enqueues all of `commands` on the given bases. Its calls never overlap.

        `like` is what this returned for the same functions at other sizes, so that the two can share what they build.
        """

    def finish(self) -> None: ...

    def adopt(self, name: str, value: Any) -> tuple[Memory, tuple[int, ...], DType] | None:
        """The row-major content of a user's device array that feeds the input `name`. None for any other value."""

    def export(self, memory: Memory, shape: tuple[int, ...], dtype: DType) -> Any:
        """The reverse of `adopt`."""
