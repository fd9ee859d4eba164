"""The compiler: from a graph to an artifact, on any device.

    specialise -> rewrite -> lower -> emit

It reads the graph and changes nothing else. Loading an artifact, and keeping it, are the caller's business.
"""

from __future__ import annotations

import os
from dataclasses import replace

from ferrule.backends.device import Device, LowerAgain
from ferrule.compiler.inputs import specialized
from ferrule.compiler.log import ProgressLine
from ferrule.compiler.request import NeedsInputs, Observer, Request
from ferrule.errors import UnsupportedError
from ferrule.ir import Graph
from ferrule.ir.sizes import UnknownSize, knowing
from ferrule.lower.printing import verify
from ferrule.runtime.artifact import Artifact
from ferrule.runtime.values import content_digest


def build(graph: Graph, device: Device, request: Request, observer: Observer, progress: ProgressLine) -> Artifact:
    """Raises `NeedsInputs` if that cannot be done before a run."""
    while True:
        try:
            return _build(graph, device, request, observer, progress)
        except NeedsInputs as need:
            positions = {int(value.op.label) for value in need.pinned}  # type: ignore[attr-defined]
            if request.arguments is None or positions <= request.pinned:
                raise
            request = replace(request, pinned=request.pinned | positions)
        except UnknownSize as question:  # A kernel must know a size that depends on data.
            if not request.looks_ahead:
                raise UnsupportedError(f"code cannot be compiled while {question}; fix it with shapes=") from question
            request = replace(request, looks_ahead=False)
        except LowerAgain:
            pass


def _build(graph: Graph, device: Device, request: Request, observer: Observer, progress: ProgressLine) -> Artifact:
    progress.show("working out sizes")
    region = specialized(graph, device, request)
    observer.specialized(region)

    progress.show("rewriting the graph")
    for each in region.nested():
        with knowing(each.constraints):
            device.rewrite(each.graph)
    observer.rewritten(region)

    symbols = region.constraints.symbols
    symbols.is_lowered = True
    try:
        with knowing(region.constraints):
            progress.show("packing weights")
            plan = device.lower(region)
            if os.environ.get("FERRULE_GUARD") == "1":
                verify(plan)
            observer.planned(plan)
            artifact = device.emit(plan, lambda done, total: progress.show(f"compiling kernel {done + 1} of {total}"))
    except UnknownSize as question:
        if request.arguments is None and question.size.symbols <= symbols.examples.keys():
            raise NeedsInputs(f"a kernel depends on the value of {question.size}") from None
        raise
    arguments = request.arguments or ()
    return replace(artifact, pinned=[(index, content_digest(arguments[index])) for index in sorted(request.pinned)])
