"""What the compiler tells: messages through `logging`, and its progress on a terminal."""

from __future__ import annotations

import logging
import sys
import time
from contextlib import suppress

# A shorter compilation shows no progress.
QUIET_SECONDS = 0.5

_logger = logging.getLogger("ferrule")
_logger.addHandler(logging.NullHandler())


def log(least_level: int | None, level: int, message: str) -> None:
    """With a `least_level`, that decides what is told, and it goes to stderr unless the application has handlers."""
    if least_level is None:
        _logger.log(level, "%s", message)
    elif level >= least_level and (logging.root.handlers or len(_logger.handlers) > 1):
        _logger.handle(_logger.makeRecord(_logger.name, level, "", 0, "%s", (message,), None))
    elif level >= least_level:
        print(f"[ferrule {logging.getLevelName(level).lower()}] {message}", file=sys.stderr)


class ProgressLine:
    """One line that is rewritten in place, and wiped by `close`."""

    def __init__(self) -> None:
        self.next_time, self.width = float("inf"), 0
        with suppress(AttributeError, ValueError):  # There may be no stderr, or a closed one.
            if sys.stderr.isatty():
                self.next_time = time.monotonic() + QUIET_SECONDS

    def show(self, doing: str) -> None:
        if time.monotonic() >= self.next_time:
            self._write(f"ferrule: {doing}")
            self.next_time = time.monotonic() + 0.1

    def close(self) -> None:
        if self.width:
            self._write("")

    def _write(self, text: str) -> None:
        print(f"\r{text:{self.width}}\r", end="", file=sys.stderr, flush=True)
        self.width = len(text)
