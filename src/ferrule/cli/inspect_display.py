"""What `ferrule inspect` prints."""

from __future__ import annotations

from collections import Counter
from collections.abc import Mapping
from typing import Any

from ferrule.cli.display import format_duration, format_nodes, host_ops, plain_text, row, rows

Report = Mapping[str, Any]


def _amount(number: float, unit: str) -> str:
    for scale, prefix in ((1e12, "T"), (1e9, "G"), (1e6, "M"), (1e3, "k")):
        if number >= scale:
            return f"{number / scale:.3g} {prefix}{unit}"
    return f"{number} {unit}"


def _counts(counts: Mapping[str, int]) -> str:
    return ", ".join(f"{count:,} {name}" for name, count in counts.items()) or "none"


def _ops(step: Report) -> str:
    return " + ".join(dict.fromkeys(label.split(" ")[0] for label in step["nodes"])) or "a copy"


def _listing(text: str) -> None:
    print(plain_text(text.expandtabs()))


def report(found: Report, each_step: bool) -> None:
    listings = [found[key] for key in ("graph", "assembly", "llvm") if key in found]
    if not listings:
        _model(found)
        if "steps" in found:
            _compiled(found)
        elif "not_run" in found:
            row("not run", found["not_run"], "bold yellow")
    for text in [*listings, *([_steps(found)] if each_step else [])]:
        _listing(text)


def _model(found: Report) -> None:
    fed_first = sorted(found["inputs"], key=lambda each: each["stored"])
    notes = [("trainable" if e["kind"] == "trainable" else "has a stored value") * e["stored"] for e in fed_first]
    lines = [f"{each['name']}  {each['type']}  {note}".rstrip() for each, note in zip(fed_first, notes, strict=True)]
    rows("inputs", lines or ["none"])
    rows("outputs", [f"{each['name']}  {each['type']}" for each in found["outputs"]] or ["none"])
    row("ops", f"{sum(found['ops'].values()):,}: {_counts(found['ops'])}")
    stored = found["parameters"]
    row("parameters", f"{stored['count']:,} in {_amount(stored['bytes'], 'B')}: {_counts(stored['by_type'])}")


def _compiled(found: Report) -> None:
    steps = found["steps"]
    rows("run with", [f"{name}  {type}" for name, type in found["fed"].items()] or ["the stored values"])
    row("work", f"{_amount(found['flops'], 'FLOP')} in {format_duration(found['seconds'])}")
    row("steps", f"{len(steps):,}: {_counts(dict(Counter(step['kernel'] for step in steps).most_common()))}")
    row("composites", _counts(found["composites"]))
    groups = Counter(_ops(step) for step in steps if len(step["nodes"]) > 1)
    rows("fused", [f"{count:,} x {ops}" for ops, count in groups.most_common()] or ["nothing"])
    # Layers repeat, so only the slowest step of each kind is shown.
    apart: dict[str, list[Report]] = {}
    for step in sorted((step for step in steps if step["unfused"]), key=lambda step: -step["seconds"]):
        apart.setdefault(_ops(step), []).append(step)
    lines = [
        f"{len(alike):,} x {ops}, as step {alike[0]['number']}: {alike[0]['unfused']}" for ops, alike in apart.items()
    ]
    rows("not fused", lines or ["nothing"])
    declined = [f"{e['rule']}, {len(e['nodes']):,} x, first {e['nodes'][0]}: {e['reason']}" for e in found["declined"]]
    rows("declined", declined or ["nothing"])
    host_ops(found["host_ops"])


def _steps(found: Report) -> str:
    lines = [f"{'step':>5} {'ms':>9} {'%':>5}  {'kernel':36} nodes"]
    for step in found["steps"]:
        kernel = (
            f"{step['kernel']} {'x'.join(map(str, step['shape']))}{f', {n} times' if (n := step['runs']) > 1 else ''}"
        )
        figures = f"{step['seconds'] * 1e3:9.3f} {100 * step['seconds'] / (found['seconds'] or 1):5.1f}"
        lines.append(f"{step['number']:5} {figures}  {kernel:36} {format_nodes(step['nodes'])}")
        if step["unfused"]:
            lines.append(f"{'':25}not an epilogue: {step['unfused']}")
    return "\n".join(lines)
