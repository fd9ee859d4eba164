"""What a kernel's emit function builds on, whatever the device: arguments, a grid of work, and vector loops."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager
from typing import Any

from ferrule.ir import DType, Shape, Size
from ferrule.ir.sizes import Expression
from ferrule.llvm.builder import Builder, Index, Pointer, Value
from ferrule.llvm.target import Target
from ferrule.lower.formula import ErrorSite, Formula
from ferrule.lower.views import Address, View


class Emitter(ABC):
    """Builds the code of one kernel.

    Addresses and symbolic sizes become the kernel's arguments when they are first asked for. The work is a grid of
    units, which may run in any order and at the same time.
    """

    def __init__(self, builder: Builder, target: Target) -> None:
        self.builder, self.target = builder, target
        # The value of each argument so far.
        self.loaded: dict[Address | Expression, Any] = {}

    @abstractmethod
    def pointer(self, address: Address) -> Pointer:
        """An address, as an argument of the kernel."""

    @abstractmethod
    def size(self, size: Size) -> Any:
        """A fixed size as an int, and a symbolic one as an argument of the kernel."""

    @abstractmethod
    def scratch(self, dtype: DType, count: Size) -> Pointer:
        """Aligned memory that no other thread uses."""

    @abstractmethod
    def each_unit(self, shape: Shape, cost: Size) -> AbstractContextManager[list[Any]]:
        """Run the body for each position in a grid of units, which cost about `cost` cycles each."""

    @abstractmethod
    def unflatten(self, index: Any, shape: Shape) -> list[Any]:
        """The position of the element that is number `index` in row-major order."""

    @abstractmethod
    def fail(self, bad: Value, site: ErrorSite, value: Value, extent: Index) -> None:
        """If any lane is `bad`, stop and report its `value`."""

    def offset(self, position: Sequence[Index], strides: Shape) -> Any:
        total: Any = 0
        for index, stride in zip(position, strides, strict=False):
            if stride != 0:
                total = total + index * self.size(stride)
        return total

    def at(self, view: View, position: Sequence[Index]) -> Pointer:
        """The address of an element. Axes that `position` leaves out are at 0."""
        return self.pointer(view.address) + self.offset(position, view.strides)

    def each_vector(self, count: Any, lanes: int, body: Callable[[Any, int], None], unroll: int = 1) -> None:
        """Call `body(start, width)` to cover `count` elements.

        What whole vectors leave is one narrower vector, or single elements if the count is open. No mask is needed,
        which NEON lacks and AVX2 is slow to store through.
        """
        builder, step = self.builder, lanes * unroll
        whole = count // step * step
        if not isinstance(whole, int) or whole:
            with builder.loop(0, whole, step) as start:
                for offset in range(0, step, lanes):
                    body(start + offset, lanes)
        if isinstance(count, int):
            for start in range(whole, count, lanes):
                body(start, min(lanes, count - start))
            return
        if unroll > 1:
            with builder.loop(whole, whole := count // lanes * lanes, lanes) as start:
                body(start, lanes)
        with builder.loop(whole, count) as start:
            body(start, 1)

    def lanes_for(self, *formulas: Formula) -> int:
        return self.target.lanes(max(formula.dtype.itemsize for formula in formulas))
