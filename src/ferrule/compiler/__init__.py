"""From a graph to a program. `pipeline.py` is the compiler, and the rest decides when it runs and keeps its results."""

from ferrule.compiler.program import Program

__all__ = ["Program"]
