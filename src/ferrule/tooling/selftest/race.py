"""Timing one engine on one network. Inputs are already on the device, and results stay there."""

from __future__ import annotations

import statistics
import tempfile
import time
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from importlib import import_module
from importlib.util import find_spec
from pathlib import Path
from typing import Any

import numpy as np

from ferrule import api
from ferrule.ir import Array
from ferrule.tooling.benchmark import largest_error
from ferrule.tooling.selftest.networks import Network, TorchLayers, bert, resnet
from ferrule.tooling.selftest.report import Timing

# It takes the element type.
NetworkMaker = Callable[[Any], Network]

NETWORKS: dict[str, NetworkMaker] = {
    f"{name} batch {batch}": partial(make, batch=batch)
    for batch in (1, 64)
    for name, make in (("minilm", bert), ("resnet50", resnet))
}
ENVIRONMENT = {"TORCHINDUCTOR_FREEZING": "1", "ORT_DISABLE_TELEMETRY": "1"}
# As a share of the largest value, against float32 on the cpu device.
MAX_ERROR = 2e-2
# torch.compile records its CUDA graph only after some runs.
WARM_UPS, ROUNDS, ROUND_SECONDS = 3, 7, 0.2


@dataclass(frozen=True)
class Engine:
    """`start` enqueues a run, `finish` waits for all, and `read` copies what `start` returned to main memory."""

    setting: str
    start: Callable[[], Any]
    finish: Callable[[], object]
    read: Callable[[Any], Any]


def _ferrule(make: NetworkMaker, device: str) -> Engine:
    network = make(np.float16)
    program = api.compile(network.build()[0], device, precision="half")
    gpu = program.accelerator
    assert gpu is not None
    feeds = {name: gpu.exported(array) for name, array in network.feeds.items()}
    return Engine(f"{device}, float16", partial(program.start, feeds), gpu.finish, lambda run: run.result()["y"])


def _card(device: str) -> int:
    """Peers have no OpenCL, so beside it they take the first card."""
    family, _, number = device.partition(":")
    return int(number or 0) if family == "cuda" else 0


def _torch(make: NetworkMaker, device: str) -> Engine:
    torch = import_module("torch")
    torch.set_grad_enabled(False)
    if has_card := torch.cuda.is_available():
        torch.cuda.set_device(_card(device))
    place, dtype = (f"cuda:{_card(device)}", "float16") if has_card else ("cpu", "float32")
    network = make(dtype)

    class Module(torch.nn.Module):  # type: ignore[misc,name-defined]
        def forward(self, *inputs: Any) -> Any:
            return network.forward(TorchLayers(torch, self.weights), *inputs)

    module = Module()
    module.weights = torch.nn.ParameterList(map(torch.from_numpy, network.build()[1]))
    compiled = torch.compile(module.to(place).eval(), mode="reduce-overhead", fullgraph=True)
    inputs = [torch.from_numpy(array).to(place) for array in network.feeds.values()]

    def start() -> Any:
        torch.compiler.cudagraph_mark_step_begin()
        return compiled(*inputs)

    finish = torch.cuda.synchronize if has_card else lambda: None
    return Engine(f"{place}, {dtype}, PyTorch {torch.__version__}", start, finish, lambda y: y.cpu().numpy())


def _onnxruntime(make: NetworkMaker, device: str) -> Engine:
    ort, cuda, card = import_module("onnxruntime"), "CUDAExecutionProvider", _card(device)
    ort.disable_telemetry_events()
    has_card = cuda in ort.get_available_providers()
    if has_card and hasattr(ort, "preload_dlls"):  # For CUDA's libraries, where pip installed them.
        ort.preload_dlls()
    kind, dtype = ("cuda", "float16") if has_card else ("cpu", "float32")
    network = make(dtype)
    with tempfile.TemporaryDirectory() as folder:
        api.save(network.build()[0], path := Path(folder, "network.onnx"))
        providers = [(cuda, {"device_id": card})] if has_card else ["CPUExecutionProvider"]
        session = ort.InferenceSession(path.read_bytes(), providers=providers)
    if has_card and cuda not in session.get_providers():
        raise ImportError(f"ONNX Runtime cannot start its {cuda}")
    binding, card = session.io_binding(), card * has_card
    values = {name: ort.OrtValue.ortvalue_from_numpy(array, kind, card) for name, array in network.feeds.items()}
    for name, value in values.items():
        binding.bind_ortvalue_input(name, value)
    binding.bind_output("y", kind, card)

    def start() -> Any:
        session.run_with_iobinding(binding)
        return values  # The binding does not keep them alive.

    setting = f"{f'cuda:{card}' if has_card else 'cpu'}, {dtype}, ONNX Runtime {ort.__version__}"
    return Engine(setting, start, binding.synchronize_outputs, lambda _: binding.copy_outputs_to_cpu()[0])


# Each with the package that it needs.
_ENGINES = {
    "ferrule": ("ferrule", _ferrule),
    "torch.compile": ("torch", _torch),
    "onnxruntime": ("onnxruntime", _onnxruntime),
}


def installed_engines() -> dict[str, bool]:
    return {name: find_spec(package) is not None for name, (package, _) in _ENGINES.items()}


def expected(make: NetworkMaker) -> Array:
    network = make(np.float32)
    return api.compile(network.build()[0]).run(network.feeds)["y"]


def measure(engine_name: str, make: NetworkMaker, device: str, wanted: Array) -> Timing:
    engine = _ENGINES[engine_name][1](make, device)

    def seconds(count: int) -> float:
        start = time.perf_counter()
        for _ in range(count):
            engine.start()
        engine.finish()
        return (time.perf_counter() - start) / count

    count = max(round(ROUND_SECONDS / min(seconds(1) for _ in range(WARM_UPS))), 1)
    rounds = [seconds(count) for _ in range(ROUNDS)]
    error = largest_error({"y": np.asarray(engine.read(engine.start()))}, {"y": wanted})
    return Timing(engine.setting, statistics.median(rounds), min(rounds), max(rounds), error)
