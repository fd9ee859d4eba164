"""Multi-output fusion: pointwise steps at the end of a plan that walk the same dense buffers run as one pass.

    for each `CHUNK` elements (parallel), and each vector of them:
        for each output: evaluate and store

An optimizer's update of weights and moments is the usual case. It then reads each gradient once.
"""

from __future__ import annotations

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, replace

from ferrule.backends.cpu.emitter import CpuEmitter
from ferrule.codegen.formulas import EpilogueWriter, formula_cost
from ferrule.codegen.loops import CHUNK
from ferrule.ir.sizes import ceil_divide, product
from ferrule.llvm.builder import Index
from ferrule.lower.formula import ErrorSite, Load
from ferrule.lower.steps import Kernel, Plan, Pointwise, Step, Store, leaves
from ferrule.lower.views import Address, Buffer, dense_view

# A formula up to this cost is computed again by each reader, which is quicker than a trip through memory.
CHEAP = 40


@dataclass(frozen=True)
class MultiOutputPointwise(Kernel):
    """Stores of one axis. Those in `earlier` come first, and a later one may read the element that they just wrote."""

    label = "MultiOutputPointwise"

    earlier: tuple[Store, ...]


def emit_multi_output(kernel: MultiOutputPointwise, emitter: CpuEmitter) -> None:
    stores, (count,) = (*kernel.earlier, kernel.store), kernel.store.view.shape
    lanes = emitter.lanes_for(*(store.epilogue for store in stores))
    cost = sum(formula_cost(store.epilogue) for store in stores) * (CHUNK // lanes)
    with emitter.each_unit((ceil_divide(count, CHUNK),), cost) as (piece,):
        writers, start = [EpilogueWriter(emitter, store, []) for store in stores], piece * CHUNK

        def write(column: Index, width: int) -> None:
            for writer in writers:
                writer.write(start + column, width)

        emitter.each_vector(emitter.builder.least(CHUNK, emitter.size(count) - start), lanes, write)


def _flat(step: Step) -> Store | None:
    """A pointwise step as one axis, if it fills a whole buffer and reads only scalars and whole buffers, in order."""
    if type(step.action) is not Pointwise or any(isinstance(leaf, ErrorSite) for leaf in leaves(step.action)):
        return None
    view, count = step.action.store.view, product(step.action.store.view.shape)
    epilogue, buffer = step.action.store.epilogue.reshaped((count,)), view.address.buffer
    if (
        epilogue is None
        or count == 1
        or buffer.kind == "input"
        or buffer.count != count
        or view != dense_view(buffer, view.shape)
    ):
        return None
    for load in epilogue.loads:
        if not isinstance(load.source, Address):
            return None
        is_whole = (load.strides, load.source.offset, load.source.buffer.count) == ((1,), 0, count)
        if not is_whole and load.strides != (0,):
            return None
    return Store(epilogue, dense_view(buffer, (count,)))


def _read(store: Store, stride: int) -> set[Buffer]:
    return {x.source.buffer for x in store.epilogue.loads if isinstance(x.source, Address) and x.strides == (stride,)}


def _joined(steps: Sequence[Step], stores: list[Store], mentions: Counter[Buffer]) -> Step:
    inside = Counter(buffer for step in steps for buffer in step.buffers)
    kept: list[Store] = []
    while stores:
        store, *stores = stores
        buffer = store.view.address.buffer
        if (
            buffer.kind == "temporary"
            and inside[buffer] == mentions[buffer] > 1
            and formula_cost(store.epilogue) <= CHEAP
        ):
            load = Load(store.view.address, (1,))
            stores = [replace(later, epilogue=later.epilogue.replacing(load, store.epilogue)) for later in stores]
        else:
            kept.append(store)
    return Step(
        MultiOutputPointwise(kept[-1], tuple(kept[:-1])),
        tuple(dict.fromkeys(x for step in steps for x in step.origins)),
    )


def fuse_multi_output(plan: Plan) -> Plan:
    """Each group of pointwise steps that share a buffer runs where the last of them stood."""
    mentions = Counter(buffer for step in plan.steps for buffer in step.buffers)
    steps, tail = list(plan.steps), list[Step]()
    while steps and type(steps[-1].action) is Pointwise:
        tail.append(steps.pop())
    flat = {step: _flat(step) for step in tail}
    result = []
    while tail:
        last, *others = tail
        members, stores, tail = [last], [store] if (store := flat[last]) else [], []
        passed: set[Buffer] = set()  # What a step cannot be moved past, if it writes there.
        overwritten: set[Buffer] = set()
        for step in others:
            store = flat[step]
            if store and stores and _may_join(store, stores, passed, overwritten):
                members, stores = [step, *members], [store, *stores]
            else:
                assert isinstance(step.action, Pointwise)
                tail.append(step)
                passed.update(step.buffers)
                overwritten.add(step.action.store.view.address.buffer)
        result.append(_joined(members, stores, mentions) if len(members) > 1 else last)
    return replace(plan, steps=[*steps, *reversed(result)])


def _may_join(store: Store, later: Sequence[Store], passed: set[Buffer], overwritten: set[Buffer]) -> bool:
    written, streams = store.view.address.buffer, _read(store, 1)
    shares = any((streams | {written}) & _read(other, 1) for other in later)
    is_stuck = written in passed or not overwritten.isdisjoint(streams | _read(store, 0))
    return shares and not is_stuck and not any(written in _read(other, 0) for other in later)
