"""Real models give the same bits after a trip through .ferrule, and agree on ONNX Runtime after export."""

import os

import numpy as np
import onnx
import pytest
from support.sample_graphs import assert_identical, run
from support.zoo import MODELS, load_zoo, model_path, oracle

import ferrule

# FERRULE_EVERY_CASE=1 takes the large models too.
NAMES = list(MODELS) if os.environ.get("FERRULE_EVERY_CASE") else ["magika", "silero_vad"]


@pytest.mark.parametrize("name", NAMES)
def test_model(tmp_path, name):
    zoo = load_zoo()
    path, feeds = model_path(zoo, name), zoo.feeds(name)
    ferrule.save(ferrule.load(path), native := tmp_path / "model.ferrule")
    assert_identical(run(ferrule.load(native), feeds, "cpu"), run(ferrule.load(path), feeds, "cpu"))
    ferrule.save(ferrule.load(native), exported := tmp_path / "model.onnx")
    onnx.checker.check_model(exported, full_check=True)
    for ours, theirs in zip(oracle(exported).run(None, feeds), oracle(path).run(None, feeds), strict=True):
        assert (ours.dtype, ours.shape) == (theirs.dtype, theirs.shape)
        assert np.abs(ours - theirs).max() <= MODELS[name][0] * np.abs(theirs).max()
    native.unlink(), exported.unlink()
