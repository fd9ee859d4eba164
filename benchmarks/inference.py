"""Latency at batch 1, or throughput in batches, beside ONNX Runtime and OpenVINO, as a Markdown table.

It needs the `benchmark` extra.
"""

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


def on_openvino_streams(path: Path, feeds: dict, threads: int, half: bool):
    """Its throughput mode, in which the samples of a batch are requests that run side by side."""
    import openvino

    samples = [
        dict(zip(feeds, arrays, strict=True)) for arrays in zip(*(x[:, None] for x in feeds.values()), strict=True)
    ]
    model = openvino.Core().read_model(path)
    model.reshape({name: array.shape for name, array in samples[0].items()})
    settings = {"INFERENCE_NUM_THREADS": threads, "INFERENCE_PRECISION_HINT": "bf16" if half else "f32"}
    settings |= {"PERFORMANCE_HINT": "THROUGHPUT", "NUM_STREAMS": threads}
    queue = openvino.AsyncInferQueue(openvino.compile_model(model, "CPU", settings))

    def run() -> None:
        for sample in samples:
            queue.start_async(sample, share_inputs=True)
        queue.wait_all()

    return run


def operations(path: Path, feeds: dict) -> int:
    """Two for each multiply-add that the direct form of each kernel has."""
    import ferrule

    ferrule.compile(ferrule.load(path)).launch(feeds, trace=(trace := []))
    return sum(step.operations for step, _, _ in trace)


def latency_table(options: argparse.Namespace) -> dict[str, float]:
    from ferrule.tooling.profile import measure_peaks

    columns = ["ferrule, ms", "ONNX Runtime, ms", "OpenVINO, ms", *["Its throughput mode, ms"] * (options.batch > 1)]
    print(f"| Model | {' | '.join(columns)} | Lead over the fastest | Error | Share of the peak |")
    print("| --- |" + " ---: |" * (len(columns) + 3))
    leads, peak = {}, max(measure_peaks(options.threads).operations_a_second for _ in range(3))
    for name in options.names:
        arguments = models.path(name), models.feeds(name, options.batch), options.threads, options.half
        engines = [on_ferrule, on_onnxruntime, on_openvino, on_openvino_streams]
        with ExitStack() as stack:
            engines = engines[: 2 if name in models.TREES else len(columns)]
            workers = [stack.enter_context(Worker(on, *arguments)) for on in engines]
            times = medians(workers, options.rounds)
        pairs = zip(workers[0].result, workers[1].result, strict=True)
        error = max(np.abs(ours - theirs).max() / (np.abs(theirs).max() or 1) for ours, theirs in pairs)
        leads[name], share = min(times[1:]) / times[0], operations(*arguments[:2]) / times[0] / peak
        figures = [f"{seconds * 1e3:.{3 if seconds < 1e-3 else 1}f}" for seconds in times]
        figures += [""] * (len(columns) - len(times)) + [
            f"{leads[name]:.2f}",
            f"{error:.0e}",
            f"{share:.0%}" * (share > 0),
        ]
        print(f"| {name} | {' | '.join(figures)} |", flush=True)
    print(f"| **Geometric mean** |{' |' * len(columns)} **{statistics.geometric_mean(leads.values()):.2f}** | | |")
    print(f"\nThe peak is {peak / 1e9:.0f} GFLOP/s.")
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
    parser.add_argument("--batch", type=int, default=1)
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
