"""What the compiler asks of a device that generates code."""

from __future__ import annotations

import os
import threading
from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Protocol

from ferrule.ir import Array, DType, Graph, Node
from ferrule.ir.sizes import Size, Symbol

_lock = threading.RLock()


def compiling() -> threading.RLock:
    """One thread compiles at a time, and none while the process forks: the child could not finish its work."""
    return _lock


def _reset_lock() -> None:
    global _lock
    _lock = threading.RLock()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(
        before=lambda: _lock.acquire(), after_in_parent=lambda: _lock.release(), after_in_child=_reset_lock
    )


@dataclass(frozen=True)
class StepInfo:
    """One step. `operations` counts two for each multiply-add of the direct form; `traffic` is its buffers' bytes."""

    kernel: str
    shape: tuple[Size, ...]
    origins: tuple[str, ...]
    operations: Size
    traffic: Size


# Steps as they ran, each with the times at which it started and ended.
Trace = list[tuple[StepInfo, float, float]]


class DeviceArray(ABC):
    """A row-major tensor in a device's own memory. The work that fills it may still be waiting in a queue."""

    shape: tuple[int, ...]
    dtype: DType

    @abstractmethod
    def check(self) -> None:
        """Raise the error, if any, of the work that made it. Waits only for work that can fail."""

    @abstractmethod
    def numpy(self) -> Array:
        """Wait, check, and copy it to main memory."""

    @abstractmethod
    def write_part(self, axis: int, start: int, part: Array | DeviceArray) -> None:
        """Overwrite the entries from `start` on along one axis."""


def on_host(value: Any) -> Any:
    return value.numpy() if isinstance(value, DeviceArray) else value


class Accelerator(ABC):
    """A device whose calls also take `DeviceArray`s, and return them without waiting."""

    @abstractmethod
    def upload(self, value: Array | DeviceArray) -> DeviceArray:
        """`value` on this device."""

    @abstractmethod
    def adopt(self, name: str, value: Any) -> DeviceArray | None:
        """The feed for an input, if it is a user's array that is already on the device."""

    @abstractmethod
    def exported(self, value: Any) -> Any:
        """A result as an array of the library that the device's users know. What is no tensor of numbers stays."""

    @abstractmethod
    def finish(self) -> None:
        """Wait for all that was enqueued."""


class Call(Protocol):
    def __call__(self, inputs: Sequence[Array]) -> list[Any]:
        """Takes row-major, aligned arrays of exactly the graph's input types, and returns new arrays."""

    def timed(self, inputs: Sequence[Array], trace: Trace) -> list[Any]:
        """The same, adding each step to `trace`."""


class Executable(Protocol):
    def bind(self, sizes: Mapping[Symbol, int]) -> Call:
        """The compiled graph for these values of its symbols. Any number of threads may call it at once."""

    def saved(self) -> Any:
        """What `Device.restore` needs, in a form that pickles."""


class Device(Protocol):
    # All that decides what is built from a graph.
    identity: str

    def supports(self, node: Node) -> bool:
        """Whether `build` can take this node. Any other runs on the host."""

    def build(self, graph: Graph) -> Executable:
        """Compile a graph that the device may change. Questions about sizes go to the active assumptions."""

    def restore(self, saved: Any) -> Executable | None:
        """An executable that another process built, or None if its code is gone from the cache."""
