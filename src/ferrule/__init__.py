"""A neural-network compiler in pure Python."""

from importlib import import_module
from typing import Any

from ferrule import errors, ops
from ferrule.api import compile, load
from ferrule.compiler import Program
from ferrule.errors import FerruleError
from ferrule.ir import Dimension, Graph, Input, Node, Output, PartialShape, parameter
from ferrule.version import __version__

__all__ = [
    "Dimension",
    "FerruleError",
    "Graph",
    "Input",
    "Node",
    "Output",
    "PartialShape",
    "Program",
    "__version__",
    "compile",
    "errors",
    "grad",
    "load",
    "ops",
    "parameter",
    "save",
    "validate",
]

# Running a model needs none of these, so they are imported when first used.
_LAZY = {"grad": "autodiff", "save": "api", "validate": "compiler.validation"}


def __getattr__(name: str) -> Any:
    if name not in _LAZY:
        raise AttributeError(f"module 'ferrule' has no attribute {name!r}")
    return getattr(import_module(f"ferrule.{_LAZY[name]}"), name)
