"""Files that ONNX Runtime saves in its own format."""

import random

import numpy as np
import onnxruntime
import pytest
from support.models import COUNTER, floats, model_bytes

import ferrule
from ferrule import ort

IMAGES = """g (float[n,3,8,8] x) => (float[n,4,?,?] y) <float[4] scales = {1, 1, 2, 2}> {
    c = Conv <pads = [1, 1, 1, 1]> (x, w) r = LeakyRelu <alpha = 0.3> (c)
    y = Resize <mode = "linear"> (r, , scales) }"""
LABELS = """g (float[n,2] x) => (seq(map(string, float[])) y, string[n] z) <string[2] words = {"a", "é"}> {
    y = ai.onnx.ml.ZipMap <classlabels_strings = ["p", "q"]> (x)
    i = ArgMax <axis = 1, keepdims = 0> (x) z = Gather(words, i) }"""
MODELS = {
    "images": (model_bytes(IMAGES, ', metadata_props: ["k": "v"]', w=floats(4, 3, 3, 3)), {"x": floats(2, 3, 8, 8)}),
    "loop": (model_bytes(COUNTER), {"trips": np.array(3), "x": floats(2)}),
    "labels": (model_bytes(LABELS), {"x": floats(4, 2)}),
}


def converted(source, path):
    options = onnxruntime.SessionOptions()
    options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_ENABLE_EXTENDED
    options.optimized_model_filepath = str(path)
    onnxruntime.InferenceSession(source, options)
    return path


@pytest.mark.parametrize("name", MODELS)
def test_it_runs_and_is_described_as_in_onnx_runtime(name, tmp_path):
    source, feeds = MODELS[name]
    theirs = onnxruntime.InferenceSession(path := converted(source, tmp_path / "model.ort"))
    for ours in (ort.InferenceSession(path), ort.InferenceSession(path.read_bytes())):
        for got, wanted in zip(ours.run(None, feeds), theirs.run(None, feeds), strict=True):
            if getattr(wanted, "dtype", None) == np.float32:
                np.testing.assert_allclose(got, wanted, atol=1e-4)
            else:
                assert list(got) == list(wanted)
        found, expected = (
            [(x.name, x.type, x.shape) for x in s.get_inputs() + s.get_outputs()] for s in (ours, theirs)
        )
        assert found == expected
        assert ours.get_modelmeta().custom_metadata_map == theirs.get_modelmeta().custom_metadata_map


def test_damage_is_explained(tmp_path):
    content, chance = converted(MODELS["images"][0], tmp_path / "model.ort").read_bytes(), random.Random(0)
    with pytest.raises(ferrule.errors.ModelError, match="ORT format"):
        ferrule.load(content[:200])
    refused = 0
    for _ in range(150):
        damaged = bytearray(content)
        damaged[chance.randrange(8, len(content))] = chance.randrange(256)
        try:
            ferrule.load(damaged)
        except ferrule.FerruleError:
            refused += 1
    assert refused
