"""Session options that change what loads, or write files. A test that takes `module` also runs on ONNX Runtime."""

import gc
import json
import pickle
from pathlib import Path

import numpy as np
import onnx
import onnxruntime
import pytest
from support.models import floats, model

from ferrule import errors, ort

X, W, OTHER = floats(3, 64), floats(64, 32, seed=1), floats(64, 32, seed=2)
DENSE = "g (float[n,64] x) => (float[n,32] y) { [product] p = MatMul(x, w) [clip] y = Relu(p) }"
FOLDER = "session.model_external_initializers_file_folder_path"


@pytest.fixture(params=[ort, onnxruntime], ids=["ferrule", "onnxruntime"])
def module(request):
    return request.param


@pytest.fixture(autouse=True)
def files(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    onnx.save(model(DENSE, w=W), "whole.onnx")
    Path("split").mkdir()
    onnx.save(model(DENSE, w=W), "split/model.onnx", save_as_external_data=True, location="data")


def assert_weights(session, weights):
    np.testing.assert_allclose(session.run(None, {"x": X})[0], np.maximum(X @ weights, 0), atol=1e-4)


@pytest.mark.parametrize("path", ["whole.onnx", "split/model.onnx"])
def test_an_added_initializer_replaces_the_stored_one_in_that_session_alone(module, path):
    options, value = module.SessionOptions(), module.OrtValue.ortvalue_from_numpy(OTHER)
    options.add_initializer("w", value)
    options.add_initializer("of another model", value)
    with pytest.raises(RuntimeError, match="already"):
        options.add_initializer("w", value)
    for chosen, weights in ((None, W), (options, OTHER), (None, W)):
        assert_weights(module.InferenceSession(path, chosen), weights)


@pytest.mark.parametrize("wrong", [OTHER.T.copy(), np.float64(OTHER)], ids=["shape", "type"])
def test_an_initializer_that_does_not_fit_is_refused(wrong):
    options = ort.SessionOptions()
    options.add_initializer("w", ort.OrtValue.ortvalue_from_numpy(wrong))
    with pytest.raises(errors.ModelError, match=r"is float32\[64, 32\]"):
        ort.InferenceSession("whole.onnx", options)


def test_external_initializers_need_no_file_but_must_be_external(module):
    options, value = module.SessionOptions(), module.OrtValue.ortvalue_from_numpy(OTHER)
    options.add_external_initializers(["w"], [value])
    assert_weights(module.InferenceSession(Path("split/model.onnx").read_bytes(), options), OTHER)
    with pytest.raises(module.capi.onnxruntime_pybind11_state.Fail, match="external"):
        module.InferenceSession("whole.onnx", options)


def test_external_files_in_memory(module):
    content, options, short = OTHER.tobytes(), module.SessionOptions(), module.SessionOptions()
    options.add_external_initializers_from_files_in_memory(["data"], [content], [len(content)])
    assert_weights(module.InferenceSession(Path("split/model.onnx").read_bytes(), options), OTHER)
    short.add_external_initializers_from_files_in_memory(["data"], [content], [100])
    with pytest.raises(module.capi.onnxruntime_pybind11_state.Fail):
        module.InferenceSession(Path("split/model.onnx").read_bytes(), short)


@pytest.mark.parametrize("as_bytes", [False, True])
def test_the_folder_of_external_data(module, as_bytes, tmp_path):
    Path("data").write_bytes(OTHER.tobytes())
    options, path = module.SessionOptions(), Path("split/model.onnx")
    options.add_session_config_entry(FOLDER, str(tmp_path))
    assert_weights(module.InferenceSession(path.read_bytes() if as_bytes else path, options), OTHER)


@pytest.mark.parametrize("entry", [("session.disable_cpu_ep_fallback", "1"), ("session.gqa_value_layout", "BNHS")])
def test_entries_that_cannot_be_obeyed_are_refused(entry):
    options = ort.SessionOptions()
    options.add_session_config_entry(*entry)
    with pytest.raises(errors.UnsupportedError, match=entry[0]):
        ort.InferenceSession("whole.onnx", options)


@pytest.mark.parametrize("path", ["whole.onnx", "split/model.onnx"])
@pytest.mark.parametrize("data_name", [None, "weights.bin"])
def test_the_saved_model_runs_without_the_original(path, data_name):
    options = ort.SessionOptions()
    options.optimized_model_filepath = "saved.onnx"
    if data_name:
        options.add_session_config_entry("session.optimized_model_external_initializers_file_name", data_name)
    ort.InferenceSession(path, options)
    Path("split/data").unlink()
    assert (Path("saved.onnx").stat().st_size < W.nbytes) == Path("weights.bin").exists() == bool(data_name)
    for engine in (ort, onnxruntime):
        assert_weights(engine.InferenceSession("saved.onnx"), W)


def test_saving_spares_the_original_and_writes_only_onnx():
    options = ort.SessionOptions()
    options.optimized_model_filepath = "split/saved.ort"
    with pytest.raises(errors.UnsupportedError, match="ORT format"):
        ort.InferenceSession("split/model.onnx", options)
    options.optimized_model_filepath = "split/saved.onnx"
    options.add_session_config_entry("session.optimized_model_external_initializers_file_name", "data")
    with pytest.raises(errors.UnsupportedError, match="overwrite"):
        ort.InferenceSession("split/model.onnx", options)
    assert sorted(path.name for path in Path("split").iterdir()) == ["data", "model.onnx"]


def profiled(module):
    options = module.SessionOptions()
    options.enable_profiling, options.profile_file_prefix = True, "profile"
    return module.InferenceSession("whole.onnx", options)


def test_a_profile_has_each_runs_nodes_within_it(module):
    session = profiled(module)
    assert_weights(session, W)
    binding = session.io_binding()
    binding.bind_cpu_input("x", X)
    binding.bind_output("y")
    session.run_with_iobinding(binding)
    path = session.end_profiling()
    assert path.startswith("profile_") and session.end_profiling() == "" and session.get_profiling_start_time_ns() > 0
    events = json.loads(Path(path).read_text())
    assert {"model_loading_uri", "session_initialization"} <= {event["name"] for event in events}
    runs = [event for event in events if event["name"] == "model_run"]
    products = [event for event in events if event["cat"] == "Node" and event["args"]["op_name"] == "MatMul"]
    assert [event["name"] for event in products] == ["product_kernel_time"] * 2
    for run, product in zip(runs, products, strict=True):
        assert run["ts"] <= product["ts"] + product["dur"] <= run["ts"] + run["dur"] + 1


def test_a_dropped_session_writes_its_profile_and_so_does_its_copy():
    session = profiled(ort)
    assert_weights(pickle.loads(pickle.dumps(session)), W)
    del session
    gc.collect()
    assert sorted("model_run" in path.read_text() for path in Path().glob("profile_*.json")) == [False, True]
