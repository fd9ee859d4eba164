"""Importing on first use, so that a process pays only for the parts that it needs."""

from __future__ import annotations

import sys
from collections.abc import Callable, Mapping
from importlib import import_module
from typing import Any

from ferrule.forking import no_fork


def lazy_names(package: str, sources: Mapping[str, str]) -> tuple[Callable[[str], Any], Callable[[], list[str]]]:
    """A package's `__getattr__` and `__dir__`. `sources` gives the submodule that holds each name, or that it is."""
    members = vars(sys.modules[package])

    def get(name: str) -> Any:
        if name not in sources:
            raise AttributeError(f"module {package!r} has no attribute {name!r}")
        with no_fork():
            module = import_module(f"{package}.{sources[name]}")
            members[name] = module if name == sources[name] else getattr(module, name)
        return members[name]

    return get, lambda: sorted({*members, *sources})
