"""The kernels that a program runs, by the labels that profiles show."""

import importlib
import pkgutil
from functools import cache

from ferrule import backends
from ferrule.backends.cpu import Cpu
from ferrule.backends.cpu.codegen import Generator
from ferrule.compiler.inputs import specialized
from ferrule.compiler.request import Request
from ferrule.ir.sizes import knowing
from ferrule.lower.steps import Kernel


def steps_of(program, feeds):
    program.launch(feeds, trace=(trace := []))
    return [step for step, _, _ in trace]


def kernels_of(program, feeds):
    """Each step's label, which may be followed by a space and a detail such as the weights' type."""
    return [step.kernel for step in steps_of(program, feeds)]


@cache
def all_labels():
    for module in pkgutil.walk_packages(backends.__path__, f"{backends.__name__}."):
        if "kernels" in module.name or "tensor_cores" in module.name:
            importlib.import_module(module.name)
    kinds = [Kernel]
    for kind in kinds:
        kinds += kind.__subclasses__()
    return {kind.label for kind in kinds if hasattr(kind, "label")}


def uses(label, steps):
    """A label that no kernel has is an error, since a test of its absence could never fail."""
    assert label in all_labels(), f"{label} is none of {sorted(all_labels())}"
    return any(step.kernel.partition(" ")[0] == label for step in steps)


def functions_for(graph, target, half=False, has_amx=False):
    """The IR of every function that the graph needs on a processor, which need not be this one."""
    device = Cpu(2, half)
    device.target, device.has_amx = target, has_amx
    region = specialized(graph, device, Request())
    with knowing(region.constraints):
        device.rewrite(region.graph)
        kernels = [step.action for step in device.lower(region).steps if isinstance(step.action, Kernel)]
        return list(dict.fromkeys(text for each in kernels for text in Generator(target).launch(each).functions))
