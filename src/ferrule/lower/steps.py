"""Steps: kernels on buffers, in the order in which they run."""

from __future__ import annotations

import dataclasses
from collections import Counter
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from functools import cache, cached_property
from typing import Any, ClassVar

from ferrule.ir import Size
from ferrule.ir.sizes import Expression, Symbol, hint, product
from ferrule.lower.formula import EpilogueInput, ErrorSite, Formula, Load
from ferrule.lower.markers import Marker, Register, Require
from ferrule.lower.views import Address, Buffer, View, coalesced, dense_strides, inverse, memory_order, permuted

# A pointwise kernel vectorises well if its rows are this long and its loads skip few elements between lanes.
SHORTEST_RUN, MOST_GAPS = 16, 3
# Fewer elements than this do not pay for a transposing step of their own.
LEAST_TRANSPOSED = 4096


@dataclass(frozen=True)
class Store:
    """A kernel's output: it passes each element that it computes through `epilogue` and writes the result to `view`."""

    epilogue: Formula
    view: View

    @staticmethod
    def plain(view: View) -> Store:
        """A store with no epilogue yet."""
        return Store(Formula(view.shape, (EpilogueInput(view.dtype),)), view)

    @property
    def copied(self) -> View | None:
        """What it copies, if that is all that it does."""
        return self.epilogue.as_view() if len(self.epilogue.terms) == 1 else None


@dataclass(frozen=True)
class Kernel:
    """A description of one loop nest, which a device turns into code.

    Kernels are frozen dataclasses. Two that differ only in addresses and error sites share their code.
    """

    # Its name in profiles and in tuning files, which must not change when the class is renamed.
    label: ClassVar[str]

    store: Store

    @property
    def description(self) -> str:
        """The label, and whatever else a profile should say about this kernel."""
        return self.label

    @property
    def written(self) -> tuple[View, ...]:
        return (self.store.view,)

    @property
    def operations(self) -> Size:
        """Two for each multiply-add of the direct algorithm. Kernels that memory bounds count none."""
        return 0


@dataclass(frozen=True)
class Pointwise(Kernel):
    """An elementwise kernel or a copy. Its whole computation is the formula in its store."""

    label = "Pointwise"


@dataclass(frozen=True)
class InPlaceKernel(Kernel):
    """A kernel that changes what is already in its view, so that no epilogue can follow it."""


@dataclass(eq=False)
class Step:
    action: Kernel | Marker
    origins: tuple[str, ...] = ()

    @cached_property
    def buffers(self) -> list[Buffer]:
        """Every buffer that it touches, once for each mention."""
        return [leaf.buffer for leaf in leaves(self.action) if isinstance(leaf, Address)]


@dataclass
class Plan:
    steps: list[Step]
    inputs: list[Register]
    outputs: list[Register]


@cache
def _field_names(kind: type) -> tuple[str, ...]:
    is_record = dataclasses.is_dataclass(kind) and kind not in (Buffer, Expression, Symbol, Require)
    return tuple(field.name for field in dataclasses.fields(kind)) if is_record else ()


# Fields of these types hold no address and no error site. Looking into them is most of the cost of a search.
_PLAIN = {
    "int",
    "bool",
    "str",
    "float",
    "bytes",
    "Size",
    "Shape",
    "DType",
    "int | None",
    "Size | None",
    "tuple[int, ...]",
}


@cache
def _inner_fields(kind: type) -> tuple[str, ...]:
    return (
        tuple(field.name for field in dataclasses.fields(kind) if field.type not in _PLAIN)
        if _field_names(kind)
        else ()
    )


def leaves(value: Any) -> Iterator[Address | ErrorSite]:
    """The addresses and sites anywhere inside a kernel."""
    stack = [value]
    while stack:
        value = stack.pop()
        if isinstance(value, Address | ErrorSite):
            yield value
        elif isinstance(value, tuple):
            stack += [item for item in value if type(item) is not int]
        else:
            stack += [getattr(value, name) for name in _inner_fields(value.__class__)]


def symbols_of(value: Any) -> set[Symbol]:
    """The symbols anywhere inside a kernel or a marker."""
    found, stack = set[Symbol](), [value]
    while stack:
        value = stack.pop()
        if isinstance(value, Expression):
            found |= value.symbols
        else:
            stack += value if isinstance(value, tuple) else [getattr(value, x) for x in _field_names(value.__class__)]
    return found


def with_leaves(value: Any, change: Callable[[Address | ErrorSite], Any]) -> Any:
    """A copy of a kernel in which `change` has replaced each address and error site."""
    if isinstance(value, Address | ErrorSite):
        return change(value)
    if isinstance(value, tuple):
        return tuple([item if type(item) is int else with_leaves(item, change) for item in value])
    if not (inner := _inner_fields(kind := value.__class__)):
        return value
    parts = [(name in inner, getattr(value, name)) for name in _field_names(kind)]
    return kind(*[with_leaves(part, change) if is_inner else part for is_inner, part in parts])


