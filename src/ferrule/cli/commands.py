"""The commands and their options."""

import sys
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Annotated, Any

import typer

from ferrule import api
from ferrule.cli import display
from ferrule.compiler.lazy_graph import inputs_of
from ferrule.compiler.options import DEVICES, Options
from ferrule.errors import FerruleError, GraphError, RunError
from ferrule.ir import Graph
from ferrule.runtime.system import usable_cores
from ferrule.tooling import arrays, benchmark, examples, hub
from ferrule.tooling import check as checking
from ferrule.tooling import profile as profiling
from ferrule.version import __version__

# `check` exits with 1 for a difference, as `diff` does, so anything that stops a command is 2.
DIFFERENT, FAILED = 1, 2

app = typer.Typer(add_completion=False, no_args_is_help=True, pretty_exceptions_enable=False)

Model = Annotated[str, typer.Argument(metavar="MODEL", help="A model file, or hf:OWNER/REPO/FILE on the model hub.")]
Inputs = Annotated[
    list[str] | None,
    typer.Option(
        "--input",
        "-i",
        help="FILE, NAME=FILE, NAME=JSON or a folder of input_N.pb. A file is .npy, .npz or .pb. Repeatable. "
        "Inputs that are left out are random.",
    ),
]
Shapes = Annotated[
    list[str] | None,
    typer.Option(
        "--shape",
        help="1x3x224x224, INPUT=1,3,224,224 or SIZE_NAME=64, for random inputs. Repeatable. "
        f"Sizes left open are {examples.DEFAULT_SIZES}.",
    ),
]
Seed = Annotated[int, typer.Option(min=0, help="The seed of the random inputs.")]
Device = Annotated[str, typer.Option(help=f"One of: {', '.join(DEVICES)}.")]
Precision = Annotated[str, typer.Option(help="full, or half to let products use bfloat16. Its error is then shown.")]
Threads = Annotated[int | None, typer.Option(min=1, help="The most threads to use.", show_default="one a core")]


def _show_version(wanted: bool) -> None:
    if wanted:
        print(f"ferrule {__version__}")
        raise typer.Exit


@app.callback()
def _ferrule(
    version: Annotated[
        bool, typer.Option("--version", callback=_show_version, is_eager=True, help="Print the version.")
    ] = False,
) -> None:
    """Compile neural networks to machine code and run them."""


@contextmanager
def feeding(graph: Graph, inputs: list[str] | None, shapes: list[str] | None, seed: int) -> Iterator[dict[str, Any]]:
    """The feeds for a block that runs the model. If made-up ones may be why it fails, the error says so."""
    graph = inputs_of(graph)
    given = arrays.read_inputs(graph, inputs or ())
    feeds = examples.complete_feeds(graph, given, shapes or (), seed)
    display.inputs(feeds, given)
    try:
        yield feeds
    except (GraphError, RunError) as error:
        if len(feeds) > len(given):
            error.add_note("Some inputs were made up and may not suit this model; set them with --shape or --input.")
        raise


@app.command()
def run(
    model: Model,
    inputs: Inputs = None,
    shapes: Shapes = None,
    output: Annotated[
        Path | None, typer.Option("--output", "-o", help="Save the outputs as FILE.npz, or a single one as FILE.npy.")
    ] = None,
    seed: Seed = 0,
    device: Device = "cpu",
    threads: Threads = None,
    precision: Precision = "full",
) -> None:
    """Run a model once, and print or save its outputs."""
    if output:
        arrays.check_destination(output)
    graph = api.load(hub.locate(model))
    program = api.compile(graph, device, threads=threads, precision=precision)
    with feeding(graph, inputs, shapes, seed) as feeds:
        results = program.run(feeds)
    display.outputs(results)
    if precision != "full":
        display.precision(benchmark.largest_error(results, api.compile(graph, device, threads=threads).run(feeds)))
    display.host_ops(program.host_ops)
    if output:
        arrays.save_results(results, output)
        display.row("saved", str(output))


@app.command()
def bench(
    model: Model,
    inputs: Inputs = None,
    shapes: Shapes = None,
    seconds: Annotated[float, typer.Option(min=0, max=86400, help="How long to keep timing runs.")] = 3,
    seed: Seed = 0,
    device: Device = "cpu",
    threads: Threads = None,
    precision: Precision = "full",
    profile: Annotated[
        bool, typer.Option("--profile", help="Show each step's time beside the machine's peaks.")
    ] = False,
    trace: Annotated[Path | None, typer.Option(help="Save one run's steps as a Chrome trace, in FILE.json.")] = None,
) -> None:
    """Time a model: from its file to the first result, and each run after that."""
    path = hub.locate(model)
    loading, graph = benchmark.timed(lambda: api.load(path))
    with feeding(graph, inputs, shapes, seed) as feeds:
        preparing, program = benchmark.timed(lambda: api.compile(graph, device, threads=threads, precision=precision))
        first_run, results = benchmark.timed(lambda: program.run(feeds))
        latency = benchmark.measure(lambda: program.run(feeds), seconds)
    if profile or trace:
        steps, one_run = profiling.profile(program, feeds, seconds)
        if profile:
            display.steps(steps, profiling.measure_peaks(threads or usable_cores()))
        if trace:
            profiling.write_chrome_trace(one_run, trace)
            display.row("trace", str(trace))
    display.timings(loading, preparing + first_run, latency)
    if precision != "full":
        display.precision(benchmark.largest_error(results, api.compile(graph, device, threads=threads).run(feeds)))
    display.host_ops(program.host_ops)
    display.row("device", benchmark.describe_device(device, threads))
    display.row("versions", benchmark.versions())


@app.command()
def check(
    model: Model,
    inputs: Inputs = None,
    shapes: Shapes = None,
    tolerance: Annotated[
        float, typer.Option(min=0, max=1, help="The largest error allowed, as a share of the largest value.")
    ] = checking.TOLERANCE,
    seed: Seed = 0,
    device: Device = "cpu",
    threads: Threads = None,
) -> None:
    """Run a device against the NumPy reference, and name the first node that differs."""
    options, graph = Options(device, threads), api.load(hub.locate(model))
    with feeding(graph, inputs, shapes, seed) as feeds:
        report = checking.check(graph, feeds, options, tolerance)
    display.verdict(report)
    if report.culprit:
        raise typer.Exit(DIFFERENT)


def main() -> None:
    try:
        app(prog_name="ferrule")
    except (FerruleError, OSError, MemoryError) as error:
        display.failure(error)
        sys.exit(FAILED)
