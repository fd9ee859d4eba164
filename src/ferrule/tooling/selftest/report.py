"""What a self-test found, and that as Markdown."""

from __future__ import annotations

import textwrap
from collections import Counter
from dataclasses import dataclass, field
from pathlib import Path

from ferrule.files import atomic_write


@dataclass(frozen=True)
class Timing:
    """Seconds for a run: in the median, the fastest and the slowest round. `error` is a share of the largest value."""

    setting: str
    median: float
    fastest: float
    slowest: float
    error: float


@dataclass(frozen=True)
class Outcome:
    """`verdict` is "passed", "skipped", "wrong", "failed", "crashed" or "hung"."""

    name: str
    verdict: str
    detail: str = ""
    uses_host: bool = False
    timing: Timing | None = None

    @property
    def is_fault(self) -> bool:
        return self.verdict not in ("passed", "skipped")


@dataclass
class Report:
    facts: dict[str, str]
    planned: int = 0
    cases: list[Outcome] = field(default_factory=list)
    # By network, and then by engine.
    races: dict[str, dict[str, Outcome]] = field(default_factory=dict)
    # Why it has not come to its end, while that is so.
    unfinished: str | None = "it was interrupted"

    @property
    def has_faults(self) -> bool:
        """A peer's fault is not ours."""
        ours = [each for engines in self.races.values() for name, each in engines.items() if name == "ferrule"]
        return any(each.is_fault for each in (*self.cases, *ours))

    def summary(self) -> str:
        counts = [f"{count} {verdict}" for verdict, count in Counter(each.verdict for each in self.cases).most_common()]
        return f"{len(self.cases)} of {self.planned} cases ran" + (f": {', '.join(counts)}" if counts else "")

    def text(self) -> str:
        lines = ["# ferrule self-test", "", *(f"- {name}: {fact}" for name, fact in self.facts.items()), ""]
        if self.unfinished:
            lines += [f"**The test did not finish: {self.unfinished}.**", ""]
        lines += ["## Ops", "", f"{self.summary()}.", ""]
        if on_host := sum(each.uses_host for each in self.cases):
            lines += [f"{on_host} of those that passed ran partly or wholly in NumPy, as host ops.", ""]
        if self.races:
            lines += ["## Speed", "", *self._race_table(), ""]
        outcomes = [*self.cases, *(each for engines in self.races.values() for each in engines.values())]
        if faults := [each for each in outcomes if each.is_fault]:
            lines += ["## Faults", ""]
            for each in faults:
                lines += [f"### {each.name}: {each.verdict}", "", textwrap.indent(each.detail, "    "), ""]
        if skipped := [each for each in self.cases if each.verdict == "skipped"]:
            lines += ["## Skipped", "", *(f"    {each.name}: {' '.join(each.detail.split())}" for each in skipped), ""]
        # Tracebacks name the user's home folder, and the report is meant to be published.
        home, text = Path.home(), "\n".join(lines)
        return text.replace(str(home / "_")[:-1], "~/") if home.name else text

    def _race_table(self) -> list[str]:
        lines = [
            "| Network | Engine | Runs on | Median, ms | Range, ms | Time over ferrule's | Error | Verdict |",
            "| --- " * 8 + "|",
        ]
        for network, engines in self.races.items():
            ours = engines.get("ferrule")
            for name, each in engines.items():
                cells = [each.detail if each.verdict == "skipped" else "", "", "", "", ""]
                if (timing := each.timing) is not None:
                    spread = f"{timing.fastest * 1e3:.3f} to {timing.slowest * 1e3:.3f}"
                    cells = [timing.setting, f"{timing.median * 1e3:.3f}", spread, "", f"{timing.error:.1e}"]
                    if ours and ours.timing and not (ours.is_fault or each.is_fault):
                        cells[3] = f"{timing.median / ours.timing.median:.2f}"
                lines.append(f"| {' | '.join([network, name, *cells, each.verdict])} |")
        return lines

    def write(self, path: Path) -> None:
        with atomic_write(path) as file:
            file.write(self.text().encode(errors="replace"))