def fuse_epilogues(steps: list[Step]) -> list[Step]:
    """Epilogue fusion: fold each pointwise step into a kernel whose result only it reads.

    The fused kernel runs where the pointwise step stood, since that step's other inputs may not exist earlier.
    """
    mentions = Counter(buffer for step in steps for buffer in step.buffers)
    writers: dict[Buffer, Step] = {}
    result: dict[Step, int] = {}
    for position, step in enumerate(steps):
        if not isinstance(step.action, Kernel):
            writers.clear()  # Nothing moves past a marker.
        elif isinstance(step.action, Pointwise):
            candidates = [
                (writers[load.source.buffer], load)
                for load in step.action.store.epilogue.loads
                # Two mentions are the write and this load, so nothing else needs the buffer.
                if isinstance(load.source, Address)
                and load.source.buffer in writers
                and mentions[load.source.buffer] == 2
            ]
            for writer, load in sorted(candidates, key=lambda pair: -result[pair[0]]):
                assert isinstance(writer.action, Kernel)
                store = _joined(writer.action.store, load, step.action.store)
                if store is not None and _is_worth_joining(writer.action, step.action, store):
                    del result[writer]
                    origins = tuple(dict.fromkeys(writer.origins + step.origins))
                    step = Step(replace(writer.action, store=store), origins)
                    break
        if isinstance(step.action, Kernel) and not isinstance(step.action, InPlaceKernel):
            writers[step.action.store.view.address.buffer] = step
        result[step] = position
    return list(result)


def _is_worth_joining(first: Kernel, second: Pointwise, joined: Store) -> bool:
    """Two pointwise steps that compute were kept apart on purpose. A copy is fused unless that spoils vector loads."""
    if not isinstance(first, Pointwise):
        return not _goes_across(joined)
    if joined.copied is not None or gathers_across(joined):
        return joined.copied is not None
    if first.store.copied is None and second.store.copied is None:
        return False
    order = memory_order(joined.view.shape, joined.view.strides)
    strides = [permuted(load.strides, order) for load in (*Formula.of(joined.view).loads, *joined.epilogue.loads)]
    shape, merged = coalesced(permuted(joined.view.shape, order), strides)
    gaps = sum(max(abs(hint(each[-1])) - 1, 0) for each in merged)
    return hint(shape[-1]) >= SHORTEST_RUN and gaps <= MOST_GAPS


def gathers_across(store: Store) -> bool:
    """Whether a pointwise step would gather single elements of rows that, stored in their own order, load whole."""
    shape, strides, formula = store.view.shape, store.view.strides, store.epilogue
    if not any(load.indexed for load in formula.loads) or hint(product(shape)) < LEAST_TRANSPOSED:
        return False
    natural = [axis for axis in formula.natural_order() if shape[axis] != 1]
    is_in_rows = bool(natural) and any(load.indexed and load.strides[natural[-1]] == 1 for load in formula.loads)
    return is_in_rows and strides[natural[-1]] != 1 and 1 in strides and hint(shape[natural[-1]]) >= SHORTEST_RUN


def _goes_across(store: Store) -> bool:
    """Whether each lane of an epilogue would touch a cache line of its own. A transposing kernel does that better."""
    shape = store.view.shape
    if not shape or hint(shape[-1]) < SHORTEST_RUN or hint(product(shape)) < LEAST_TRANSPOSED:
        return False
    loads = [load for load in store.epilogue.loads if isinstance(load.source, Address) and not load.indexed]
    return any(
        hint(strides[-1]) >= SHORTEST_RUN and 1 in strides and hint(shape[strides.index(1)]) >= SHORTEST_RUN
        for strides in (store.view.strides, *(load.strides for load in loads))
    )


def _joined(first: Store, load: Load, second: Store) -> Store | None:
    """One store that does both, if `load` reads each element that `first` writes exactly once."""
    written, shape = first.view, second.view.shape
    if written.address.buffer.kind != "temporary" or load.indexed or load.source != written.address:
        return None
    own_order, their_order = memory_order(written.shape, written.strides), memory_order(shape, load.strides)
    dense = written.strides == dense_strides(written.shape, own_order)
    if not dense or load.strides != dense_strides(shape, their_order) or product(shape) != product(written.shape):
        return None
    # Both walk one buffer from end to end, so their axes line up once each is in memory order.
    target = permuted(written.shape, own_order)
    marked = second.epilogue.replacing(load, Formula(shape, (EpilogueInput(load.dtype),)))
    epilogue, view = (
        marked.transposed(their_order).reshaped(target),
        second.view.transposed(their_order).reshaped(target),
    )
    if epilogue is None or view is None:
        return None
    epilogue = epilogue.transposed(inverse(own_order)).replacing(EpilogueInput(load.dtype), first.epilogue)
    return Store(epilogue, view.transposed(inverse(own_order)))
