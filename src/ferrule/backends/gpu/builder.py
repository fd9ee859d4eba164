"""The few things that a kernel needs beyond `llvm.builder`. Each printer is a subclass."""

from __future__ import annotations

from abc import ABC, abstractmethod

from ferrule.backends.gpu.target import GpuTarget
from ferrule.ir import DType
from ferrule.llvm.builder import Builder, Pointer, Value

# Before a function's name in a formula, this asks for the device's own version and not for `llvm.maths`.
BUILT_IN = "built_in_"


class GpuBuilder(Builder, ABC):
    """One kernel, run by a one-dimensional grid of groups of `group` work-items.

    Templates keep to scopes: a value that is made inside a `when` or a loop is not used after it. `finish` ends one
    work-item, and its result means nothing. No barrier may follow a `finish` that only some of a group take.
    """

    def __init__(self, target: GpuTarget) -> None:
        super().__init__(target, 0)
        self.group = 1

    @abstractmethod
    def pointer_argument(self, dtype: DType) -> Pointer:
        """The kernel's next argument: a place in global memory."""

    @abstractmethod
    def size_argument(self) -> Value:
        """The kernel's next argument: an int64."""

    @abstractmethod
    def group_id(self) -> Value:
        """As int64."""

    @abstractmethod
    def local_id(self) -> Value:
        """As int64."""

    @abstractmethod
    def local_array(self, dtype: DType, count: int) -> Pointer:
        """Memory that the group shares, aligned to 16 bytes."""

    @abstractmethod
    def private_array(self, dtype: DType, count: int) -> Pointer:
        """Memory of one work-item. It becomes registers if every index is a constant."""

    @abstractmethod
    def barrier(self) -> None:
        """Wait for the whole group, and see what it has written to local memory."""

    @abstractmethod
    def claim(self, flag: Pointer) -> Value:
        """Atomically change a global int32 from 0 to 1, and return whether this work-item did."""

    @abstractmethod
    def text(self) -> str:
        """The kernel, named `main`, in the form that the driver loads."""

    def either(self, condition: Value, then: Pointer, otherwise: Pointer) -> Pointer:
        """One of two places in global memory."""
        return Pointer(self, then.dtype, self.name(f"select {condition}, {then}, {otherwise}"))
