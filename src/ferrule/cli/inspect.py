"""`ferrule inspect`."""

import json
from pathlib import Path
from typing import Annotated

import typer

from ferrule import api
from ferrule.cli import display, inspect_display
from ferrule.cli.commands import Inputs, Model, Precision, Seed, Shapes, Threads, app
from ferrule.compiler.options import Options
from ferrule.errors import FeedError, GraphError, MissingFileError, RunError, UnsupportedError
from ferrule.tooling import arrays, examples, hub

_ADVICE = "Some inputs were made up and may not suit this model; set them with --shape or --input."


@app.command()
def inspect(
    model: Model,
    inputs: Inputs = None,
    shapes: Shapes = None,
    static: Annotated[bool, typer.Option("--static", help="Only read the file: compile and run nothing.")] = False,
    steps: Annotated[bool, typer.Option("--steps", help="List every step, and the nodes that fused into it.")] = False,
    stage: Annotated[
        str | None, typer.Option("--graph", help="Print the graph (imported, specialized or rewritten), or the plan.")
    ] = None,
    assembly: Annotated[int | None, typer.Option(min=0, metavar="STEP", help="Print this step's assembly.")] = None,
    llvm: Annotated[int | None, typer.Option(min=0, metavar="STEP", help="Print this step's LLVM IR.")] = None,
    as_json: Annotated[bool, typer.Option("--json", help="Print everything as JSON.")] = False,
    html: Annotated[Path | None, typer.Option(help="Save a page that draws the graph before and after fusion.")] = None,
    seconds: Annotated[float, typer.Option(min=0, max=86400, help="How long to keep timing the steps.")] = 0.5,
    seed: Seed = 0,
    threads: Threads = None,
    precision: Precision = "full",
) -> None:
    """Show what a model holds, and what the compiler makes of it for the CPU."""
    from ferrule.tooling import inspection, page  # Here, since they load LLVM.

    if stage not in (None, *inspection.STAGES):
        raise UnsupportedError(f"there is no stage {stage!r}; choose from {', '.join(inspection.STAGES)}")
    needs_run = bool(steps or (assembly, llvm) != (None, None) or stage not in (None, "imported"))
    if static and needs_run:
        raise UnsupportedError("steps, their code and later stages need a run; leave out --static")
    if html and (html.is_dir() or not html.parent.is_dir()):
        raise MissingFileError(f"{html} cannot be written; give a file in a folder that exists")
    options, path = Options("cpu", threads, precision), hub.locate(model)
    if html and html.exists() and Path(path).exists() and html.samefile(path):
        raise UnsupportedError(f"the page would replace the model {html}; give another file")
    graph = inspection.labeled(api.load(path))
    report = inspection.summarize(graph)
    if stage == "imported":
        report["graph"] = inspection.graph_text(graph)
    measured = None
    if needs_run or not (static or (stage and not as_json and not html)):
        given = arrays.read_inputs(graph, inputs or ())
        try:
            feeds = examples.complete_feeds(graph, given, shapes or (), seed)
            compiled = inspection.compile_and_measure(graph, feeds, options, seconds, bool(shapes))
        except (FeedError, GraphError, RunError) as error:
            if examples.required_inputs(graph).keys() - given.keys():
                error.add_note(_ADVICE)
            if needs_run or inputs or shapes:
                raise
            # Nobody asked for a run, so what is known without one is still shown.
            report["not_run"] = "\n".join([str(error), *getattr(error, "__notes__", ())])
        else:
            report, measured = report | compiled.report, feeds
            if stage and stage != "imported":
                report["graph"] = compiled.stage_text(stage)
            if assembly is not None:
                report["assembly"] = compiled.assembly(assembly)
            if llvm is not None:
                report["llvm"] = "\n".join(compiled.llvm(llvm))
    if html:
        page.write_page(Path(model).name, graph, report, measured, html)
    if as_json:
        print(json.dumps(report, indent=1))
        return
    inspect_display.report(report, steps)
    if html:
        display.row("page", str(html))
