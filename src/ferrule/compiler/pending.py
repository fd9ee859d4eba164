"""A run that a device is still working on."""

from __future__ import annotations

from functools import cached_property
from typing import Any

from ferrule.backends.device import Accelerator
from ferrule.runtime.values import DeviceArray, on_host


class PendingRun:
    """Made by `Program.start`."""

    def __init__(self, results: dict[str, Any], device: Accelerator | None) -> None:
        self._results, self._device = results, device

    @cached_property
    def outputs(self) -> dict[str, Any]:
        """The device's own arrays by output name, at once. Only `wait` and `result` tell whether the run failed."""
        if self._device is None:
            return dict(self._results)
        return {name: self._device.exported(value) for name, value in self._results.items()}

    def wait(self) -> None:
        """Wait until the run has ended, and raise its error if it had one."""
        if self._device is not None:
            self._device.finish()
        for value in self._results.values():
            if isinstance(value, DeviceArray):
                value.check()

    def result(self) -> dict[str, Any]:
        """Wait, and return what `Program.run` would have."""
        return {name: on_host(value) for name, value in self._results.items()}
