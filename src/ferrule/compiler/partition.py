"""Cutting specialised nodes into what a device runs now, what the host runs next, and what must wait."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass

from ferrule.backends.device import Device
from ferrule.compiler.specialize import is_given
from ferrule.ir import Node, Output, Parameter
from ferrule.ir.node import ancestors
from ferrule.ops.known import is_settled
from ferrule.ops.opaque import Deferred


@dataclass
class Partition:
    on_host: list[Node]
    waiting: list[Node]
    # What the waiting nodes and the final results take from this stage. If nothing waits, the results themselves.
    handed_on: list[Output]
    # Values to ask of the device.
    from_device: list[Output]
    # Values that need no run.
    constant: list[Output]


def partition(device: Device, results: Sequence[Output]) -> Partition:
    order = ancestors(value.node for value in results)
    on_host: dict[Node, None] = {}
    waiting: set[Node] = set()
    constant: set[Node] = set()
    for node in order:
        needs = [source.node for source in node.sources] + node.after
        op = node.op
        if isinstance(op, Parameter):
            continue
        if any(other in waiting for other in needs):
            waiting.add(node)
        elif isinstance(op, Deferred):
            # A later stage would know no more than this one, so the host must work it out on the values themselves.
            if all(map(is_given, node.sources)) and not any(source.node.after for source in node.sources):
                on_host[node] = None
            else:
                waiting.add(node)
        elif op.pure and not op.opaque and not op.symbols and all(other in constant for other in needs):
            constant.add(node)
        elif op.opaque or not device.supports(node):
            on_host[node] = None
        elif any(other in on_host for other in needs):
            waiting.add(node)

    handed_on = list(results)
    if waiting:
        # Weights and sizes are rebuilt by the stage that reads them, so that it sees them as what they are.
        wanted = set(results)
        for node in reversed(order):
            rebuilt = node in constant or (len(node.tensors) == 1 and is_settled(node.output()))
            if node in waiting or (rebuilt and not wanted.isdisjoint(node.outputs)):
                waiting.add(node)
                wanted.update(node.sources)
        handed_on = sorted(value for value in wanted if value.node not in waiting)

    needed = dict.fromkeys([*handed_on, *(source for node in on_host for source in node.sources)])
    made_here = [value for value in needed if value.node not in on_host and not isinstance(value.op, Parameter)]
    return Partition(
        list(on_host),
        [node for node in order if node in waiting],
        handed_on,
        [value for value in made_here if value.node not in constant],
        [value for value in made_here if value.node in constant],
    )
