"""IO binding: inputs and outputs that are named once and used for many runs."""

from __future__ import annotations

import ctypes
import math
from collections.abc import Callable, Collection, Sequence
from typing import Any

import numpy as np

from ferrule.errors import RunError
from ferrule.ort.providers import gpu_memory, is_cuda
from ferrule.ort.translation import translated
from ferrule.ort.values import OrtValue, element_dtype, is_on_gpu, unwrapped


class IOBinding:
    """Inputs are read where they lie, at each run. Results are copied into the outputs that were given memory."""

    def __init__(self, session: Any) -> None:
        self._input_names = [value.name for value in session.get_inputs() + session.get_overridable_initializers()]
        self._output_names = [value.name for value in session.get_outputs()]
        self._feeds: dict[str, Any] = {}
        self._targets: dict[str, OrtValue | None] = {}
        self._results: dict[str, OrtValue] = {}
        # For outputs that were given no memory, the card on which they are to stay.
        self._cards: dict[str, int | None] = {}

    @property
    def _iobinding(self) -> IOBinding:
        """ONNX Runtime wraps a native object, which libraries reach for. Here one class is both."""
        return self

    def bind_cpu_input(self, name: str, arr_on_cpu: Any) -> None:
        _require_name(name, self._input_names, "input")
        self._feeds[name] = arr_on_cpu

    def bind_ortvalue_input(self, name: str, ortvalue: OrtValue) -> None:
        self.bind_cpu_input(name, ortvalue)

    def bind_input(
        self, name: str, device_type: str, device_id: int, element_type: Any, shape: Sequence[int], buffer_ptr: int
    ) -> None:
        card = device_id if is_cuda(device_type) else None
        self.bind_cpu_input(name, _tensor_at(name, buffer_ptr, element_type, shape, card))

    def bind_ortvalue_output(self, name: str, ortvalue: OrtValue | None) -> None:
        _require_name(name, self._output_names, "output")
        self._targets[name], self._cards[name] = ortvalue, None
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
        card = device_id if is_cuda(device_type) else None
        target = None if buffer_ptr is None else OrtValue(_tensor_at(name, buffer_ptr, element_type, shape, card))
        self.bind_ortvalue_output(name, target)
        self._cards[name] = card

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
        """No effect: a run waits for the card before it starts, and again before it returns."""

    synchronize_outputs = synchronize_inputs

    def _fill(self, run: Callable[[list[str], dict[str, Any]], list[Any]]) -> None:
        if not self._targets:
            raise translated(RunError("no output is bound; call bind_output for each that you want"))
        values = (unwrapped(value) for value in (*self._feeds.values(), *self._targets.values()))
        if on_gpus := list(filter(is_on_gpu, values)):
            gpu_memory().wait_for_others(on_gpus)
        for (name, target), result in zip(self._targets.items(), run(list(self._targets), self._feeds), strict=True):
            if target is None:
                if (card := self._cards[name]) is not None and OrtValue(result).is_tensor():
                    result = gpu_memory().placed(result, card)
                elif is_on_gpu(result):
                    result = np.asarray(result)
                self._results[name] = OrtValue(result)
                continue
            memory, tensor = target._tensor(), OrtValue(result)._tensor()
            is_writable = is_on_gpu(memory) or memory.flags.writeable
            if (memory.dtype, memory.shape) != (tensor.dtype, tensor.shape) or not is_writable:
                found, bound = (f"{array.dtype}{list(array.shape)}" for array in (tensor, memory))
                raise translated(RunError(f"output {name!r} needs a writable {found}, but is bound to {bound}"))
            target.update_inplace(OrtValue(tensor))


SessionIOBinding = IOBinding


def _require_name(name: str, names: Collection[str], role: str) -> None:
    if name not in names:
        raise translated(RunError(f"the model has no {role} {name!r}; it has {list(names)}"))


def _tensor_at(name: str, address: int, element_type: Any, shape: Sequence[int] | None, card: int | None) -> Any:
    """A view of the caller's memory, which the caller keeps alive."""
    if element_type is None or shape is None or min(shape, default=0) < 0 or element_dtype(element_type).kind in "OUS":
        raise translated(RunError(f"binding {name!r} to an address needs a numeric element_type and a shape"))
    dtype = element_dtype(element_type)
    length = math.prod(map(int, shape)) * dtype.itemsize
    if not length:
        return np.empty(shape, dtype)
    if not address:
        raise translated(RunError(f"{name!r} is bound to a null pointer; give the address of {length} bytes"))
    if card is not None:
        return gpu_memory().at(address, shape, dtype, card)
    return np.frombuffer(memoryview((ctypes.c_char * length).from_address(address)), dtype).reshape(shape)
