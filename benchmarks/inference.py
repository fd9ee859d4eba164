"""Latency at batch 1 beside ONNX Runtime and OpenVINO, as a Markdown table. It needs the `benchmark` extra."""

import argparse
import statistics
from contextlib import ExitStack
from pathlib import Path

import models
import numpy as np
from workers import Worker, machine, medians


def on_ferrule(path: Path, feeds: dict, threads: int, half: bool):
    import ferrule

    program = ferrule.compile(ferrule.load(path), threads=threads, precision="half" if half else "full")
    return lambda: [*program.run(feeds).values()]


def on_onnxruntime(path: Path, feeds: dict, threads: int, half: bool):
    import onnxruntime

    settings = onnxruntime.SessionOptions()
    settings.intra_op_num_threads = threads
    settings.log_severity_level = 3
    session = onnxruntime.InferenceSession(path, settings)
    return lambda: session.run(None, feeds)


def on_openvino(path: Path, feeds: dict, threads: int, half: bool):
    import openvino

    model = openvino.Core().read_model(path)
    model.reshape(
        {name: array.shape for name, array in feeds.items() if array.shape}
    )  # It is quickest on fixed shapes.
    settings = {"INFERENCE_NUM_THREADS": threads, "INFERENCE_PRECISION_HINT": "bf16" if half else "f32"}
    request = openvino.compile_model(model, "CPU", settings).create_infer_request()
    return lambda: [*request.infer(feeds, share_inputs=True).values()]


def latency_table(options: argparse.Namespace) -> dict[str, float]:
    print("| Model | ferrule, ms | ONNX Runtime, ms | OpenVINO, ms | Lead over the faster | Error |")
    print("| --- | ---: | ---: | ---: | ---: | ---: |")
    leads = {}
    for name in options.names:
        arguments = models.path(name), models.feeds(name), options.threads, options.half
        with ExitStack() as stack:
            workers = [stack.enter_context(Worker(on, *arguments)) for on in (on_ferrule, on_onnxruntime, on_openvino)]
            times = medians(workers, options.rounds)
        pairs = zip(workers[0].result, workers[1].result, strict=True)
        error = max(np.abs(ours - theirs).max() / np.abs(theirs).max() for ours, theirs in pairs)
        leads[name] = min(times[1:]) / times[0]
        figures = " | ".join(f"{seconds * 1e3:.{3 if seconds < 1e-3 else 1}f}" for seconds in times)
        print(f"| {name} | {figures} | {leads[name]:.2f} | {error:.0e} |", flush=True)
    print(f"| **Geometric mean** | | | | **{statistics.geometric_mean(leads.values()):.2f}** | |")
    return leads


def draw(leads: dict[str, float], title: str, path: Path) -> None:
    import matplotlib
    from matplotlib.figure import Figure

    matplotlib.rcParams.update({"svg.fonttype": "none", "svg.hashsalt": "chart"})
    figure = Figure(figsize=(7.5, 1.3 + 0.27 * len(leads)), layout="constrained")
    axes, names = figure.subplots(), sorted(leads, key=leads.get)
    axes.bar_label(axes.barh(names, [leads[name] for name in names], color="#2a6fb0"), fmt="%.2f", padding=3)
    axes.axvline(1, color="#222222", linewidth=1)
    axes.set_xlabel("ferrule's speed over the faster of ONNX Runtime and OpenVINO (1 is a tie)")
    axes.spines[["top", "right"]].set_visible(False)
    figure.suptitle(title, fontsize=8)
    figure.savefig(path, metadata={"Date": None} if path.suffix == ".svg" else None)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*", default=models.NAMES, help=f"some of: {', '.join(models.NAMES)}")
    parser.add_argument("--threads", type=int, default=2)
    parser.add_argument("--rounds", type=int, default=10)
    parser.add_argument("--half", action="store_true", help="let ferrule and OpenVINO use bfloat16")
    parser.add_argument("--chart", type=Path, help="also draw the leads into this .svg or .png file")
    options = parser.parse_args()
    if unknown := set(options.names) - set(models.NAMES):
        parser.error(f"there is no model {', '.join(sorted(unknown))}")
    print(title := machine(options.threads, "ferrule", "onnxruntime", "openvino"), end="\n\n")
    if (leads := latency_table(options)) and options.chart:
        draw(leads, title, options.chart)


if __name__ == "__main__":
    main()
