"""ONNX Runtime's Python API over ferrule: `from ferrule import ort` in place of `import onnxruntime as ort`."""

import sys
from typing import TYPE_CHECKING, Any

from ferrule.forking import no_fork
from ferrule.imports import lazy_names
from ferrule.ort import capi

if TYPE_CHECKING:
    from ferrule.ort.binding import IOBinding, SessionIOBinding
    from ferrule.ort.memory import OrtAllocatorType, OrtArenaCfg, OrtMemoryInfo, OrtMemType
    from ferrule.ort.options import (
        ExecutionMode,
        ExecutionOrder,
        GraphOptimizationLevel,
        RunOptions,
        SessionOptions,
        set_default_logger_severity,
        set_seed,
    )
    from ferrule.ort.providers import get_all_providers, get_available_providers, get_device
    from ferrule.ort.session import InferenceSession, ModelMetadata, NodeArg
    from ferrule.ort.values import OrtValue
else:
    __getattr__, __dir__ = lazy_names(
        __name__,
        {
            **dict.fromkeys(["IOBinding", "SessionIOBinding"], "binding"),
            **dict.fromkeys(["ExecutionMode", "ExecutionOrder", "GraphOptimizationLevel"], "options"),
            **dict.fromkeys(["RunOptions", "SessionOptions", "set_default_logger_severity", "set_seed"], "options"),
            **dict.fromkeys(["OrtAllocatorType", "OrtArenaCfg", "OrtMemType", "OrtMemoryInfo"], "memory"),
            **dict.fromkeys(["get_all_providers", "get_available_providers", "get_device"], "providers"),
            **dict.fromkeys(["InferenceSession", "ModelMetadata", "NodeArg"], "session"),
            "OrtValue": "values",
        },
    )

__all__ = [
    "ExecutionMode",
    "ExecutionOrder",
    "GraphOptimizationLevel",
    "IOBinding",
    "InferenceSession",
    "ModelMetadata",
    "NodeArg",
    "OrtAllocatorType",
    "OrtArenaCfg",
    "OrtMemType",
    "OrtMemoryInfo",
    "OrtValue",
    "RunOptions",
    "SessionIOBinding",
    "SessionOptions",
    "__version__",
    "capi",
    "create_and_register_allocator",
    "disable_telemetry_events",
    "enable_telemetry_events",
    "get_all_providers",
    "get_available_providers",
    "get_device",
    "get_version_string",
    "install",
    "preload_dlls",
    "set_default_logger_severity",
    "set_default_logger_verbosity",
    "set_seed",
]

# The release of ONNX Runtime whose interface this follows, since callers compare it with the least that they need.
__version__ = "1.32.0"


def get_version_string() -> str:
    return __version__


def _no_effect(*arguments: Any, **options: Any) -> None:
    """Accepted for compatibility: ferrule has no telemetry, levels of verbosity, arenas or libraries to preload."""


disable_telemetry_events = enable_telemetry_events = preload_dlls = _no_effect
create_and_register_allocator = set_default_logger_verbosity = _no_effect


def install() -> None:
    """From now on, `import onnxruntime` in this process gives ferrule. Call it before importing what needs it."""
    with no_fork():
        from ferrule.ort.standin import stand_in

    state = capi.onnxruntime_pybind11_state
    exceptions = {name: getattr(state, name) for name in state.__all__}
    stand_in({name: getattr(sys.modules[__name__], name) for name in __all__ if name != "capi"} | exceptions)
