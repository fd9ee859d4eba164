"""The `selftest` command."""

import re
from pathlib import Path
from typing import Annotated, Any

import typer

from ferrule.cli import commands, display
from ferrule.errors import FeedError


@commands.app.command()
def selftest(
    device: Annotated[str, typer.Option(help="cuda or opencl, with :N to choose among several.")] = "cuda",
    only: Annotated[str, typer.Option(help="A regular expression that names of cases and networks must contain.")] = "",
    sample: Annotated[int | None, typer.Option(min=0, help="Run so many of the cases, evenly spread.")] = None,
    race: Annotated[bool, typer.Option(help="Time ResNet-50 and MiniLM beside the peers that are installed.")] = True,
    timeout: Annotated[float, typer.Option(min=1, max=86400, help="Seconds after which a case counts as hung.")] = 120,
    output: Annotated[Path, typer.Option("--output", "-o", help="The report's file.")] = Path("ferrule-selftest.md"),
) -> None:
    """Test every op on a GPU against the reference, race the peers, and write a report to attach to a bug."""
    from ferrule.tooling.selftest.cases import Case, onnx_cases, own_cases
    from ferrule.tooling.selftest.race import NETWORKS
    from ferrule.tooling.selftest.suite import Suite

    try:
        pattern = re.compile(only)
    except re.error as error:
        raise FeedError(f"--only {only!r} is no regular expression ({error}); try a plain word, such as conv") from None
    if output.is_dir() or not output.parent.is_dir():
        raise FeedError(f"the report cannot be written to {output}; name a file in a folder that exists")
    networks = {name: make for name, make in NETWORKS.items() if race and pattern.search(name)}

    def cases() -> list[Case]:
        display.row("device", suite.report.facts["Driver"])
        found = [] if sample == 0 else [case for case in (*own_cases(), *onnx_cases()) if pattern.search(case.name)]
        if sample is not None and sample < len(found):
            found = [found[number * len(found) // sample] for number in range(sample)]
        if not found and not networks:
            raise FeedError("nothing is left to test; widen --only or --sample")
        display.row("planned", f"{len(found)} cases and {len(networks)} networks")
        return found

    def show(outcome: Any) -> None:
        if outcome.is_fault or suite.report.races:
            first_line = outcome.detail.partition("\n")[0]
            display.row(outcome.verdict, f"{outcome.name}: {first_line}", "bold red" if outcome.is_fault else "bold")
        elif not len(suite.report.cases) % 100:
            display.row("so far", suite.report.summary())

    suite = Suite(device, output, timeout, show)
    report = suite.run(cases, networks)
    if report.unfinished:
        display.row("stopped", report.unfinished, "bold red")
    display.row("result", report.summary())
    display.row("report", str(output))
    if report.has_faults:
        raise typer.Exit(commands.DIFFERENT)
