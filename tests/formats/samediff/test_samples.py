"""The files that ND4J wrote give the results that its authors recorded."""

import numpy as np
import onnxruntime
import pytest
from support.samediff.sample_files import CASES, EXPECTED, FOLDER, needs_samples, tensor

import ferrule
from ferrule.errors import RunError
from ferrule.formats.samediff import read_variables

pytestmark = needs_samples


@pytest.mark.parametrize("trip", [None, "model.fb", "model.ferrule"])
@pytest.mark.parametrize(("name", "case"), CASES, ids=[name for name, _ in CASES])
def test_recorded_results(name, case, trip, tmp_path):
    graph = ferrule.load(FOLDER / name)
    if trip:
        ferrule.save(graph, tmp_path / trip)
        graph = ferrule.load(tmp_path / trip)
    program = ferrule.compile(graph, outputs=[output["name"] for output in case["outputs"]])
    results = program.run({name: tensor(record) for name, record in case["inputs"].items()})
    for output in case["outputs"]:
        np.testing.assert_allclose(results[output["name"]], tensor(output), 1e-4, 1e-5, strict=True)


@pytest.mark.parametrize("name", ["legacy/ae_00.fb", "legacy/tensor_dot_misc.fb", "legacy/simplewhile_nested.fb"])
def test_a_legacy_graph_goes_to_onnx_runtime(name, tmp_path):
    ferrule.save(ferrule.load(FOLDER / name), tmp_path / "model.onnx")
    (found,) = onnxruntime.InferenceSession(tmp_path / "model.onnx").run(["output"], {})
    np.testing.assert_allclose(found, tensor(EXPECTED[name]["cases"][0]["outputs"][0]), 1e-4, 1e-5)


@pytest.mark.parametrize("name", EXPECTED)
def test_every_file_opens(name):
    assert ferrule.load(FOLDER / name).output_names


def test_a_merge_that_the_file_leaves_open_is_an_error():
    with pytest.raises(RunError, match=r"(?s)cond/Merge.*both of its inputs are live"):
        ferrule.compile(ferrule.load(FOLDER / "current/cond_true.fb")).run({})


def test_a_legacy_input_takes_another_batch():
    variables = {name: variable.array for name, variable in read_variables(FOLDER / "legacy/mnist.fb").items()}
    images = np.random.default_rng(0).random((3, 28, 28), np.float32)
    wanted = images.reshape(3, -1)
    for layer in ("dense_1", "dense_2", "dense_3"):
        wanted = wanted @ variables[f"{layer}/kernel"] + variables[f"{layer}/bias"]
        wanted = np.maximum(wanted, 0) if layer == "dense_1" else np.exp(wanted) / np.exp(wanted).sum(1, keepdims=True)
    (found,) = ferrule.compile(ferrule.load(FOLDER / "legacy/mnist.fb")).run({"flatten_1_input": images}).values()
    np.testing.assert_allclose(found, wanted, 1e-4, 1e-6)


def test_a_recurrent_network_with_tensor_arrays_matches_numpy():
    path = FOLDER / "legacy/gru_dynamic_mnist.fb"
    stored = {name: variable.array for name, variable in read_variables(path).items()}
    weights = [array for name, array in stored.items() if name.endswith(("kernel", "bias"))]
    images = np.random.default_rng(0).random((2, 28, 28), np.float32)
    states = [np.zeros((2, 20))] * 3
    for x in images.transpose(1, 0, 2):
        for layer, state in enumerate(states):
            gates, gate_bias, candidate, bias = weights[4 * layer : 4 * layer + 4]
            reset, keep = np.split(1 / (1 + np.exp(-(np.hstack([x, state]) @ gates + gate_bias))), 2, 1)
            x = states[layer] = keep * state + (1 - keep) * np.tanh(np.hstack([x, reset * state]) @ candidate + bias)
    scores = np.exp(states[-1] @ stored["Variable"] + stored["Variable_1"])
    found = ferrule.compile(ferrule.load(path)).run({"input": images})["output"]
    np.testing.assert_allclose(found, scores / scores.sum(1, keepdims=True), 1e-3, 1e-6)
