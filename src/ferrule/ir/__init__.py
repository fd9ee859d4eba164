"""Types, symbolic sizes, nodes, handles and graphs."""

from ferrule.ir.graph import Graph, Parameter, Result, parameter
from ferrule.ir.node import Input, Node, Op, Output, Tensor
from ferrule.ir.partial_shape import Dimension, PartialShape
from ferrule.ir.sizes import Shape, Size, Undecided
from ferrule.ir.types import Array, DType, OpaqueType, TensorType, Type

__all__ = [
    "Array",
    "DType",
    "Dimension",
    "Graph",
    "Input",
    "Node",
    "Op",
    "OpaqueType",
    "Output",
    "Parameter",
    "PartialShape",
    "Result",
    "Shape",
    "Size",
    "Tensor",
    "TensorType",
    "Type",
    "Undecided",
    "parameter",
]
