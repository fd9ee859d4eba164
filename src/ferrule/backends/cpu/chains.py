"""Finding the neighbouring steps that gain from running as a `Chain`, and cutting their kernels into blocks."""

from __future__ import annotations

import math
from collections import Counter
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import replace
from itertools import combinations
from typing import Any

from ferrule.backends.cpu.kernels.chain import LINES_ABOVE, Chain, Lines, Link
from ferrule.backends.cpu.kernels.conv.depthwise import DepthwiseWindow
from ferrule.backends.cpu.kernels.gemm.driver import Gemm
from ferrule.ir import Shape, Size
from ferrule.ir.sizes import Expression, fixed, hint, product
from ferrule.lower.formula import Formula, Load
from ferrule.lower.kernels import RowNormalize
from ferrule.lower.steps import Kernel, Plan, Pointwise, Step, Store, leaves, with_leaves
from ferrule.lower.views import Address, Buffer, View, dense_strides, dense_view, memory_order

# Fewer rows would not pay for reading the weights again, and fewer blocks would not keep the threads even.
LEAST_ROWS, LEAST_BLOCKS = 48, 8
# A block should have this many lines for each that it shares with the next.
HALO_SHARE = 6
# What passes between two steps must be this many times the cache that a kernel may keep busy.
LEAST_SPILL = 4


class _Unfit(Exception):
    """These kernels cannot be cut into these blocks."""


