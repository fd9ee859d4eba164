"""A progress bar on a terminal, and a line for each epoch anywhere."""

from __future__ import annotations

import shutil
import sys
import time
from collections.abc import Mapping

BAR_WIDTH, SECONDS_BETWEEN = 24, 0.1


class Progress:
    """Drawn by the training thread between steps: a thread of its own would take turns from the compute threads."""

    def __init__(self, shown: bool, epoch: int, epochs: int, batches: int | None) -> None:
        self.shown, self.live = shown, shown and sys.stderr.isatty()
        self.title, self.batches = f"epoch {epoch:{len(str(epochs))}}/{epochs}", batches
        self.began = self.drawn = time.monotonic()

    def advance(self, done: int, loss: float) -> None:
        if self.live and (now := time.monotonic()) > self.drawn + SECONDS_BETWEEN:
            self.drawn, line = now, f"{self.title}  batch {done}  loss {loss:.4g}"
            if self.batches and done <= self.batches:
                bar, left = "#" * (BAR_WIDTH * done // self.batches), (now - self.began) * (self.batches / done - 1)
                line = f"{self.title}  [{bar:{BAR_WIDTH}}] {done}/{self.batches}  loss {loss:.4g}  {left:.0f} s left"
            self._write(line[: shutil.get_terminal_size().columns - 1])

    def finish(self, values: Mapping[str, float]) -> None:
        if self.shown:
            shown = "  ".join(f"{name} {value:.4g}" for name, value in values.items())
            self._write(f"{self.title}  {shown}  {time.monotonic() - self.began:.1f} s\n")

    def _write(self, text: str) -> None:
        print("\r\x1b[K" * self.live + text, end="", file=sys.stderr, flush=True)
