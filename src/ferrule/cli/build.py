"""`ferrule build`."""

from pathlib import Path
from typing import Annotated

import typer

from ferrule import api
from ferrule.c_library.targets import TARGETS
from ferrule.cli import display
from ferrule.cli.commands import Model, app
from ferrule.compiler.lazy_graph import inputs_of
from ferrule.errors import FeedError
from ferrule.tooling import examples, hub


@app.command()
def build(
    model: Model,
    folder: Annotated[Path, typer.Option("--output", "-o", metavar="FOLDER", help="Where to write the library.")],
    target: Annotated[str, typer.Option(help=f"One of: {', '.join(TARGETS)}.")] = "host",
    shapes: Annotated[
        list[str] | None,
        typer.Option(
            "--shape", help="1x3x224x224, INPUT=1,3,224,224 or SIZE_NAME=64. Repeatable. Other sizes stay open."
        ),
    ] = None,
    state: Annotated[
        list[str] | None,
        typer.Option(metavar="INPUT=OUTPUT", help="Keep an output, and feed it to an input next time. Repeatable."),
    ] = None,
    name: Annotated[
        str | None, typer.Option(help="What the names of files and functions start with.", show_default="the folder's")
    ] = None,
    precision: Annotated[str, typer.Option(help="full, or half to let products use bfloat16.")] = "full",
    general: Annotated[
        bool, typer.Option("--general", help="Assume nothing of open sizes that the model does not require.")
    ] = False,
) -> None:
    """Write a model as a C library that needs no Python: an object file, a header, weights and an example."""
    graph = api.load(hub.locate(model))
    inputs = inputs_of(graph)
    links = dict(_link(text, list(inputs.inputs)) for text in state or ())
    fixed = examples.fixed_shapes(inputs, shapes or ())
    library = api.build(
        graph, folder, name=name, target=target, precision=precision, shapes=fixed, state=links, general=general
    )
    display.row("code", f"{library.object}  {library.object.stat().st_size / 1e3:.0f} kB")
    display.row("weights", f"{library.weights}  {library.weights.stat().st_size / 1e6:.1f} MB")
    display.row("header", str(library.header))


def _link(text: str, inputs: list[str]) -> tuple[str, str]:
    """Either name may itself hold an equals sign."""
    for name in sorted(inputs, key=len, reverse=True):
        if text.startswith(f"{name}="):
            return name, text[len(name) + 1 :]
    name, sign, output = text.partition("=")
    if not sign:
        raise FeedError(f"--state {text} names no output; write it as INPUT=OUTPUT")
    return name.strip(), output.strip()
