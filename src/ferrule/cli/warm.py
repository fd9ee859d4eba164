"""`ferrule warm`."""

from typing import Annotated

import typer

from ferrule import api, cache
from ferrule.cli import display
from ferrule.cli.commands import Device, Inputs, Model, Precision, Seed, Shapes, app, feeding
from ferrule.errors import UnsupportedError
from ferrule.tooling import hub


@app.command()
def warm(
    model: Model,
    inputs: Inputs = None,
    shapes: Shapes = None,
    run: Annotated[bool, typer.Option("--run", help="Also run once, for code that depends on the inputs.")] = False,
    device: Device = "cpu",
    seed: Seed = 0,
    precision: Precision = "full",
) -> None:
    """Compile a model into the cache, so that a service which starts later is ready at once."""
    graph = api.load(path := hub.locate(model))
    program, feeds = api.compile(graph, device, precision=precision), None
    if run or inputs or shapes or not (program.compilations or program.statistics["cache_hits"]):
        with feeding(graph, inputs, shapes, seed) as feeds:
            program.run(feeds)
    cache.finish_writing()
    # A second start shows whether the cache serves.
    program = api.compile(api.load(path), device, precision=precision)
    if feeds is not None:
        program.run(feeds)
    if program.compilations or not program.statistics["cache_hits"]:
        raise UnsupportedError(
            f"{model} was not kept in {cache.cache_folder()}; check that the folder can be written, that "
            "FERRULE_CACHE_MB is over three times the model's size, and that its files are not being changed"
        )
    display.row(
        "cache", f"{cache.cache_folder()} has the code and {program.statistics['weight_bytes'] / 1e6:.1f} MB of weights"
    )
