"""Importing on first use, so that a process pays only for the parts that it needs."""

from __future__ import annotations

import os
import sys
import threading
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from importlib import import_module
from typing import Any

_changed = threading.Condition()
# A thread's identifier for each import that it has under way.
_importers: list[int] = []


@contextmanager
def importing() -> Iterator[None]:
    """A fork waits for this block, or the child could find a module half imported, and locked for good.

    Threads do not wait for each other here: with Python's lock on each module, that could deadlock.
    """
    with _changed:
        _importers.append(threading.get_ident())
    try:
        yield
    finally:
        with _changed:
            _importers.remove(threading.get_ident())
            _changed.notify_all()


def _before_fork() -> None:
    _changed.acquire()
    _changed.wait_for(lambda: set(_importers) <= {threading.get_ident()})


def _in_child() -> None:
    global _changed
    _changed = threading.Condition()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(before=_before_fork, after_in_parent=lambda: _changed.release(), after_in_child=_in_child)


def lazy_names(package: str, sources: Mapping[str, str]) -> tuple[Callable[[str], Any], Callable[[], list[str]]]:
    """A package's `__getattr__` and `__dir__`. `sources` gives the submodule that holds each name, or that it is."""
    members = vars(sys.modules[package])

    def get(name: str) -> Any:
        if name not in sources:
            raise AttributeError(f"module {package!r} has no attribute {name!r}")
        with importing():
            module = import_module(f"{package}.{sources[name]}")
            members[name] = module if name == sources[name] else getattr(module, name)
        return members[name]

    return get, lambda: sorted({*members, *sources})
