"""ferrule's quantiser against ONNX Runtime's: the error on inputs that calibration did not see, and speed on ferrule.

It fails unless ferrule's files are as accurate and as fast as ONNX Runtime's, and unless a model that is given a
limit on its error keeps it and is still faster than in float32.
"""

import argparse
import os
import statistics
import sys
import tempfile
import time
from pathlib import Path

import models
import numpy as np
import onnx
from PIL import Image, ImageDraw

import ferrule
from ferrule.quantization.measuring import error_of

os.environ.setdefault("ORT_DISABLE_TELEMETRY", "1")

CASES = {"resnet50": ["static"], "minilm": ["dynamic", "static"], "ocr_recognise": ["limit"]}
# Two files with the same plan differ by about this much from one measurement to the next.
NOISE = 1.02
WORDS = ["invoice", "total", "42", "amount", "due", "by", "March", "street", "17", "order", "paid", "thank", "you"]


def sample(name: str, seed: int) -> dict[str, np.ndarray]:
    if name != "ocr_recognise":
        return models.feeds(name, seed=seed)
    # Noise would be read as blanks, which is too easy.
    rng, image = np.random.default_rng(seed), Image.new("RGB", (320, 48), "white")
    ImageDraw.Draw(image).text((6, 8), " ".join(rng.choice(WORDS, 4)), "black", font_size=int(rng.integers(24, 32)))
    pixels = np.asarray(image).transpose(2, 0, 1)[None] / 127.5 - 1 + rng.normal(0, 0.02, (1, 3, 48, 320))
    return {"x": pixels.astype(np.float32)}


def quantize_with_peer(source: Path, file: Path, mode: str, seen: list[dict]) -> None:
    """With the settings that make it most accurate: a scale for each channel, and all eight bits."""
    from onnxruntime import quantization

    model = onnx.load(source)
    if mode == "dynamic":
        quantization.quantize_dynamic(model, file, per_channel=True)
        return
    if model.opset_import[0].version < 13:  # It writes an invalid file otherwise.
        model = onnx.version_converter.convert_version(model, 13)
    batches = iter(seen)
    reader = type("Samples", (quantization.CalibrationDataReader,), {"get_next": lambda _: next(batches, None)})()
    # In a transformer, rounding the masked scores and the norms too would ruin the answers.
    types = None if any(node.op_type == "Conv" for node in model.graph.node) else ["MatMul", "Gather"]
    settings = {"per_channel": True, "activation_type": quantization.QuantType.QUInt8, "op_types_to_quantize": types}
    quantization.quantize_static(model, file, reader, **settings)


def peer_results(file: Path, samples: list[dict]) -> list[dict]:
    import onnxruntime

    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = 1
    options.add_session_config_entry("session.x64quantprecision", "1")  # Or its sums saturate without VNNI.
    session = onnxruntime.InferenceSession(file, options, providers=["CPUExecutionProvider"])
    names = [output.name for output in session.get_outputs()]
    return [dict(zip(names, session.run(None, feeds), strict=True)) for feeds in samples]


def interleaved(programs: dict, feeds: dict, seconds: float) -> dict[str, float]:
    """The median of each, over short turns."""
    times, end = {label: [] for label in programs}, time.perf_counter() + seconds
    while time.perf_counter() < end:
        for label, program in programs.items():
            program.run(feeds)
            for _ in range(5):
                start = time.perf_counter()
                program.run(feeds)
                times[label].append(time.perf_counter() - start)
    return {label: statistics.median(own) for label, own in times.items()}


def compare(name: str, mode: str, folder: Path, args: argparse.Namespace) -> list[str]:
    """Print a case's figures, and return what it misses."""
    seen, unseen = ([sample(name, seed) for seed in range(first, first + args.samples)] for first in (1000, 0))
    files = {"float32": models.path(name), "ferrule": folder / "ferrule.onnx"}
    options = {"data": seen, "threads": args.threads, "timing": False}
    if mode == "limit":
        files["no limit"] = folder / "plain.onnx"
        limit = ferrule.quantize(files["float32"], files["no limit"], **options).error * args.share
        report = ferrule.quantize(files["float32"], files["ferrule"], max_error=limit, **options)
        spared = sum(layer in report.in_float for layer in report.sensitivity)
        print(f"{name}, with a limit of {limit:.4f}: {spared} of {len(report.sensitivity)} layers stay in float")
    else:
        ferrule.quantize(files["float32"], files["ferrule"], mode=mode, **options)
        quantize_with_peer(files["float32"], files.setdefault("onnxruntime", folder / "peer.onnx"), mode, seen)
        print(f"{name}, {mode}")

    programs = {label: ferrule.compile(ferrule.load(file), threads=args.threads) for label, file in files.items()}
    results = {label: [program.run(feeds) for feeds in unseen] for label, program in programs.items()}
    errors = {label: error_of(found, results["float32"]) for label, found in results.items()}
    times = {} if args.no_timing else interleaved(programs, unseen[0], args.seconds)
    for label, file in files.items():
        on_peer = (
            ""
            if label == "float32"
            else f" ({error_of(peer_results(file, unseen), results['float32']):.4f} on ONNX Runtime)"
        )
        speed = f"{times[label] * 1e3:8.3f} ms" if times else ""
        print(
            f"  {label:<12}{file.stat().st_size / 1e6:6.1f} MB{speed}  error {errors[label]:.4f}{on_peer}", flush=True
        )

    if mode == "limit":
        holds = {
            "plain int8 misses the limit": errors["no limit"] > limit,
            "the limit is kept": errors["ferrule"] <= limit,
            "it is faster than float32": not times or times["ferrule"] < times["float32"],
        }
    else:
        holds = {
            "it is as accurate": errors["ferrule"] <= errors["onnxruntime"],
            "it is no slower": not times or times["ferrule"] <= NOISE * times["onnxruntime"],
        }
    return [f"{name}, {mode}: it is not so that {claim}" for claim, held in holds.items() if not held]


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*", metavar="name", help=", ".join(CASES))
    parser.add_argument("--no-timing", action="store_true", help="compare only sizes and errors")
    parser.add_argument("--samples", type=int, default=16, help="how many to calibrate on, and how many to test on")
    parser.add_argument("--share", type=float, default=0.5, help="the limit, as a share of plain int8's error")
    parser.add_argument("--seconds", type=float, default=8, help="how long to time each case")
    parser.add_argument("--threads", type=int)
    args = parser.parse_args()
    if unknown := set(args.names) - CASES.keys():
        parser.error(f"there is no model {min(unknown)}; choose from {', '.join(CASES)}")
    misses = []
    for name in args.names or CASES:
        for mode in CASES[name]:
            with tempfile.TemporaryDirectory() as folder:
                misses += compare(name, mode, Path(folder), args)
    print("\n".join(misses) or "all hold")
    return int(bool(misses))


if __name__ == "__main__":
    sys.exit(main())
