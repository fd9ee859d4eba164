"""The part of NVIDIA's driver API that ferrule calls, as `cuda.h` declares it. Every status is checked."""

from __future__ import annotations

import ctypes
import os
import sys
from collections.abc import Callable
from ctypes import byref, c_char_p, c_int, c_size_t, c_uint, c_uint64, c_void_p
from functools import cache
from typing import Any

from ferrule.errors import FerruleError, LimitError, RunError, UnsupportedError

LIBRARY = "nvcuda.dll" if sys.platform == "win32" else "libcuda.so.1"
LEAST_VERSION = 12000
_INSTALL = "install NVIDIA's display driver, release 525 or later (no toolkit is needed), or use the cpu device"

CUDA_ERROR_OUT_OF_MEMORY = 2
CUDA_ERROR_NO_DEVICE = 100
CUDA_ERROR_NOT_READY = 600
CU_DEVICE_ATTRIBUTE_MAX_THREADS_PER_BLOCK = 1
CU_DEVICE_ATTRIBUTE_MAX_SHARED_MEMORY_PER_BLOCK = 8
CU_DEVICE_ATTRIBUTE_MULTIPROCESSOR_COUNT = 16
CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MAJOR = 75
CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MINOR = 76
CU_STREAM_NON_BLOCKING = 1
CU_STREAM_LEGACY = 1
CU_STREAM_CAPTURE_MODE_RELAXED = 2
CU_EVENT_DISABLE_TIMING = 2
CU_JIT_ERROR_LOG_BUFFER = 5
CU_JIT_ERROR_LOG_BUFFER_SIZE_BYTES = 6


class KernelNode(ctypes.Structure):
    """CUDA_KERNEL_NODE_PARAMS_v2."""

    _fields_ = (
        ("func", c_void_p),
        *((f"{kind}Dim{axis}", c_uint) for kind in ("grid", "block") for axis in "XYZ"),
        ("sharedMemBytes", c_uint),
        *((name, c_void_p) for name in ("kernelParams", "extra", "kern", "ctx")),
    )


_Handle, _Address, _To = c_void_p, c_uint64, ctypes.POINTER

# By the symbol's full name: `cuda.h` adds the suffixes with macros, and the bare names are older functions.
SIGNATURES: dict[str, tuple[Any, ...]] = {
    "cuGetErrorName": (c_int, _To(c_char_p)),
    "cuDriverGetVersion": (_To(c_int),),
    "cuInit": (c_uint,),
    "cuDeviceGetCount": (_To(c_int),),
    "cuDeviceGet": (_To(c_int), c_int),
    "cuDeviceGetName": (c_void_p, c_int, c_int),
    "cuDeviceGetAttribute": (_To(c_int), c_int, c_int),
    "cuDeviceTotalMem_v2": (_To(c_size_t), c_int),
    "cuDevicePrimaryCtxRetain": (_To(_Handle), c_int),
    "cuCtxPushCurrent_v2": (_Handle,),
    "cuCtxPopCurrent_v2": (_To(_Handle),),
    "cuCtxSynchronize": (),
    "cuThreadExchangeStreamCaptureMode": (_To(c_int),),
    "cuStreamCreate": (_To(_Handle), c_uint),
    "cuStreamSynchronize": (_Handle,),
    "cuStreamWaitEvent": (_Handle, _Handle, c_uint),
    "cuEventCreate": (_To(_Handle), c_uint),
    "cuEventRecord": (_Handle, _Handle),
    "cuEventQuery": (_Handle,),
    "cuMemAlloc_v2": (_To(_Address), c_size_t),
    "cuMemFree_v2": (_Address,),
    "cuMemHostAlloc": (_To(c_void_p), c_size_t, c_uint),
    "cuMemcpyHtoDAsync_v2": (_Address, c_void_p, c_size_t, _Handle),
    "cuMemcpyDtoHAsync_v2": (c_void_p, _Address, c_size_t, _Handle),
    "cuMemcpyDtoDAsync_v2": (_Address, _Address, c_size_t, _Handle),
    "cuModuleLoadDataEx": (_To(_Handle), c_void_p, c_uint, _To(c_int), _To(c_void_p)),
    "cuModuleGetFunction": (_To(_Handle), _Handle, c_char_p),
    "cuLaunchKernel": (_Handle, *[c_uint] * 7, _Handle, c_void_p, c_void_p),
    "cuGraphCreate": (_To(_Handle), c_uint),
    "cuGraphAddKernelNode_v2": (_To(_Handle), _Handle, _To(_Handle), c_size_t, _To(KernelNode)),
    "cuGraphInstantiateWithFlags": (_To(_Handle), _Handle, c_uint64),
    "cuGraphExecKernelNodeSetParams_v2": (_Handle, _Handle, _To(KernelNode)),
    "cuGraphNodeSetEnabled": (_Handle, _Handle, c_uint),
    "cuGraphLaunch": (_Handle, _Handle),
    "cuGraphExecDestroy": (_Handle,),
    "cuGraphDestroy": (_Handle,),
}


