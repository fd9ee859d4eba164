"""Execution providers: ferrule has one, and says so when it is asked for another."""

from __future__ import annotations

import warnings
from collections.abc import Mapping, Sequence
from typing import Any, TypeAlias

from ferrule.errors import FeedError, RunError
from ferrule.ort.translation import translated

CPU = "CPUExecutionProvider"

Providers: TypeAlias = Sequence[str | tuple[str, Mapping[Any, Any]]] | None
ProviderOptions: TypeAlias = Sequence[Mapping[Any, Any]] | None


def get_available_providers() -> list[str]:
    return [CPU]


def get_device() -> str:
    return "CPU"


def check_providers(providers: Providers, options: ProviderOptions) -> None:
    """Warn, as ONNX Runtime does, about each provider that will not be used."""
    if providers is None:
        return
    if isinstance(providers, str) or not isinstance(providers, Sequence):
        raise translated(FeedError(f"providers is {providers!r}; give a list such as [{CPU!r}]"))
    if options is not None and len(options) != len(providers):
        raise translated(FeedError(f"{len(options)} provider_options for {len(providers)} providers; give one each"))
    for provider in providers:
        name = provider[0] if isinstance(provider, tuple) and provider else provider
        if not isinstance(name, str):
            raise translated(FeedError(f"{provider!r} is no provider; give a name, or a tuple of a name and options"))
        if name != CPU:
            warnings.warn(f"ferrule has no provider {name!r}, so the model runs on {CPU}", stacklevel=3)


def require_cpu(device_type: str) -> None:
    if device_type != "cpu":
        raise translated(RunError(f"values cannot live on the device {device_type!r}; use 'cpu'"))
