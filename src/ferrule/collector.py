"""Keeping Python's cycle collector out of work that makes many lasting objects."""

from __future__ import annotations

import gc
import os
from collections.abc import Iterator
from contextlib import contextmanager

_is_paused = False


@contextmanager
def collector_paused() -> Iterator[None]:
    """The collector walks a growing graph again and again, and finds nothing to free.

    The pause ends with the block that began it, so overlapping blocks in other threads cannot keep it up for good.
    """
    global _is_paused
    if not gc.isenabled():
        yield
        return
    try:
        _is_paused = True
        gc.disable()
        yield
    finally:
        _resume()


def _resume() -> None:
    global _is_paused
    _is_paused = False
    gc.enable()


if hasattr(os, "register_at_fork"):
    # The thread that would end the pause may not exist in the child.
    os.register_at_fork(after_in_child=lambda: _resume() if _is_paused else None)
