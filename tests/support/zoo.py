"""The real models of the zoo, their tolerances, and feeds of other shapes than the listed ones."""

import importlib.util
import os
import sys
from functools import cache
from pathlib import Path

import numpy as np
import pytest
from support.paths import SHARED

ZOO = SHARED / "zoo" / "zoo.py"


@cache
def load_zoo():
    if not ZOO.exists():
        pytest.skip("the zoo is in ../shared, which is absent")
    spec = importlib.util.spec_from_file_location("zoo", ZOO)
    sys.modules["zoo"] = zoo = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(zoo)
    return zoo


def model_path(zoo, name):
    folder = Path(os.environ.get("ZOO_DIR") or "~/.cache/ferrule-zoo").expanduser()
    origin = name
    while not (folder / f"{origin}.onnx").exists():
        source = zoo.MODELS[origin].source
        if isinstance(source, zoo.Export):
            pytest.skip(f"{origin} must be exported with PyTorch first: run the zoo's script")
        if not hasattr(source, "original"):
            break
        origin = source.original
    return zoo.path(name)


def oracle(model, optimize=True):
    onnxruntime = pytest.importorskip("onnxruntime")
    options = onnxruntime.SessionOptions()
    # Without this, its 8-bit products saturate on x86 processors that lack VNNI, and resnet50_int8 is 13% off.
    options.add_session_config_entry("session.x64quantprecision", "1")
    if not optimize:
        options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
    return onnxruntime.InferenceSession(model, options, ["CPUExecutionProvider"])


def batch_of_two(zoo, name):
    first, second = zoo.feeds(name, 1), zoo.feeds(name, 2)
    return [{key: np.concatenate([first[key], second[key]]) for key in first}]


def sentences(zoo, name):
    (both,) = batch_of_two(zoo, name)
    return [{key: value[:rows, :length] for key, value in both.items()} for rows, length in ((2, 37), (1, 9))]


def crops(*shapes):
    def feeds(zoo, name):
        (both,) = batch_of_two(zoo, name)
        return [{key: value[:n, :, :h, :w] for key, value in both.items()} for n, h, w in shapes]

    return feeds


def tokens(zoo, name):
    return [zoo.smollm2_feeds(np.random.default_rng(1), new, cached) for new, cached in ((5, 0), (1, 5), (3, 17))]


def phonemes(zoo, name):
    listed = zoo.feeds(name, 1)
    return [listed | {"input": listed["input"][:, :n], "input_lengths": np.array([n], np.int64)} for n in (13, 3)]


def streams(zoo, name):
    voices = np.concatenate([zoo.voice(np.random.default_rng(seed), 288, 8000) for seed in range(3)])
    return [{"input": voices, "state": np.zeros((2, 3, 128), np.float32), "sr": np.array(8000, np.int64)}]


def none(zoo, name):
    return []


# For each model: the largest error over the largest value that is allowed, and feeds of other shapes.
MODELS = {
    "resnet50": (1e-4, batch_of_two),
    "vit": (1e-4, batch_of_two),
    "whisper_encoder": (1e-4, none),
    "smollm2": (1e-3, tokens),  # On a short cache of noise, ONNX Runtime is itself 2e-4 from the reference device.
    "smollm2_prefill": (1e-4, none),
    "minilm": (1e-4, sentences),
    "piper": (1e-3, phonemes),
    "silero_vad": (1e-4, streams),
    "magika": (1e-4, batch_of_two),
    "ocr_detect": (1e-3, crops((2, 96, 160), (1, 64, 32))),
    "ocr_recognise": (1e-4, crops((2, 48, 173), (1, 48, 40))),
    # One activation that rounds the other way moves all that follow it, so that on minilm_int8 ONNX Runtime differs
    # by 7% from itself with its optimisations off. The first layers, before that sets in, have a test of their own.
    "resnet50_int8": (0.05, batch_of_two),
    "minilm_int8": (0.15, sentences),
}
