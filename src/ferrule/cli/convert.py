"""`ferrule convert`."""

from pathlib import Path
from typing import Annotated

import typer

from ferrule import api
from ferrule.cli import display
from ferrule.cli.commands import Model, app
from ferrule.formats.detection import format_for
from ferrule.tooling import hub


@app.command()
def convert(
    model: Model,
    destination: Annotated[
        Path,
        typer.Argument(
            metavar="DESTINATION",
            help="The suffix names the format: .ferrule, .onnx, .fb (SameDiff); .json, .textproto or .onnxtxt (ONNX as "
            "text); .safetensors (the weights alone).",
        ),
    ],
    weights: Annotated[
        Path | None, typer.Option(help="A safetensors file whose arrays replace the weights of the same names.")
    ] = None,
) -> None:
    """Write a model in another format."""
    format_for(destination)  # A mistyped suffix should not have to wait for a download.
    graph = api.load(hub.locate(model))
    if weights is not None:
        from ferrule.formats.safetensors import load_weights

        graph = load_weights(graph, weights)
    api.save(graph, destination)
    display.row("saved", str(destination))
