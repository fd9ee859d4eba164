"""Where and how a program runs."""

from __future__ import annotations

import re
import sys
from dataclasses import dataclass
from typing import Any

import numpy as np

from ferrule.backends.device import Device
from ferrule.errors import UnsupportedError
from ferrule.forking import no_fork

DEVICES = ("cpu", "opencl", "cuda", "reference")


@dataclass(frozen=True)
class Options:
    # A name, or a pyopencl queue.
    device: Any = "cpu"
    threads: int | None = None
    precision: str = "full"
    # The least level of `logging` to report, whatever the logger's own.
    log_level: int | None = None

    def __post_init__(self) -> None:
        if self.family not in DEVICES:
            raise UnsupportedError(f"there is no device {self.device!r}; choose from {', '.join(DEVICES)}")
        if self.precision not in ("full", "half"):
            raise UnsupportedError(f"there is no precision {self.precision!r}; choose 'full' or 'half'")
        if self.threads is not None and (not isinstance(self.threads, int | np.integer) or self.threads < 1):
            raise UnsupportedError(f"threads={self.threads!r} is not possible; give 1 or more, or None for every core")

    @property
    def family(self) -> str | None:
        """The device's name without its number."""
        if isinstance(self.device, str):
            return re.sub(r"^(opencl|cuda):[0-9]{1,4}\Z", r"\1", self.device)
        return "opencl" if isinstance(self.device, getattr(sys.modules.get("pyopencl"), "CommandQueue", ())) else None

    def open_device(self) -> Device:
        """Imports late, so that a process loads only the back end that it uses."""
        with no_fork():
            if self.family == "opencl":
                from ferrule.backends.gpu.opencl.driver import open_opencl

                return open_opencl(self.device, half=self.precision == "half")
            if self.family == "cuda":
                from ferrule.backends.gpu.cuda import open_cuda

                return open_cuda(self)
            from ferrule.backends.cpu import Cpu

            return Cpu(self.threads, half=self.precision == "half")
