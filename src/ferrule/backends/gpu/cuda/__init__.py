"""NVIDIA GPUs, with nothing but the driver: LLVM writes PTX, and the driver compiles and runs it."""

from typing import Any

from ferrule.backends.device import Device
from ferrule.backends.gpu.cuda.bindings import has_driver
from ferrule.backends.gpu.cuda.card import Card, list_cards

__all__ = ["Card", "has_driver", "list_cards", "open_cuda"]


def open_cuda(options: Any) -> Device:
    # Here, so that asking whether there is a driver loads no kernels.
    from ferrule.backends.gpu.cuda.device import Cuda, open_driver

    return Cuda(open_driver(options.device), half=options.precision == "half")
