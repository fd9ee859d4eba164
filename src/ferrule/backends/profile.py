"""What a profile says about a step, on any device."""

from __future__ import annotations

from ferrule.backends.device import StepInfo
from ferrule.ir.sizes import product
from ferrule.lower.steps import Kernel, Step
from ferrule.lower.views import Address


def step_info(kernel: Kernel, step: Step) -> StepInfo:
    shape = kernel.store.view.shape
    # A table that is only looked up in is not read through.
    loads = [*kernel.store.epilogue.loads, *getattr(getattr(kernel, "source", None), "loads", ())]
    tables = {load.source.buffer for load in loads if load.indexed and isinstance(load.source, Address)}
    traffic = sum(
        (product(shape) if each in tables else each.count) * each.dtype.itemsize for each in set(step.buffers)
    )
    nodes = tuple(origin for origin in step.origins if not origin.startswith(("Constant", "initializer")))
    return StepInfo(kernel.description, shape, nodes, kernel.operations, traffic)