class Api:
    """The driver's functions, as attributes. One that fails raises, and `cuEventQuery` is true while it must wait."""

    def __init__(self, library: Any) -> None:
        self._library, self._process = library, os.getpid()
        self.version: int = self.made("cuDriverGetVersion")
        if self.version < LEAST_VERSION:
            found = f"{self.version // 1000}.{self.version % 1000 // 10}"
            raise UnsupportedError(f"NVIDIA's driver offers CUDA {found}, and 12.0 is needed; {_INSTALL}")
        self.cuInit(0)

    def __getattr__(self, name: str) -> Callable[..., int]:
        if name not in SIGNATURES:
            raise AttributeError(name)
        function = getattr(self._library, name)
        function.argtypes, function.restype = SIGNATURES[name], c_int

        def checked(*arguments: Any) -> int:
            status = function(*arguments)
            if status and (name, status) != ("cuEventQuery", CUDA_ERROR_NOT_READY) and name != "cuGetErrorName":
                raise self._error(name, status)
            return status

        setattr(self, name, checked)
        return checked

    def made(self, name: str, *arguments: Any) -> Any:
        """Call a function that gives its result through its first argument."""
        result = SIGNATURES[name][0]._type_()
        getattr(self, name)(byref(result), *arguments)
        return result.value

    def require_same_process(self) -> None:
        if os.getpid() != self._process:
            raise UnsupportedError(
                "CUDA was opened before this process forked, and NVIDIA's driver does not survive that; "
                "use the 'spawn' start method, or open the cuda device only after forking"
            )

    def _error(self, function: str, status: int) -> FerruleError:
        name = c_char_p()
        self.cuGetErrorName(status, byref(name))
        found = f"{function} gave {(name.value or b'an unknown status').decode()} ({status})"
        if status == CUDA_ERROR_OUT_OF_MEMORY:
            return LimitError(f"the GPU is out of memory: {found}; use a smaller batch, or free the card")
        if status == CUDA_ERROR_NO_DEVICE:
            return UnsupportedError(f"NVIDIA's driver sees no GPU: {found}; check nvidia-smi and CUDA_VISIBLE_DEVICES")
        if function in ("cuInit", "cuDriverGetVersion", "cuDevicePrimaryCtxRetain"):
            return UnsupportedError(f"NVIDIA's driver cannot start: {found}; check nvidia-smi, or {_INSTALL}")
        return RunError(f"NVIDIA's driver failed: {found}; if later runs fail too, the process must be restarted")


def open_library() -> Any:
    return ctypes.CDLL(LIBRARY)


def has_driver() -> bool:
    """This does not start CUDA, so a process may still fork and use it afterwards."""
    try:
        open_library()
    except OSError:
        return False
    return True


@cache
def _api() -> Api:
    try:
        library = open_library()
    except OSError:
        raise UnsupportedError(f"the cuda device needs {LIBRARY}, which cannot be loaded; {_INSTALL}") from None
    return Api(library)


def api() -> Api:
    _api().require_same_process()
    return _api()
