"""Turning what a caller passes into arrays that fit a graph's inputs, or saying why it does not."""

from __future__ import annotations

from collections.abc import Collection, Mapping, Sequence
from typing import TYPE_CHECKING, Any

import numpy as np

from ferrule.compiler.interface import InputType
from ferrule.errors import FeedError
from ferrule.forking import no_fork
from ferrule.runtime.dlpack import from_dlpack
from ferrule.runtime.values import DeviceArray, row_major

if TYPE_CHECKING:
    from ferrule.ir import Array, DType, Type

STRING = np.dtype(object)


def unknown_name(kind: str, name: Any, choices: Collection[str]) -> FeedError:
    with no_fork():
        import difflib

    close = difflib.get_close_matches(str(name), choices, 1)
    hint = f"did you mean {close[0]!r}?" if close else f"choose from {_listed(choices)}"
    return FeedError(f"the model has no {kind} named {name!r}; {hint}")


def missing_inputs(names: Collection[str]) -> FeedError:
    return FeedError(f"no value was given for the input{'s' * (len(names) > 1)} {_listed(names)}")


def _listed(names: Collection[str]) -> str:
    shown = [repr(name) for name, _ in zip(names, range(12), strict=False)]
    return ", ".join(shown) + (f" and {len(names) - len(shown)} more" if len(names) > len(shown) else "") or "none"


def is_ready(value: Any, dtype: DType | None) -> bool:
    """Whether native code can read it as it is."""
    return type(value) is np.ndarray and value.dtype is dtype and (flags := value.flags).c_contiguous and flags.aligned


def as_argument(name: str, type: Type | InputType, value: Any) -> Any:
    """A feed in the form that executables take. Arrays are never converted to another element type."""
    if (kind := getattr(type, "kind", "tensor")) != "tensor":
        if (value is None and kind != "sequence") or (isinstance(value, dict) and kind != "sequence"):
            return value
        if isinstance(value, (list, tuple)) and kind != "map":
            dtype = type.dtype
            return [x if is_ready(x, dtype) or isinstance(x, dict) else _as_tensor(name, dtype, x) for x in value]
        if kind in ("sequence", "map"):
            expected = "list" if kind == "sequence" else "dict"
            raise FeedError(f"input {name!r} is a {kind}, but got {value.__class__.__name__}; pass a {expected}")
    return _as_tensor(name, type.dtype, value)


def _as_tensor(name: str, dtype: DType | None, value: Any) -> Any:
    if isinstance(value, DeviceArray):
        if dtype is not None and value.dtype != dtype:
            raise _wrong_element_type(name, dtype, value)
        return value
    try:
        if hasattr(value, "__dlpack__") and not isinstance(value, np.ndarray):
            array = from_dlpack(value)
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
        if not array.size or (dtype != STRING and ("float" in dtype.name or np.array_equal(converted, array))):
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


def check_arguments(inputs: Mapping[str, InputType], arguments: Sequence[Any]) -> None:
    pairs = zip(inputs.items(), arguments, strict=True)
    check_shapes(inputs, {name: argument.shape for (name, type), argument in pairs if type.shape is not None})


def check_shapes(inputs: Mapping[str, InputType], shapes: Mapping[str, Sequence[Any]]) -> None:
    """A string stands for any size."""
    symbols: dict[Any, int] = {}
    for name, shape in shapes.items():
        if not all(isinstance(size, str) or (isinstance(size, int | np.integer) and size >= 0) for size in shape):
            raise FeedError(f"input {name!r} cannot have the shape {shape}; give whole numbers from 0 up, or names")
        if (declared := inputs[name].shape) is None:
            continue
        found = f"input {name!r} is {inputs[name].text}, but got the shape {list(shape)}"
        if len(shape) != len(declared):
            raise FeedError(f"{found}: rank {len(shape)} instead of {len(declared)}; reshape it")
        for axis, (size, wanted) in enumerate(zip(shape, declared, strict=True)):
            if isinstance(size, str) or wanted is None:
                continue
            if size != (wanted := wanted if isinstance(wanted, int) else symbols.setdefault(wanted, size)):
                raise FeedError(f"{found}: axis {axis} has size {size} and must have {wanted}")
