"""What a training run recorded, and when to end it early."""

from __future__ import annotations

import math
import os
from dataclasses import KW_ONLY, dataclass
from pathlib import Path
from typing import Any

from ferrule.errors import FeedError, UnsupportedError
from ferrule.files import atomic_write

VALIDATION = "validation_"


class History(dict[str, list[float]]):
    """A value for each epoch, by name: "loss", each metric, and the same after "validation_"."""

    @property
    def epochs(self) -> int:
        return len(self.get("loss", ()))

    def plot(self, path: str | os.PathLike[str] | None = None) -> Any:
        """A Matplotlib figure with a panel for the loss and each metric. A notebook shows it, and a path saves it."""
        try:
            from ferrule.train.figure import NotebookFigure
        except ImportError:
            raise UnsupportedError("plotting needs Matplotlib; pip install matplotlib") from None
        names = [name for name in self if not name.startswith(VALIDATION)] or ["loss"]
        figure = NotebookFigure(figsize=(4.5 * len(names), 3.5), layout="constrained")
        for name, panel in zip(names, figure.subplots(1, len(names), squeeze=False)[0], strict=True):
            for label, key in (("training", name), ("validation", VALIDATION + name)):
                if key in self:
                    panel.plot(range(1, len(self[key]) + 1), self[key], marker=".", label=label)
                    panel.legend()
            panel.set(xlabel="epoch", ylabel=name)
            panel.locator_params(axis="x", integer=True)
        if path is not None:
            with atomic_write(Path(path)) as file:
                figure.savefig(file, format=Path(path).suffix[1:] or "png")
        return figure


@dataclass(frozen=True)
class EarlyStopping:
    """Ends training when `monitor` reaches `target`, or has not gained `min_delta` for `patience` epochs.

    By default it watches the validation loss, or else the loss. Names with "accuracy" or "score" are to rise and others
    to fall, unless `maximize` says. With `restore_best`, the model ends with the weights of its best epoch.
    """

    monitor: str | None = None
    _: KW_ONLY
    patience: int | None = 5
    min_delta: float = 0.0
    target: float | None = None
    maximize: bool | None = None
    restore_best: bool = False

    def judge(self, history: History) -> tuple[bool, bool]:
        """Whether the last epoch is the best, and whether to stop. It keeps no state, so resuming needs none."""
        name = self.monitor or (VALIDATION + "loss" if VALIDATION + "loss" in history else "loss")
        if name not in history:
            raise FeedError(f"there is no {name!r} to stop by; choose from {', '.join(history)}")
        sign = -1 if (("accuracy" in name or "score" in name) if self.maximize is None else self.maximize) else 1
        *earlier, last = costs = [math.inf if math.isnan(value) else sign * value for value in history[name]]
        level, waited = math.inf, 0
        for cost in costs:
            level, waited = (cost, 0) if cost < level - self.min_delta else (level, waited + 1)
        reached = self.target is not None and last <= sign * self.target
        stalled = self.patience is not None and waited >= max(self.patience, 1)
        return last < min(earlier, default=math.inf), reached or stalled
