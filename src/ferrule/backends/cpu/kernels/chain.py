"""Neighbouring kernels run block by block, so that what passes between them stays in a core's cache.

    for each block of rows (parallel):
        for each kernel of the chain: run it on that block, on this thread

Any kernel that treats its rows apart can be a link: a norm or a formula around a product, or the two products of a
feed-forward block. One may be a depthwise convolution, and the links before that also compute the lines that its
window overlaps. What only the chain reads lies in scratch memory.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any, ClassVar

from ferrule.backends.cpu.emitter import CpuEmitter
from ferrule.backends.cpu.kernels.conv.depthwise import DepthwiseWindow
from ferrule.codegen import scalar
from ferrule.ir import DType, Shape, Size
from ferrule.ir.sizes import Symbol, fresh_symbol, product
from ferrule.llvm.builder import Pointer
from ferrule.lower.steps import InPlaceKernel, Kernel
from ferrule.lower.views import Address

# Stands for the padding above a window kernel's first line, which falls from block to block.
LINES_ABOVE = fresh_symbol("lines above", True)


@dataclass(frozen=True)
class Link:
    """A kernel for the first block, and how far each of its addresses moves with each axis of the grid."""

    kernel: Kernel
    moves: tuple[tuple[Address, Shape], ...]


@dataclass(frozen=True)
class Lines:
    """How a window kernel's blocks lie in its input: the padding above the first, and the lines from one to the next.

    The `ahead` links before it compute the lines that a block reads, from a line no later than `last`.
    """

    above: int = 0
    step: int = 0
    ahead: int = 0
    last: int = 0


@dataclass(frozen=True)
class Chain(InPlaceKernel):
    """The grid is (items, blocks in an item). Each of `private` stands for so many elements of scratch memory."""

    label = "Chain"
    reveals: ClassVar[frozenset[Symbol]] = LINES_ABOVE.symbols

    links: tuple[Link, ...]
    grid: Shape
    private: tuple[tuple[Address, int], ...]
    lines: Lines

    @property
    def description(self) -> str:
        return f"{self.label} of {', '.join(link.kernel.description for link in self.links)}"

    @property
    def operations(self) -> Size:
        return product(self.grid) * sum(link.kernel.operations for link in self.links)


class _LinkEmitter(CpuEmitter):
    """Emits a kernel inside the chain's loop. Its arguments and its scratch memory are the chain's."""

    def __init__(self, chain: CpuEmitter, local: Mapping[Any, Any]) -> None:
        self.__dict__.update(vars(chain))
        self.chain, self.local, self.cost = chain, local, 0

    def pointer(self, address: Address) -> Pointer:
        return self.local[address] if address in self.local else self.chain.pointer(address)

    def size(self, size: Size) -> Any:
        return self.local[size] if size in self.local else self.chain.size(size)

    def functions(self, texts: Sequence[str | None]) -> Pointer:
        return self.chain.functions(texts)

    def scratch(self, dtype: DType, count: Size) -> Pointer:
        return self.chain.scratch(dtype, count)

    @contextmanager
    def each_unit(self, shape: Shape, cost: Size) -> Iterator[list[Any]]:
        self.cost = product(shape) * cost
        with self.builder.loop(0, self.size(product(shape))) as unit:
            yield self.unflatten(unit, shape)


def emit_chain(templates: Mapping[type, Callable[[Any, CpuEmitter], None]], kernel: Chain, emitter: CpuEmitter) -> None:
    private = {address: emitter.scratch(scalar.memory_type(address.dtype), count) for address, count in kernel.private}
    builder, lines = emitter.builder, kernel.lines
    with emitter.each_unit(kernel.grid, 0) as (item, block):
        top = builder.value(block * lines.step - lines.above)
        first_line = builder.least(builder.greatest(top, 0), lines.last)
        for number, link in enumerate(kernel.links):
            position, own = (item, first_line if number < lines.ahead else block), link.kernel
            local: dict[Any, Any] = {x: emitter.pointer(x) + emitter.offset(position, steps) for x, steps in link.moves}
            local |= private
            local[LINES_ABOVE] = -top
            if isinstance(own, DepthwiseWindow) and lines.ahead:
                local[own.source.address] += -first_line * emitter.size(own.source.strides[1])
            templates[type(own)](own, inner := _LinkEmitter(emitter, local))
            emitter.cost += inner.cost
