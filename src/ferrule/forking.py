"""Keeping `fork` away from work that a child could not finish, such as compiling or importing a module."""

from __future__ import annotations

import os
import threading
from collections.abc import Iterator
from contextlib import contextmanager

_changed = threading.Condition(threading.Lock())
# How many such blocks each thread is in.
_depths: dict[int, int] = {}


@contextmanager
def no_fork() -> Iterator[None]:
    """Any number of threads may be in such a block at once. Another thread's `fork` waits until none is."""
    own = threading.get_ident()
    depth = _depths.get(own, 0)
    try:
        with _changed:
            _depths[own] = depth + 1
        yield
    finally:
        with _changed:
            _depths[own] = depth
            if not depth:
                del _depths[own]
                _changed.notify_all()


def _wait_for_others() -> None:
    _changed.acquire()
    _changed.wait_for(lambda: _depths.keys() <= {threading.get_ident()})


def _start_afresh() -> None:
    global _changed
    _changed = threading.Condition(threading.Lock())


if hasattr(os, "register_at_fork"):
    os.register_at_fork(
        before=_wait_for_others, after_in_parent=lambda: _changed.release(), after_in_child=_start_afresh
    )