class _Cutter:
    """Narrows one kernel's operands to the first block of a grid. A block is `span` steps of its second axis."""

    def __init__(self, grid: Shape, span: int) -> None:
        self.grid, self.span, self.moves = grid, span, dict[Address, Shape]()

    def formula(self, whole: Formula, block: Shape) -> Formula:
        cut = whole.reshaped((*self.grid, block[0] // self.span, *block[1:]))
        if cut is None or (first := cut.sliced(0, 0, 1).sliced(1, 0, self.span).reshaped(block)) is None:
            raise _Unfit
        for load in cut.loads:
            self.move(load.source, load.strides[:2])
        return first

    def move(self, source: Address | Size, steps: Shape) -> None:
        if self.moves.setdefault(source, steps) != steps if isinstance(source, Address) else steps != (0, 0):
            raise _Unfit

    def view(self, whole: View, block: Shape) -> View:
        return View(whole.address, block, self.formula(Formula.of(whole), block).loads[0].strides)

    def store(self, whole: Store, block: Shape) -> Store:
        return Store(self.formula(whole.epilogue, block), self.view(whole.view, block))


def _in_rows(step: Step) -> Kernel | None:
    """The step's kernel, if each row of its result needs only the same row of what it computes on."""
    match kernel := step.action:
        case Pointwise():
            order = memory_order(kernel.store.view.shape, kernel.store.view.strides)
            return Pointwise(Store(kernel.store.epilogue.transposed(order), kernel.store.view.transposed(order)))
        case Gemm() if type(kernel) is Gemm and not kernel.slides and product(kernel.right.shape[:-3]) == 1:
            return kernel if kernel.right.address.buffer.kind == "constant" and not kernel.live else None
        case DepthwiseWindow() if len(kernel.slides) == 2 and isinstance(kernel.slides[0].before, int):
            return kernel
    return kernel if type(kernel) is RowNormalize else None


def _link(kernel: Kernel, grid: Shape, rows: int, span: int = 1) -> Link:
    cutter, shape = _Cutter(grid, span), kernel.store.view.shape
    block: Shape = (rows, shape[-1])
    if isinstance(kernel, DepthwiseWindow):
        block, (down, across) = (1, rows // fixed(shape[2]), *shape[2:]), kernel.slides
        cutter.move(kernel.source.address, (kernel.source.strides[0], 0))
        kernel = replace(kernel, slides=(replace(down, before=LINES_ABOVE), across))
    elif isinstance(kernel, RowNormalize):
        kernel = replace(kernel, source=cutter.formula(kernel.source, block))
    elif isinstance(kernel, Gemm):
        left, right = cutter.view(kernel.left, (rows, kernel.left.shape[-1])), kernel.right
        blocking = replace(kernel.blocking, block=min(-(-rows // kernel.tile.rows), 64), keeps_panels=False)
        kernel = replace(kernel, left=left, right=View(right.address, right.shape[-3:], right.strides[-3:]))
        kernel = replace(kernel, blocking=blocking, key="")
    return Link(replace(kernel, store=cutter.store(kernel.store, block)), (*cutter.moves.items(),))


def _reads_own_rows(later: Link, earlier: Link) -> bool:
    """Whether a link reads nothing of an earlier one's buffer but the block that it has just written."""
    kernel, written = later.kernel, earlier.kernel.store.view
    address, source = written.address, getattr(kernel, "left", getattr(kernel, "source", kernel.store.epilogue))
    formulas = (kernel.store.epilogue, source if isinstance(source, Formula) else Formula.of(source))
    return kernel.store.view.address.buffer is not address.buffer and all(
        written.strides == dense_strides(written.shape)
        and (load, product(x.shape)) == (Load(address, dense_strides(x.shape)), product(written.shape))
        and dict(later.moves)[address] == dict(earlier.moves)[address]
        for x in formulas
        for load in x.loads
        if getattr(load.source, "buffer", None) is address.buffer
    )


def _links(kernels: Sequence[Kernel], grid: Shape, rows: int, span: int = 1) -> list[Link]:
    if any(product(kernel.store.view.shape[:-1]) != product(grid) * (rows // span) for kernel in kernels):
        raise _Unfit
    links = [_link(kernel, grid, rows, span) for kernel in kernels]
    if not all(_reads_own_rows(later, earlier) for earlier, later in combinations(links, 2)):
        raise _Unfit
    return links


def _block_rows(count: int, unit: int, most: int) -> int:
    """Whole blocks of whole units, with no more than `most` rows if that can be."""
    sizes = [rows for rows in range(unit, min(count, 4 * most) + 1, unit) if count % rows == 0 and rows >= LEAST_ROWS]
    if not sizes:
        raise _Unfit
    return max((rows for rows in sizes if rows <= most), default=sizes[0])


def _chain(kernels: Sequence[Kernel], mentions: Counter[Buffer], busy: int) -> Chain:
    windows = [number for number, kernel in enumerate(kernels) if isinstance(kernel, DepthwiseWindow)]
    ahead, rest = (kernels[: windows[0]], kernels[windows[0] :]) if windows else ([], kernels)
    shapes, head = [kernel.store.view.shape for kernel in kernels], rest[0]
    weights = sum(hint(x.right.address.buffer.count) * x.right.dtype.itemsize for x in kernels if isinstance(x, Gemm))
    if windows[1:] or weights > 2 * busy or not all(shape and isinstance(shape[-1], int) for shape in shapes):
        raise _Unfit
    inside = Counter(leaf.buffer for kernel in kernels for leaf in leaves(kernel) if isinstance(leaf, Address))
    buffers = [kernel.store.view.address.buffer for kernel in kernels[:-1]]
    private = {buffer for buffer in buffers if buffer.kind == "temporary" and inside[buffer] == mentions[buffer] > 1}
    total = product(head.store.view.shape[:-1])
    most = min(busy // (8 * max(fixed(shape[-1]) for shape in shapes)), hint(total) // LEAST_BLOCKS)
    if isinstance(head, DepthwiseWindow):
        items, height, width, _ = head.store.view.shape
        if not all(isinstance(size, int) for size in (height, width, *head.source.shape[1:])):
            raise _Unfit
        down, height, width = head.slides[0], fixed(height), fixed(width)
        halo = max((down.taps - 1) * down.dilation + 1 - down.stride, 0)
        least = -(-int(HALO_SHARE * halo) // down.stride) * width if ahead else 0
        rows = _block_rows(height * width, width, max(most, least))
        lines = Lines(fixed(down.before), rows // width * down.stride)
    else:
        # Blocks must be whole, so an open count of rows needs a fixed factor, as that of a batch of images has.
        count = math.gcd(*(factor for _, factor in total.terms)) if isinstance(total, Expression) else total
        items, rows, lines = total // max(count, 1), _block_rows(count, 1, most), Lines()
    links = _links(rest, grid := (items, total // items // rows if windows else count // rows), rows)
    if ahead:
        assert isinstance(head, DepthwiseWindow)
        (_, tall, wide, _), last = head.source.shape, ahead[-1].store.view
        span = min(lines.step + halo, fixed(tall))
        # They compute the lines between two blocks twice, so nothing else may need their results.
        is_hidden = all(buffer in private for buffer in buffers[: len(ahead)])
        later = Counter(leaf.buffer for kernel in rest for leaf in leaves(kernel) if isinstance(leaf, Address))
        is_source = head.source == dense_view(last.address.buffer, head.source.shape) and last == dense_view(
            last.address.buffer, last.shape
        )
        if (
            not (is_hidden and is_source and last.shape[-1] == head.source.shape[-1])
            or sum(later[x] for x in buffers[: len(ahead)]) != 1
        ):
            raise _Unfit
        if HALO_SHARE * halo > 1.5 * lines.step or span * fixed(product(head.source.shape[2:])) * 4 > 3 * busy:
            raise _Unfit
        links = [*_links(ahead, (items, tall), span * fixed(wide), span), *links]
        lines = replace(lines, ahead=len(ahead), last=fixed(tall) - span)
    views = [link.kernel.store.view for link in links if link.kernel.store.view.address.buffer in private]
    names = {view.address: Address(Buffer(view.dtype, 0)) for view in views}
    links = [replace(link, moves=tuple(move for move in link.moves if move[0] not in names)) for link in links]
    renamed: Any = with_leaves(tuple(links), lambda leaf: names.get(leaf, leaf))  # type: ignore[arg-type]
    scratch = tuple((names[view.address], fixed(product(view.shape))) for view in views)
    return Chain(Store.plain(kernels[-1].store.view), renamed, grid, scratch, lines)


def fuse_chains(plan: Plan, busy: int) -> Plan:
    """A step joins the chain before it if it reads that one's result, and the result is too large for the cache."""
    mentions = Counter(buffer for step in plan.steps for buffer in step.buffers)
    steps: list[Step] = []
    kernels: list[Kernel] = []
    for step in plan.steps:
        last = kernels[-1].store.view if kernels else None
        is_large = last is not None and hint(product(last.shape)) * last.dtype.itemsize >= LEAST_SPILL * busy
        if (
            (kernel := _in_rows(step)) is not None
            and last is not None
            and is_large
            and last.address.buffer in step.buffers
        ):
            with suppress(_Unfit):
                chain = _chain([*kernels, kernel], mentions, busy)
                steps[-1] = Step(chain, tuple(dict.fromkeys(steps[-1].origins + step.origins)))
                kernels.append(kernel)
                continue
        steps.append(step)
        kernels = [] if kernel is None else [kernel]
    return replace(plan, steps=steps)
