"""The kernels that a program runs, by the labels that profiles show."""

import importlib
import pkgutil
from functools import cache

from ferrule import backends
from ferrule.lower.steps import Kernel


def steps_of(program, feeds):
    return [step for step, _, _ in program._trace(feeds)]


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
