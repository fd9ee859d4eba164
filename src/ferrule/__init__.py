"""A neural-network compiler in pure Python."""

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
    "load",
    "ops",
    "parameter",
]
