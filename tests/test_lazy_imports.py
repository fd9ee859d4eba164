"""A process imports only what it uses."""

import os
from importlib import import_module

import pytest
from support.models import floats, model_bytes
from support.processes import python

BASE = {"", "errors", "forking", "imports", "version"}
SLOW = {"blake3", "flatbuffers", "google", "importlib.metadata", "json", "llvmlite", "ml_dtypes", "onnx", "rich"}


def imported_by(script, *arguments):
    """What it adds to NumPy's imports: ferrule's modules without the prefix, and the others."""
    script = f"import sys, numpy\nbefore = set(sys.modules)\n{script}\nprint(*set(sys.modules) - before)"
    names = set(python("-c", script, *arguments)[0].split())
    own = {name for name in names if name.partition(".")[0] == "ferrule"}
    return {name.partition(".")[2] for name in own}, names - own


@pytest.mark.parametrize(
    ("module", "others"),
    [
        ("", ""),
        ("ort", "ort.capi ort.capi.onnxruntime_pybind11_state"),
        ("formats.detection", "formats"),
        ("formats.onnx.wire", "formats formats.onnx"),
        ("formats.onnx.hub_cache", "formats formats.onnx"),
        ("formats.onnx.external", "formats formats.detection formats.onnx formats.onnx.wire"),
    ],
)
def test_light_modules_stay_light(module, others):
    own, foreign = imported_by(f"import ferrule.{module}".rstrip("."))
    assert own == {*BASE, module, *others.split()}
    assert foreign & SLOW == set()


def test_a_session_needs_no_importer_until_it_reads_a_model():
    own, foreign = imported_by("from ferrule.ort import InferenceSession, OrtValue, SessionOptions")
    assert [name for name in own if name.startswith(("formats.onnx", "ort.standin", "ir", "ops"))] == []
    assert foreign & {"importlib.metadata", "llvmlite", "onnx"} == set()


def test_a_model_imports_the_entries_of_its_own_ops(tmp_path):
    text = "g (float[n, 3] x) => (float[n, 2] y) { h = MatMul(x, w) y = Relu(h) }"
    (path := tmp_path / "model.onnx").write_bytes(model_bytes(text, w=floats(3, 2)))
    own, _ = imported_by("import ferrule; ferrule.load(sys.argv[1])", path)
    prefix = "formats.onnx.entries."
    assert {name.removeprefix(prefix) for name in own if name.startswith(prefix)} == {"arithmetic", "products"}


@pytest.mark.parametrize("package", ["ferrule", "ferrule.ort", "ferrule.formats.onnx"])
def test_every_public_name_is_there_and_listed(package):
    script = f"import {package} as p; print(*[n for n in p.__all__ if n in dir(p) and getattr(p, n) is not None])"
    assert python("-c", script)[0].split() == import_module(package).__all__
    with pytest.raises(AttributeError, match="no attribute 'missing'"):
        _ = import_module(package).missing


def test_values_have_operators_before_any_op_is_named():
    script = "import ferrule; print((ferrule.parameter('x', 'float32', [2]) + 1).type)"
    assert python("-c", script)[0].strip() == "float32[2]"


@pytest.mark.skipif(not hasattr(os, "fork"), reason="needs fork")
def test_a_fork_waits_for_an_import_in_another_thread():
    script = """
import os, threading
from ferrule.forking import no_fork
inside, forking, done = threading.Event(), threading.Event(), []
def work():
    with no_fork():
        inside.set()
        forking.wait()
        done.append(sum(range(1_000_000)))
threading.Thread(target=work).start()
inside.wait()
os.register_at_fork(before=forking.set)
with no_fork():  # A thread does not wait for itself.
    child = os.fork()
with no_fork():
    if not child:
        os._exit(len(done))
print(os.waitstatus_to_exitcode(os.wait()[1]))
"""
    assert python("-c", script)[0].strip() == "1"
