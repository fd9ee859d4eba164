"""Importing this fills the table of ND4J's ops."""

from ferrule.formats.samediff.entries import arithmetic, flow_ops, indexing, layers, movement, reductions, tensor_arrays

__all__ = ["arithmetic", "flow_ops", "indexing", "layers", "movement", "reductions", "tensor_arrays"]
