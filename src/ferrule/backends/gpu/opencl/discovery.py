"""Finding OpenCL devices, and saying what to install when there are none."""

from __future__ import annotations

import os
import re
from functools import cache
from typing import Any

from ferrule.backends.gpu.target import GpuTarget
from ferrule.errors import RunError, UnsupportedError

_DRIVERS = (
    "install your GPU maker's OpenCL driver, or for the processor PoCL (`apt install pocl-opencl-icd`); "
    "a driver is found through its file in /etc/OpenCL/vendors, or in the folder that OCL_ICD_VENDORS names"
)


def pyopencl() -> Any:
    try:
        import pyopencl
    except ImportError as error:
        raise UnsupportedError(
            f"the opencl device needs pyopencl ({error}); install it with `pip install pyopencl`"
        ) from None
    return pyopencl


@cache
def _first_process() -> int:
    return os.getpid()


def require_same_process() -> None:
    """A driver's threads do not survive `fork`, so a child that used it would wait for ever."""
    if _first_process() != os.getpid():
        raise RunError("OpenCL was opened before this process forked; start processes with the 'spawn' method")


def all_devices() -> list[Any]:
    """GPUs first. A device's position is the number in "opencl:N"."""
    cl, found = pyopencl(), []
    require_same_process()
    try:
        for platform in cl.get_platforms():
            try:
                found += platform.get_devices()
            except cl.Error:  # A driver that is installed without its hardware.
                continue
    except cl.Error as error:
        raise UnsupportedError(f"no OpenCL driver was found ({error}); {_DRIVERS}") from None
    if not found:
        raise UnsupportedError(f"no OpenCL driver has a device; {_DRIVERS}")
    return sorted(found, key=lambda device: not device.type & cl.device_type.GPU)


def _is_processor(device: Any) -> bool:
    kinds = pyopencl().device_type
    return bool(device.type & kinds.CPU and not device.type & kinds.GPU)


def describe_devices() -> dict[str, str]:
    """A line about each device, by the name that `compile` takes."""
    return {
        f"opencl:{number}": f"{device.name.strip()} ({'processor' if _is_processor(device) else 'GPU'}, "
        f"{device.max_compute_units} units, {device.global_mem_size >> 20} MB, {device.platform.name})"
        + (f": {lack}" if (lack := _lack(device)) else "")
        for number, device in enumerate(all_devices())
    }


def _lack(device: Any) -> str | None:
    version = re.match(r"OpenCL C (\d+)\.(\d+)", device.opencl_c_version)
    if version is None or (int(version[1]), int(version[2])) < (1, 2):
        return f"it has {device.opencl_c_version.strip()}, and 1.2 is needed"
    if not device.compiler_available:
        return "its driver has no compiler"
    if device.profile != "FULL_PROFILE" and "cles_khr_int64" not in device.extensions.split():
        return "it has no 64-bit integers (cles_khr_int64)"
    return None if device.endian_little else "it is big-endian"


def target_of(device: Any) -> GpuTarget:
    name = device.name.strip()
    if lack := _lack(device):
        raise UnsupportedError(f"the OpenCL device {name} cannot be used: {lack}; update its driver or choose another")
    kernels = os.environ.get("FERRULE_OPENCL_KERNELS") or ("cpu" if _is_processor(device) else "gpu")
    if kernels not in ("cpu", "gpu"):
        raise UnsupportedError(f"FERRULE_OPENCL_KERNELS={kernels!r} is unknown; choose cpu or gpu, or unset it")
    lanes = 1 if kernels == "gpu" else min(max(device.native_vector_width_float, 4), 16)
    return GpuTarget(
        name="opencl",
        triple="",
        processor=name,
        features="",
        vector_bytes=4 * lanes,
        registers=32 if lanes == 16 else 16,
        max_group=min(device.max_work_group_size, device.max_work_item_sizes[0]),
        local_bytes=device.local_mem_size,
        has_float64="cl_khr_fp64" in device.extensions.split(),
    )
