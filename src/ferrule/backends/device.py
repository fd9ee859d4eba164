"""What the compiler asks of a device that generates code."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any, Protocol

if TYPE_CHECKING:
    from ferrule.backends.tuning import Tuning
    from ferrule.ir import Array, Graph, Node, Output
    from ferrule.lower.control import Region
    from ferrule.lower.steps import Plan
    from ferrule.ops.opaque import Host
    from ferrule.runtime.artifact import Artifact
    from ferrule.runtime.executable import Executable
    from ferrule.runtime.values import DeviceArray

# Is told how many kernels are done, and how many there are.
Progress = Callable[[int, int], None]


class LowerAgain(Exception):
    """The device has learnt that it needs other kernels than those of this plan."""


class Device(Protocol):
    """`compiler.pipeline.build` calls these in order. Opening one and `load` should import no more than they must."""

    # All that decides what is built from a graph.
    identity: str
    tuning: Tuning

    def supports(self, node: Node) -> bool:
        """Whether the device can take this node. Any other runs on the host."""

    def expansion(self, op: Host, inputs: Sequence[Output]) -> Callable[..., Sequence[Output]] | None:
        """What builds this host op's results from ops that the device can take, if anything does."""

    def rewrite(self, graph: Graph) -> None:
        """Run the passes on the graph of one region, in place."""

    def lower(self, region: Region) -> Plan: ...

    def emit(self, plan: Plan, progress: Progress) -> Artifact: ...

    def load(self, artifact: Artifact) -> Executable: ...


class Accelerator(ABC):
    """A device whose executables also take `DeviceArray`s, and return them without waiting."""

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
