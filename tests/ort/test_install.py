"""`ort.install()`, only ever in other processes: here it would turn the tests' oracle into ferrule itself."""

import json
import shutil
import subprocess
from importlib.util import find_spec

import numpy as np
import pytest
from support.paths import ROOT, TESTS
from support.processes import python


def test_every_way_of_finding_onnxruntime_finds_ferrule():
    script = """
import importlib.metadata, importlib.util, sys
from ferrule import ort
ort.__version__ = "1.32.99"  # Unlike any that may really be installed.
ort.install()
ort.install()
assert importlib.util.find_spec("onnxruntime").name == "onnxruntime"
assert importlib.metadata.version("onnxruntime") == "1.32.99"
import onnxruntime, onnxruntime.capi.onnxruntime_pybind11_state
from onnxruntime.capi._pybind_state import get_available_providers
from onnxruntime.capi.onnxruntime_inference_collection import InferenceSession
assert onnxruntime.InferenceSession is InferenceSession is ort.InferenceSession
assert onnxruntime.__version__ == "1.32.99" and importlib.metadata.version("numpy") != "1.32.99"
assert importlib.util.find_spec("onnxruntime.training") is None
assert importlib.util.find_spec("onnxruntime.transformers.absent") is None
assert "ferrule.ort.quantization" not in sys.modules
import onnxruntime.quantization.calibrate, ferrule.ort.quantization as own
from onnxruntime.transformers.io_binding_helper import TypeHelper
assert onnxruntime.quantization is own and own.__spec__.name == own.__name__
assert onnxruntime.quantization.calibrate.CalibrationMethod is own.CalibrationMethod
assert TypeHelper.__module__.startswith("ferrule.")
try:
    InferenceSession("/no/such/model.onnx")
except onnxruntime.capi.onnxruntime_pybind11_state.NoSuchFile:
    print("caught")
"""
    assert python("-W", "error", "-c", script) == ("caught\n", "")


def test_installing_too_late_warns():
    script = "import onnxruntime, ferrule.ort as ort; ort.install(); import onnxruntime as o; print(o.OrtValue)"
    output, errors = python("-c", script)
    assert "ferrule" in output and "imported already" in errors


def on_both(package, *arguments):
    """What a package gives on ferrule and on ONNX Runtime, with the labels already found equal."""
    if find_spec(package) is None:
        pytest.skip(f"{package} is not installed")
    script = TESTS / "ort" / "clients.py"
    outputs = (python(script, engine, package, *arguments)[0] for engine in ("ferrule", "onnxruntime"))
    ours, theirs = (json.loads(output.splitlines()[-1]) for output in outputs)
    assert ours["engine"].startswith("ferrule.") and theirs["engine"].startswith("onnxruntime.")
    assert ours["labels"] == theirs["labels"]
    np.testing.assert_allclose(ours["scores"], theirs["scores"], atol=1e-3)
    return ours["labels"]


def test_magika():
    files = [
        ROOT / "src" / "ferrule" / "ir" / "node.py",
        ROOT / "pyproject.toml",
        ROOT / "LICENSE",
        ROOT / ".ci" / "run",
    ]
    assert on_both("magika", *files) == ["python", "toml", "txt", "shell"]


def test_rapidocr(tmp_path):
    from PIL import Image, ImageDraw

    lines = ["Invoice number 20417", "Seven graphs compile into small kernels", "Total 98.50"]
    image = Image.new("RGB", (640, 400), "ivory")
    for index, line in enumerate(lines):
        ImageDraw.Draw(image).text((24, 40 + 110 * index), line, "black", font_size=30)
    image.save(tmp_path / "page.png")
    labels = on_both("rapidocr_onnxruntime", tmp_path / "page.png")
    assert [text.replace(" ", "") for text, _ in labels] == [line.replace(" ", "") for line in lines]


def test_silero_vad(tmp_path):
    if not (find_spec("torch") and shutil.which("espeak-ng")):
        pytest.skip("silero-vad needs torch, and the speech comes from espeak-ng")
    speech = 'The quick brown fox. <break time="2s"/> Jumps over the lazy dog.'
    subprocess.run(["espeak-ng", "-m", "-w", tmp_path / "speech.wav", speech], check=True)
    assert [len(segments) for segments in on_both("silero_vad", tmp_path / "speech.wav")] == [2, 2, 2, 2]


@pytest.mark.parametrize("package", ["fastembed", "sentence_transformers", "optimum", "piper", "onnx_asr"])
def test_heavy_libraries(package, tmp_path):
    labels = on_both(package, tmp_path)
    assert package != "onnx_asr" or "morning" in labels[0]
