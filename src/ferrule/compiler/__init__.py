"""From a graph to a program: specialising, cutting into stages, and choosing a variant for each run."""

from ferrule.compiler.program import Program

__all__ = ["Program"]
