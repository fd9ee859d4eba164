"""Keeping `fork` away from work that a child could not finish, such as compiling or importing a module."""

from __future__ import annotations

import os
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager

# Held across a fork, so that no block starts meanwhile. A `Condition` would not be safe here: see threads.py.
_gate = threading.RLock()
# The open blocks, each with its thread.
_blocks: dict[object, int] = {}


@contextmanager
def no_fork() -> Iterator[None]:
    """Any number of threads may be in such a block at once. Another thread's `fork` waits until none is."""
    block = object()
    try:
        with _gate:
            _blocks[block] = threading.get_ident()
        yield
    finally:
        _blocks.pop(block, None)


def _wait_for_others() -> None:
    while True:
        _gate.acquire()
        if set(_blocks.copy().values()) <= {threading.get_ident()}:
            return
        _gate.release()  # An open block may be waiting for a thread that has yet to start its own.
        time.sleep(0.001)


if hasattr(os, "register_at_fork"):
    _renew = _gate._at_fork_reinit  # type: ignore[attr-defined]
    os.register_at_fork(before=_wait_for_others, after_in_parent=_gate.release, after_in_child=_renew)
