"""Objects as a stored name with attributes, and back."""

from __future__ import annotations

import dataclasses
import re
from collections.abc import Callable
from functools import cache, partial
from types import MethodType
from typing import Any

import numpy as np

from ferrule.formats.native.vocabulary import Word, word_for
from ferrule.ir import Graph, Node, OpaqueType, TensorType
from ferrule.ir.sizes import Expression, Symbol, as_symbol
from ferrule.ir.types import renew_symbols
from ferrule.ops.opaque import Opaque
from ferrule.ops.random import Keys

# The classes that an attribute may have, by its annotation.
_SIZE, _TYPE = (int, Expression), (TensorType, OpaqueType)
_ALONE: dict[str, Any] = {"int": int, "bool": int, "float": (int, float), "str": str, "Size": _SIZE, "Type": _TYPE}
_ALONE |= {"DType": np.dtype, "DType | None": np.dtype | None, "Array": np.ndarray, "Array | None": np.ndarray | None}
_IN_TUPLE: dict[str, Any] = {"Shape": _SIZE, "tuple[int, ...]": int, "tuple[Type, ...]": _TYPE}
_IN_TUPLE |= {"tuple[Graph, ...]": Graph}


def bound_function(function: Callable[..., Any], arguments: tuple[Any, ...], keywords: dict[str, Any]) -> Any:
    return partial(function, *arguments, **keywords)


def number_range(start: int, stop: int, step: int) -> range:
    return range(start, stop, step)


@cache
def _fields(kind: type) -> dict[str, Any]:
    return {field.name: field.type for field in dataclasses.fields(kind) if field.init}


def as_record(item: Any) -> tuple[Word, dict[str, Any]] | None:
    """None if files have no word for it."""
    kind: type = type(item)
    if kind is MethodType:
        item = partial(item.__func__, item.__self__)
    if type(item) is partial:
        return ("Partial", 1), {"function": item.func, "arguments": item.args, "keywords": item.keywords}
    if kind is range:
        return ("Range", 1), {"start": item.start, "stop": item.stop, "step": item.step}
    if kind is re.Pattern:
        return (("Pattern", 1), {"pattern": item.pattern}) if item.flags & re.ASCII else None
    if (word := word_for(kind)) is None or not (kind is Keys or dataclasses.is_dataclass(item)):
        return None
    names = _fields(kind) if dataclasses.is_dataclass(item) else ["seed"]
    attributes = {name: _plain(getattr(item, name)) for name in names}
    if isinstance(item, Opaque):  # Its symbols mean "any size", and must not be taken for those of its regions.
        attributes["types"] = tuple(map(renew_symbols, item.types))
    return word, attributes


def _plain(attribute: Any) -> Any:
    """NumPy's numbers pass for Python's when an op is built."""
    if type(attribute) is tuple:
        return tuple(map(_plain, attribute))
    return attribute.item() if isinstance(attribute, np.integer | np.floating | np.bool_) else attribute


def check_attributes(maker: Any, attributes: dict[str, Any]) -> None:
    """Type rules trust an op's attributes to be what their annotations say."""
    annotations = _fields(maker) if dataclasses.is_dataclass(maker) else {}  # type: ignore[arg-type]
    for name, value in attributes.items():
        annotation = annotations.get(name)
        if annotation in _IN_TUPLE:
            fits = isinstance(value, tuple) and all(isinstance(item, _IN_TUPLE[annotation]) for item in value)
        else:
            fits = annotation not in _ALONE or isinstance(value, _ALONE[annotation])
        if not fits:
            raise TypeError(f"the attribute {name} of {maker.__name__} is not {annotation}")


def revealed_symbols(node: Node) -> list[Symbol]:
    """The sizes that are learnt by running `node`, in the order in which its result types mention them."""
    types = [tensor.type for tensor in node.tensors if isinstance(tensor.type, TensorType)] if node.op.opaque else []
    return [symbol for type in types for size in type.shape if (symbol := as_symbol(size)) is not None]
