"""IO binding: inputs and outputs that are named once and used for many runs."""

from __future__ import annotations

import ctypes
import math
from collections.abc import Callable, Collection, Sequence
from typing import Any

import numpy as np

from ferrule.errors import RunError
from ferrule.ir import Array
from ferrule.ort.providers import require_cpu
from ferrule.ort.translation import translated
from ferrule.ort.values import OrtValue, element_dtype, unwrapped


class IOBinding:
    """Inputs are read where they lie, at each run. Results are copied into the outputs that were given memory."""

    def __init__(self, session: Any) -> None:
        self._input_names = [value.name for value in session.get_inputs() + session.get_overridable_initializers()]
        self._output_names = [value.name for value in session.get_outputs()]
        self._feeds: dict[str, Any] = {}
        self._targets: dict[str, OrtValue | None] = {}
        self._results: dict[str, OrtValue] = {}

    def bind_cpu_input(self, name: str, arr_on_cpu: Any) -> None:
        _require_name(name, self._input_names, "input")
        self._feeds[name] = arr_on_cpu

    def bind_ortvalue_input(self, name: str, ortvalue: OrtValue) -> None:
        self.bind_cpu_input(name, ortvalue)

    def bind_input(
        self, name: str, device_type: str, device_id: int, element_type: Any, shape: Sequence[int], buffer_ptr: int
    ) -> None:
        require_cpu(device_type)
        self.bind_cpu_input(name, _array_at(name, buffer_ptr, element_type, shape))

    def bind_ortvalue_output(self, name: str, ortvalue: OrtValue | None) -> None:
        _require_name(name, self._output_names, "output")
        self._targets[name] = ortvalue
        self._results[name] = ortvalue or OrtValue(None)

    def bind_output(
        self,
        name: str,
        device_type: str = "cpu",
        device_id: int = 0,
        element_type: Any = None,
        shape: Sequence[int] | None = None,
        buffer_ptr: int | None = None,
    ) -> None:
        require_cpu(device_type)
        target = None if buffer_ptr is None else OrtValue(_array_at(name, buffer_ptr, element_type, shape))
        self.bind_ortvalue_output(name, target)

    def get_outputs(self) -> list[OrtValue]:
        return list(self._results.values())

    def copy_outputs_to_cpu(self) -> list[Any]:
        return [value.numpy().copy() if value.is_tensor() else unwrapped(value) for value in self._results.values()]

    def clear_binding_inputs(self) -> None:
        self._feeds.clear()

    def clear_binding_outputs(self) -> None:
        self._targets.clear()
        self._results.clear()

    def synchronize_inputs(self) -> None:
        """Nothing to wait for: all memory is the host's."""

    synchronize_outputs = synchronize_inputs

    def _fill(self, run: Callable[[list[str], dict[str, Any]], list[Any]]) -> None:
        if not self._targets:
            raise translated(RunError("no output is bound; call bind_output for each that you want"))
        for (name, target), result in zip(self._targets.items(), run(list(self._targets), self._feeds), strict=True):
            if target is None:
                self._results[name] = OrtValue(result)
                continue
            memory, tensor = target.numpy(), OrtValue(result).numpy()
            if (memory.dtype, memory.shape) != (tensor.dtype, tensor.shape) or not memory.flags.writeable:
                found, bound = (f"{array.dtype}{list(array.shape)}" for array in (tensor, memory))
                raise translated(RunError(f"output {name!r} needs a writable {found}, but is bound to {bound}"))
            memory[...] = tensor


def _require_name(name: str, names: Collection[str], role: str) -> None:
    if name not in names:
        raise translated(RunError(f"the model has no {role} {name!r}; it has {list(names)}"))


def _array_at(name: str, address: int, element_type: Any, shape: Sequence[int] | None) -> Array:
    """A view of the caller's memory, which the caller keeps alive."""
    if element_type is None or shape is None or min(shape, default=0) < 0 or element_dtype(element_type).kind in "OUS":
        raise translated(RunError(f"binding {name!r} to an address needs a numeric element_type and a shape"))
    dtype = element_dtype(element_type)
    length = math.prod(map(int, shape)) * dtype.itemsize
    if not length:
        return np.empty(shape, dtype)
    if not address:
        raise translated(RunError(f"{name!r} is bound to a null pointer; give the address of {length} bytes"))
    return np.frombuffer(memoryview((ctypes.c_char * length).from_address(address)), dtype).reshape(shape)
