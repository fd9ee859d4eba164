"""The `tune` command."""

from pathlib import Path
from typing import Annotated

import typer

from ferrule import api
from ferrule.cli import commands, display
from ferrule.compiler.options import Options
from ferrule.tooling import hub


@commands.app.command()
def tune(
    model: commands.Model,
    inputs: commands.Inputs = None,
    shapes: commands.Shapes = None,
    seed: commands.Seed = 0,
    device: Annotated[str, typer.Option(help="cpu, opencl or cuda, with :N to choose among several.")] = "opencl",
    threads: commands.Threads = None,
    precision: commands.Precision = "full",
    thorough: Annotated[bool, typer.Option("--thorough", help="Try every candidate, not only the likeliest.")] = False,
    output: Annotated[
        Path | None,
        typer.Option("--output", "-o", help="The results file to add to.", show_default="the one that programs read"),
    ] = None,
) -> None:
    """Measure blocking, work-group and tile sizes for a model's kernels, and keep the quickest."""
    from ferrule.tooling import tuner  # Here, since it loads LLVM.

    options, graph = Options(device, threads, precision), api.load(hub.locate(model))
    with commands.feeding(graph, inputs, shapes, seed) as feeds:
        findings, path = tuner.tune(
            graph, feeds, options, thorough, output, lambda done, total: display.row("trial", f"{done} of {total}")
        )
    for finding in findings:
        if finding.seconds < finding.default_seconds:
            gain = finding.default_seconds / finding.seconds
            display.row("changed", f"{finding.key} to {list(finding.choice)}, {gain:.2f} times as fast")
    display.row("saved", f"{len(findings)} kernels in {path}")
