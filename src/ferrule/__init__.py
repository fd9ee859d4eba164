"""A neural-network compiler in pure Python."""

from ferrule import ops
from ferrule.ir import Graph, parameter
from ferrule.version import __version__

__all__ = ["Graph", "__version__", "ops", "parameter"]
