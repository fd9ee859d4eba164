"""Turning what a caller passes into arrays that fit a graph's inputs, or saying why it does not."""

from __future__ import annotations

import difflib
from collections.abc import Collection, Iterable, Mapping, Sequence
from typing import Any

import numpy as np

from ferrule.backends.device import DeviceArray
from ferrule.compiler.stage import row_major, stand_in
from ferrule.errors import FeedError
from ferrule.ir import Array, DType, OpaqueType, Output, TensorType, Type
from ferrule.ir.graph import bind_symbols
from ferrule.ir.sizes import Size, Symbol, substitute
from ferrule.ir.types import STRING, is_float, type_of


def unknown_name(kind: str, name: Any, choices: Collection[str]) -> FeedError:
    close = difflib.get_close_matches(str(name), choices, 1)
    hint = f"did you mean {close[0]!r}?" if close else f"choose from {_listed(choices)}"
    return FeedError(f"the model has no {kind} named {name!r}; {hint}")


def missing_inputs(names: Collection[str]) -> FeedError:
    return FeedError(f"no value was given for the input{'s' * (len(names) > 1)} {_listed(names)}")


def _listed(names: Collection[str]) -> str:
    shown = [repr(name) for name, _ in zip(names, range(12), strict=False)]
    return ", ".join(shown) + (f" and {len(names) - len(shown)} more" if len(names) > len(shown) else "") or "none"


def as_argument(name: str, type: Type, value: Any) -> Any:
    """A feed in the form that stages take. Arrays are never converted to another element type."""
    if isinstance(type, OpaqueType) and type.kind != "tensor":
        if (value is None and type.kind != "sequence") or (isinstance(value, dict) and type.kind != "sequence"):
            return value
        if isinstance(value, list | tuple) and type.kind != "map":
            return [item if isinstance(item, dict) else _as_tensor(name, type.dtype, item) for item in value]
        if type.kind in ("sequence", "map"):
            expected = "list" if type.kind == "sequence" else "dict"
            raise FeedError(f"input {name!r} is a {type.kind}, but got {value.__class__.__name__}; pass a {expected}")
    return _as_tensor(name, type.dtype, value)


def _as_tensor(name: str, dtype: DType | None, value: Any) -> Any:
    if isinstance(value, DeviceArray):
        if dtype is not None and value.dtype != dtype:
            raise _wrong_element_type(name, dtype, value)
        return value
    try:
        if hasattr(value, "__dlpack__") and not isinstance(value, np.ndarray):
            array = np.from_dlpack(value)
        else:
            array = np.asarray(value)
    except (TypeError, ValueError, BufferError, RuntimeError) as error:
        raise FeedError(f"input {name!r} cannot be read as an array in main memory: {error}") from None
    if array.dtype.kind in "US":
        array = (np.char.decode(array.astype(np.bytes_)) if array.dtype.kind == "S" else array).astype(STRING)
    elif array.dtype == STRING and dtype != STRING:
        raise FeedError(f"input {name!r} needs an array of numbers, but got {value.__class__.__name__}")
    elif dtype is not None and isinstance(value, list | tuple | int | float) and not isinstance(value, np.generic):
        # Python's numbers have no width, so they take the input's, if they survive it.
        with np.errstate(all="ignore"):
            converted = array.astype(dtype)
        if not array.size or (dtype != STRING and (is_float(dtype) or np.array_equal(converted, array))):
            array = converted
    elif not array.dtype.isnative:
        array = array.astype(array.dtype.newbyteorder("="))
    if dtype is not None and array.dtype != dtype:
        raise _wrong_element_type(name, dtype, array)
    return row_major(array)


def _wrong_element_type(name: str, dtype: DType, array: Array | DeviceArray) -> FeedError:
    if dtype == STRING:
        return FeedError(f"input {name!r} must hold strings, but holds {array.dtype.name}")
    return FeedError(f"input {name!r} must be {dtype.name}, but is {array.dtype.name}; convert it with astype()")


def check_shapes(inputs: Mapping[str, Output], arguments: Sequence[Any]) -> None:
    sizes: dict[Symbol, Size] = {}
    for value, argument in zip(inputs.values(), arguments, strict=True):
        bind_symbols(value.type, type_of(stand_in(argument)), sizes)
    for (name, value), argument in zip(inputs.items(), arguments, strict=True):
        if isinstance(value.type, TensorType):
            _check_shape(name, value.type, argument.shape, (substitute(size, sizes) for size in value.shape))


def _check_shape(name: str, type: TensorType, shape: tuple[int, ...], expected: Iterable[Size]) -> None:
    def refuse(reason: str) -> FeedError:
        return FeedError(f"input {name!r} is {type}, but got the shape {list(shape)}: {reason}")

    if len(shape) != type.rank:
        raise refuse(f"rank {len(shape)} instead of {type.rank}; reshape it")
    for axis, (size, wanted) in enumerate(zip(shape, expected, strict=True)):
        if size != wanted:
            raise refuse(f"axis {axis} has size {size} and must have {wanted}")
