"""A neural-network compiler in pure Python."""

from typing import TYPE_CHECKING

from ferrule import errors
from ferrule.errors import FerruleError
from ferrule.imports import lazy_names
from ferrule.version import __version__

if TYPE_CHECKING:
    from ferrule import ops
    from ferrule.api import build, compile, load, save
    from ferrule.autodiff import grad
    from ferrule.compiler import Program
    from ferrule.compiler.validation import validate
    from ferrule.generation import TextGenerator
    from ferrule.ir import Dimension, Graph, Input, Node, Output, PartialShape, parameter
    from ferrule.quantization import quantize
else:
    __getattr__, __dir__ = lazy_names(
        __name__,
        {
            **{name: name for name in ("formats", "ops", "rewrite")},
            **dict.fromkeys(["build", "compile", "load", "save"], "api"),
            "grad": "autodiff",
            "Program": "compiler",
            "TextGenerator": "generation",
            "quantize": "quantization",
            "validate": "compiler.validation",
            **dict.fromkeys(["Dimension", "Graph", "Input", "Node", "Output", "PartialShape", "parameter"], "ir"),
        },
    )


__all__ = [
    "Dimension",
    "FerruleError",
    "Graph",
    "Input",
    "Node",
    "Output",
    "PartialShape",
    "Program",
    "TextGenerator",
    "__version__",
    "build",
    "compile",
    "errors",
    "grad",
    "load",
    "ops",
    "parameter",
    "quantize",
    "save",
    "validate",
]
