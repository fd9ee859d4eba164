"""`ferrule quantize`."""

from contextlib import ExitStack
from pathlib import Path
from typing import Annotated

import typer

from ferrule import api, quantization
from ferrule.cli import display
from ferrule.cli.commands import Model, Seed, Shapes, Threads, app, feeding
from ferrule.compiler.lazy_graph import inputs_of
from ferrule.errors import FeedError
from ferrule.quantization.settings import Settings
from ferrule.tooling import arrays, hub

_SAMPLES = "A .npz or .npy file with the inputs of one run, or a folder of such files. Repeatable."


@app.command()
def quantize(
    model: Model,
    destination: Annotated[Path, typer.Argument(metavar="DESTINATION", help="The .onnx file to write.")],
    mode: Annotated[
        str | None,
        typer.Option(help="static, dynamic or weights.", show_default="static with --data, else dynamic"),
    ] = None,
    data: Annotated[list[Path] | None, typer.Option(help=f"Samples to calibrate and measure on. {_SAMPLES}")] = None,
    validation: Annotated[list[Path] | None, typer.Option(help="Other samples, to measure on instead.")] = None,
    calibration: Annotated[str, typer.Option(help="minmax, percentile or mse.")] = Settings.calibration,
    percentile: Annotated[float, typer.Option(help="For --calibration percentile.")] = Settings.percentile,
    bits: Annotated[int, typer.Option(help="8, or 4 for the mode weights.")] = 8,
    block_size: Annotated[int, typer.Option(help="Weights that share a scale, in that mode.")] = Settings.block_size,
    max_error: Annotated[
        float | None, typer.Option(help="Leave the layers that hurt most in float, until the error is within this.")
    ] = None,
    exclude: Annotated[list[str] | None, typer.Option(help="A node to leave in float. Repeatable.")] = None,
    reduce_range: Annotated[
        bool, typer.Option("--reduce-range", help="7-bit weights, for ONNX Runtime on x86 without VNNI.")
    ] = False,
    shapes: Shapes = None,
    seed: Seed = 0,
    threads: Threads = None,
) -> None:
    """Write a model with 8- or 4-bit weights, and compare its size, speed and answers with the float one's."""
    path = hub.locate(model)
    graph = inputs_of(api.load(path))
    samples, checks = (arrays.read_samples(graph, paths) if paths else None for paths in (data, validation))
    with ExitStack() as stack:
        if is_made_up := not (samples or checks):
            if mode == "static" or max_error is not None:
                raise FeedError("--mode static and --max-error need real inputs; give them with --data")
            checks = [stack.enter_context(feeding(graph, None, shapes, seed))]
        report = quantization.quantize(
            path,
            destination,
            mode=mode,
            data=samples,
            validation=checks,
            calibration=calibration,
            percentile=percentile,
            bits=bits,
            block_size=block_size,
            max_error=max_error,
            exclude=exclude or (),
            reduce_range=reduce_range,
            threads=threads,
        )
    for label, lines in report.rows().items():
        display.rows(label, [f"{lines[0]}, on made-up inputs"] if is_made_up and label == "error" else lines)
    display.row("saved", str(destination))
