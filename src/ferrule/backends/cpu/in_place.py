"""A large softmax or norm overwrites its input, if nothing else needs that, as with a language model's logits.

The kernel copies each row to scratch memory before it writes any of it.
"""

from __future__ import annotations

from dataclasses import replace
from typing import Any

from ferrule.ir.sizes import hint
from ferrule.lower.kernels import RowNormalize
from ferrule.lower.memory import lifetimes
from ferrule.lower.steps import Kernel, Plan, Step, with_leaves
from ferrule.lower.views import Address, Buffer, dense_view

LEAST_BYTES = 8 << 20


def _buffers(step: Step) -> tuple[Buffer, Buffer] | None:
    """The input and the result of a large `RowNormalize`, if they lie alike."""
    if not isinstance(kernel := step.action, RowNormalize) or (source := kernel.source.as_view()) is None:
        return None
    old, new = source.address.buffer, kernel.store.view.address.buffer
    is_alike = (source, kernel.store.view) == (dense_view(old, source.shape), dense_view(new, source.shape))
    if not is_alike or (old.dtype, old.count) != (new.dtype, new.count) or step.buffers.count(old) > 1:
        return None
    return (old, new) if hint(old.count) * old.dtype.itemsize >= LEAST_BYTES else None


def normalize_in_place(plan: Plan) -> Plan:
    found = {position: pair for position, step in enumerate(plan.steps) if (pair := _buffers(step))}
    if not found:
        return plan
    events, renamed = set(lifetimes(plan.steps)), dict[Buffer, Buffer]()
    marked = {buffer for step in plan.steps if not isinstance(step.action, Kernel) for buffer in step.buffers}
    for position, (old, new) in found.items():
        if {(False, old, position), (True, new, position)} <= events and marked.isdisjoint((old, new)):
            renamed[new] = renamed.get(old, old)

    def moved(leaf: Any) -> Any:
        return replace(leaf, buffer=renamed.get(leaf.buffer, leaf.buffer)) if isinstance(leaf, Address) else leaf

    steps = [
        step if renamed.keys().isdisjoint(step.buffers) else Step(with_leaves(step.action, moved), step.origins)
        for step in plan.steps
    ]
    return replace(plan, steps=steps)
