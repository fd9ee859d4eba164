"""Printing. Names come from model files, so they are always plain text: never markup, never terminal codes."""

from __future__ import annotations

from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import numpy as np
from rich.console import Console
from rich.table import Table
from rich.text import Text

from ferrule.ir import Array
from ferrule.ir.types import is_float, is_integer, type_of
from ferrule.tooling.arrays import tensors_in
from ferrule.tooling.benchmark import Latency
from ferrule.tooling.check import Report
from ferrule.tooling.profile import Peaks, StepTime

MOST_ROWS = 12
MOST_ELEMENTS = 8
_LABEL_WIDTH = 14


def plain_text(text: str) -> str:
    return "".join(c if c.isprintable() or c == "\n" else repr(c)[1:-1] for c in text)


def row(label: str, text: str, style: str = "bold") -> None:
    Console(soft_wrap=True).print(Text.assemble((label.ljust(_LABEL_WIDTH), style), plain_text(text)))


def rows(label: str, lines: Sequence[str]) -> None:
    more = [f"and {len(lines) - MOST_ROWS} more"] if len(lines) > MOST_ROWS else []
    for index, line in enumerate([*lines[:MOST_ROWS], *more]):
        row("" if index else label, line)


def failure(error: BaseException) -> None:
    notes = "".join(f"\n{note}" for note in getattr(error, "__notes__", ()))
    text = Text.assemble(("error: ", "bold red"), plain_text(f"{error}{notes}"))
    Console(stderr=True, soft_wrap=True).print(text)


def inputs(feeds: Mapping[str, Any], given: Iterable[str]) -> None:
    made_up = feeds.keys() - given
    rows("inputs", [f"{name}  {type_of(value)}{'  made up' * (name in made_up)}" for name, value in feeds.items()])


def outputs(results: Mapping[str, Any]) -> None:
    lines = []
    for name, value in results.items():
        tensors = [f"{path}  {type_of(array)}  {_summary(array)}" for path, array in tensors_in(value, name)]
        lines += tensors or [f"{name}  empty"]
    rows("outputs", lines)


def _summary(array: Array) -> str:
    first = [f"{item:.6g}" if isinstance(item, float) else repr(item) for item in array.flat[:MOST_ELEMENTS].tolist()]
    if array.size <= MOST_ELEMENTS:
        return f"[{', '.join(first)}]"
    text = f"[{', '.join(first)}, ...]"
    if is_float(array.dtype) or is_integer(array.dtype):
        with np.errstate(all="ignore"):
            wide = array.astype(np.float64)
            text += f"\n{'':{_LABEL_WIDTH + 2}}min {wide.min():.6g}, mean {wide.mean():.6g}, max {wide.max():.6g}"
    return text


def host_ops(names: Sequence[str]) -> None:
    rows("host ops", names or ["none"])


def timings(loading: float, compiling: float, latency: Latency) -> None:
    parts = f"{format_duration(loading)} to load, {format_duration(compiling)} to compile and run"
    row("first result", f"{format_duration(loading + compiling)}  ({parts})")
    fastest, slow = format_duration(latency.fastest), format_duration(latency.slow_tenth)
    spread = f"fastest {fastest}, 90% within {slow}, {latency.runs} runs"
    row("median", f"{format_duration(latency.median)}  ({spread})")


def precision(error: float) -> None:
    same = "the same as in full precision: this processor or model has no use for it"
    row("precision", f"half, {f'error {error:.1e} of the largest value' if error else same}")


def steps(times: Sequence[StepTime], peaks: Peaks) -> None:
    total = sum(step.seconds for step in times) or 1
    table = Table(box=None, pad_edge=False)
    for heading in ("ms", "%", "GFLOP/s", "GB/s"):
        table.add_column(heading, justify="right", no_wrap=True, min_width=max(len(heading), 4))
    table.add_column("step", no_wrap=True, min_width=36)
    table.add_column("nodes", overflow="fold", min_width=30)
    for step in times:
        work, speed = step.work, step.operations_a_second / 1e9
        name = f"{work.kernel} {'x'.join(map(str, work.shape))}{f', {step.count} times' if step.count > 1 else ''}"
        figures = [f"{step.seconds * 1e3:.3f}", f"{100 * step.seconds / total:.1f}", f"{speed:.0f}" if speed else ""]
        table.add_row(
            *map(Text, [*figures, f"{step.bytes_a_second / 1e9:.1f}", name, plain_text(format_nodes(work.origins))])
        )
    peak = [f"{peaks.operations_a_second / 1e9:.0f}", f"{peaks.bytes_a_second / 1e9:.1f}"]
    table.add_row(f"{total * 1e3:.3f}", "100", *peak, "total, and this machine's peaks", "", style="bold")
    console = Console()
    console.width = max(console.width, 120)
    console.print(table, crop=False)


def format_nodes(origins: Sequence[str]) -> str:
    """The last one by name, which finds the place in the model, and the others by op."""
    return ", ".join([*(origin.split(" ")[0] for origin in origins[:-1]), *origins[-1:]])


def format_duration(seconds: float) -> str:
    return f"{seconds:.2f} s" if seconds >= 1 else f"{seconds * 1e3:.3f} ms"


def verdict(report: Report) -> None:
    worst_first = sorted(report.outputs.items(), key=lambda item: item[1].agrees)
    rows("outputs", [f"{name}  {'agrees' if d.agrees else 'DIFFERS'}, error {d.error:.1e}" for name, d in worst_first])
    host_ops(report.host_ops)
    if (culprit := report.culprit) is None:
        row("agrees", "every output matches the reference", "bold green")
        return
    row("differs", f"first at {culprit.node}", "bold red")
    row("", f"its result {culprit.name!r} has {culprit.difference.detail}")
    if culprit.is_random:
        row("", "that value is random: two runs of the reference differ there too")
