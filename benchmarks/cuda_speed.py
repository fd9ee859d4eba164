"""ferrule beside torch.compile on an NVIDIA card: `python benchmarks/cuda_speed.py`, with the `export` extra.

Both run the same seeded float16 weights, on inputs that are already on the card, and leave their results there.
PyTorch has frozen weights and CUDA graphs. Each case runs in a process of its own, with every cache empty.
"""

import argparse
import json
import os
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from pathlib import Path

import torch
import transformers

import ferrule

MODELS = ("minilm", "resnet50")
# The least speed, as a fraction of torch.compile's, at each batch size.
GOALS = {1: 1.0, 64: 0.6}
MAX_ERROR = 2e-2


class FirstOutput(torch.nn.Module):
    def __init__(self, model: torch.nn.Module) -> None:
        super().__init__()
        self.model = model

    def forward(self, *inputs: torch.Tensor) -> torch.Tensor:
        return self.model(*inputs)[0]


def seeded(name: str, batch: int, attention: str = "sdpa") -> tuple[torch.nn.Module, dict[str, torch.Tensor]]:
    """A float32 model and its inputs."""
    torch.manual_seed(0)
    if name == "resnet50":
        model = transformers.ResNetForImageClassification(transformers.ResNetConfig(num_labels=1000))
        # The norms learn the size of the features, and each block adds little. Else rounding errors grow with depth.
        with torch.no_grad():
            for path, module in model.named_modules():
                if isinstance(module, torch.nn.BatchNorm2d):
                    module.momentum = None
                    module.weight.fill_(0.1 if path.endswith("layer.2.normalization") else 1)
            model.train()(torch.randn(4, 3, 224, 224))
        inputs = {"pixel_values": torch.randn(batch, 3, 224, 224)}
    else:
        sizes = {"hidden_size": 384, "num_hidden_layers": 6, "num_attention_heads": 12, "intermediate_size": 1536}
        settings = transformers.BertConfig(**sizes, attn_implementation=attention)
        model = transformers.BertModel(settings, add_pooling_layer=False)
        inputs = {"input_ids": torch.randint(2000, 9000, (batch, 128))}
    return FirstOutput(model).eval(), inputs


def in_half(inputs: dict[str, torch.Tensor], device: str) -> dict[str, torch.Tensor]:
    return {name: (x.half() if x.is_floating_point() else x).to(device) for name, x in inputs.items()}


def export(name: str, path: Path, device: str) -> None:
    model, inputs = seeded(name, 1, attention="eager")
    example, axes = tuple(in_half(inputs, device).values()), {key: {0: "batch"} for key in inputs}
    options = {"input_names": list(inputs), "output_names": ["output"], "dynamic_axes": axes, "opset_version": 17}
    torch.onnx.export(model.half().to(device), example, path, dynamo=False, **options)


def seconds(run: Callable[[], object], count: int) -> float:
    """For each of `count` runs, which are enqueued one after the other."""
    torch.cuda.synchronize()
    start = time.perf_counter()
    for _ in range(count):
        run()
    torch.cuda.synchronize()  # The whole context, so ferrule's stream too.
    return (time.perf_counter() - start) / count


@torch.no_grad()
def measure(name: str, batch: int, folder: Path) -> dict[str, dict[str, float]]:
    export(name, folder / "model.onnx", "cuda")
    model, inputs = seeded(name, batch)
    torch.backends.cudnn.allow_tf32 = False
    wanted = model.cuda()(*(x.cuda() for x in inputs.values()))
    feeds, programs = in_half(inputs, "cuda"), []
    compiled = torch.compile(model.half(), mode="reduce-overhead")

    def ours() -> object:
        if not programs:
            programs.append(ferrule.compile(ferrule.load(folder / "model.onnx"), "cuda", precision="half"))
        return programs[0].start(feeds).outputs["output"]

    def theirs() -> object:
        torch.compiler.cudagraph_mark_step_begin()
        return compiled(*feeds.values())

    engines, results = {"ferrule": ours, "torch": theirs}, {}
    for engine, run in engines.items():
        results[engine] = {"first": seconds(run, 1)}
        seconds(run, 20)
        error = float((torch.from_dlpack(run()) - wanted).abs().max() / wanted.abs().max())
        if not error < MAX_ERROR:
            raise SystemExit(f"{engine} is wrong by {error:.3g} of the largest value on {name} at batch {batch}")
        results[engine]["error"] = error
    rounds = [{engine: seconds(run, 100) for engine, run in engines.items()} for _ in range(9)]
    return {engine: results[engine] | {"run": statistics.median(r[engine] for r in rounds)} for engine in engines}


def in_new_process(name: str, batch: int) -> dict[str, dict[str, float]]:
    caches = ("FERRULE_CACHE_DIR", "TORCHINDUCTOR_CACHE_DIR", "TRITON_CACHE_DIR", "CUDA_CACHE_PATH")
    with tempfile.TemporaryDirectory() as folder:
        environment = os.environ | {each: f"{folder}/{each}" for each in caches} | {"TORCHINDUCTOR_FREEZING": "1"}
        subprocess.run([sys.executable, __file__, "--case", name, str(batch), folder], env=environment, check=True)
        return json.loads(Path(folder, "result.json").read_text())


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--models", nargs="+", choices=MODELS, default=MODELS)
    parser.add_argument("--case", nargs=3, help=argparse.SUPPRESS)
    options = parser.parse_args()
    if not torch.cuda.is_available():
        raise SystemExit("PyTorch sees no NVIDIA card")
    if options.case:
        name, batch, folder = options.case
        Path(folder, "result.json").write_text(json.dumps(measure(name, int(batch), Path(folder))))
        return
    lines, met = [], []
    for batch, goal in GOALS.items():
        for name in options.models:
            ours, theirs = in_new_process(name, batch).values()
            speed = theirs["run"] / ours["run"]
            met.append(speed >= goal and ours["first"] < theirs["first"])
            cells = [name, batch, f"{ours['run'] * 1e3:.3f}", f"{theirs['run'] * 1e3:.3f}", f"{speed:.2f}"]
            cells += [f"{ours[key]:.2g} / {theirs[key]:.2g}" for key in ("first", "error")]
            lines.append(f"| {' | '.join(map(str, cells))} | {'met' if met[-1] else 'missed'} |")
    print(f"{torch.cuda.get_device_name()}, PyTorch {torch.__version__}, ferrule {ferrule.__version__}\n")
    print("| Model | Batch | ferrule, ms | torch.compile, ms | Speed | First result, s | Error | Goal |")
    print("| --- " * 8 + "|", *lines, sep="\n")
    sys.exit(not all(met))


if __name__ == "__main__":
    main()
