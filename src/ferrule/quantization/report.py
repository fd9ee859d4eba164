"""What quantising did to a model."""

from __future__ import annotations

from collections import Counter
from dataclasses import dataclass


@dataclass(frozen=True)
class Report:
    """Pairs are (before, after). Error and time are None if there were no samples to run."""

    # In bytes.
    size: tuple[int, int]
    # Of the worst output, relative to the float model's.
    error: float | None
    # The median of a run on the first sample.
    seconds: tuple[float, float] | None
    # Each quantised layer's form: "dynamic", "static", "weights" or "table".
    quantized: dict[str, str]
    # Why each other layer stayed in float.
    in_float: dict[str, str]
    # If the limit was missed at first: the error then, and the error that each layer gives alone, largest first.
    first_error: float | None
    sensitivity: dict[str, float]

    def rows(self) -> dict[str, list[str]]:
        before, after = self.size
        rows = {"size": [f"{before / 1e6:.3g} MB -> {after / 1e6:.3g} MB"]}
        if self.seconds is not None:
            slow, fast = self.seconds
            rows["time"] = [f"{slow * 1e3:.3g} ms -> {fast * 1e3:.3g} ms, {slow / fast:.2f} times the speed"]
        if self.error is not None:
            first = "" if self.first_error is None else f", and {self.first_error:.3g} with no layer spared"
            rows["error"] = [f"{self.error:.3g}{first}"]
        forms = Counter(self.quantized.values())
        rows["quantised"] = [", ".join(f"{count} {form}" for form, count in forms.items()) or "no layer"]
        spared = [name for name in self.sensitivity if name in self.in_float]
        reasons = Counter(reason for name, reason in self.in_float.items() if name not in self.sensitivity)
        if self.in_float:
            rows["in float"] = [f"{count}: {reason}" for reason, count in reasons.items()]
            rows["in float"] += [f"{name}: an error of {self.sensitivity[name]:.3g} alone" for name in spared]
        return rows

    def __str__(self) -> str:
        lines = (("" if index else label, line) for label, all in self.rows().items() for index, line in enumerate(all))
        return "\n".join(f"{label:<11}{line}" for label, line in lines)
