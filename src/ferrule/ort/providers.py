"""Execution providers: ferrule has two, and says so when it is asked for another."""

from __future__ import annotations

import warnings
from collections.abc import Mapping, Sequence
from typing import Any, TypeAlias

from ferrule.compiler.options import Options
from ferrule.errors import FeedError, FerruleError, RunError
from ferrule.forking import no_fork
from ferrule.ort.translation import translated

CPU, CUDA = "CPUExecutionProvider", "CUDAExecutionProvider"

Providers: TypeAlias = Sequence[str | tuple[str, Mapping[Any, Any]]] | None
ProviderOptions: TypeAlias = Sequence[Mapping[Any, Any]] | None


def get_all_providers() -> list[str]:
    return [CUDA, CPU]


def get_available_providers() -> list[str]:
    with no_fork():
        from ferrule.backends.gpu.cuda import has_driver

    return [CUDA, CPU] if has_driver() else [CPU]


def get_device() -> str:
    return "GPU" if CUDA in get_available_providers() else "CPU"


def choose_device(providers: Providers, options: ProviderOptions) -> str:
    """That of the first provider that works. As in ONNX Runtime, each that cannot be used gives a warning."""
    if providers is None:
        return "cpu"
    if isinstance(providers, str) or not isinstance(providers, Sequence):
        raise translated(FeedError(f"providers is {providers!r}; give a list such as [{CPU!r}]"))
    if options and (not isinstance(options, Sequence) or len(options) != len(providers)):
        raise translated(FeedError(f"provider_options is {options!r}; give a list with a dict for each provider"))
    chosen, refusals = None, []
    for position, provider in enumerate(providers):
        name, *own = provider if isinstance(provider, tuple) and provider else (provider,)
        settings = own[0] if own else options[position] if options else {}
        if not isinstance(name, str) or not isinstance(settings, Mapping):
            raise translated(FeedError(f"{provider!r} is no provider; give a name, or a tuple of a name and options"))
        if name not in (CPU, CUDA):
            refusals.append(f"ferrule has no provider {name!r}")
        elif chosen is None:
            device = "cpu" if name == CPU else f"cuda:{settings.get('device_id', 0)}"
            try:
                if name == CUDA:
                    Options(device).open_device()
                chosen = device
            except FerruleError as error:
                refusals.append(f"{name!r} cannot be used ({error})")
    for refusal in refusals:
        warnings.warn(f"{refusal}, so the model runs on {CPU if chosen in (None, 'cpu') else CUDA}", stacklevel=3)
    return chosen or "cpu"


def is_cuda(device_type: str) -> bool:
    if device_type not in ("cpu", "cuda"):
        raise translated(RunError(f"values cannot live on the device {device_type!r}; use 'cpu' or 'cuda'"))
    return device_type == "cuda"


def gpu_memory() -> Any:
    """The module, which is slow to import and seldom needed."""
    with no_fork():
        from ferrule.ort import gpu_memory

    return gpu_memory
